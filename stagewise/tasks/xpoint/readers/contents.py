"""What every reader gives: a file's arrays by name, and what the file says of their axes.

Here are also the conventions that formats share: what simulation codes call their arrays, and how
netCDF packs values or leaves them out.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError

Index = tuple[int | slice, ...]  # for every axis, or for none

SEPARATORS = re.compile(r"[\s_-]")
MAGNETIC = "b|bcc|bfield|magneticfield|cellcenteredb"
VECTORS = re.compile(f"{MAGNETIC}|a|e|j")
LINE = "(c|v|1d|grid|axis|coords?)?"
# Beside its own name, each role has these, in lower case and without separators, the best first.
ALIASES = {
    "bx": (f"({MAGNETIC})(x|x?1)", "bxm"),  # as Smilei's Bx_m
    "by": (f"({MAGNETIC})(y|x?2)", "bym"),
    "bz": (f"({MAGNETIC})(z|x?3)", "bzm"),
    "br": ("br",),
    "psi": ("psi(rz)?",),
    "ax": ("a(x|x1)",),
    "ay": ("a(y|x2)",),
    "az": ("a(z|x3)",),
    "jz": (),
    "x": (f"(x|x1){LINE}",),
    "y": (f"(y|x2){LINE}",),
    "z": (f"(z|x3){LINE}",),
    "r": (f"r{LINE}",),
    "time": ("t", "times", "@(time|t)"),
}
MAGNETIC_ROLES = "bx", "by", "bz", "br"
FLUX_ROLES = "psi", "az", "ay", "ax"
AXIS_ROLES = "x", "y", "z", "r"

LIMITS = "valid_range", "valid_min", "valid_max"
PACKING = "_FillValue", "missing_value", "_Unsigned", "scale_factor", "add_offset", *LIMITS


class NoFieldError(UserError):
    """The file is sound but holds no magnetic field, so a folder's scan passes over it."""


class Axis(NamedTuple):
    name: str = ""
    points: NDArray[Any] | None = None  # its samples' coordinates


@dataclass(frozen=True)
class LazyArray:
    """An array that is read on request. Where it has no value, `read` gives a masked array."""

    shape: tuple[int, ...]
    read: Callable[[Index], NDArray[Any]]
    axes: Callable[[], Sequence[Axis]] = tuple  # one for each of `shape`, or none
    numeric: bool = True


Arrays = Mapping[str, LazyArray]  # by path; an attribute of a group or an array is `PATH/@NAME`
Steps = Mapping[int | None, Callable[[], Arrays]]  # by number and in order, or one under None


@dataclass(frozen=True)
class Contents:
    kind: str
    steps: Steps
    parts: Sequence[Path] = ()  # other files that it is read from
    subcells: int = 1  # samples per cell of the simulation, along each axis
    scaled_current: bool = False  # whether its Jz has other units than those of −∇²ψ
    may_misname_axes: bool = False  # whether a person chose their names, and no code or standard
    is_indexed_xy: bool = False  # whether its kind has x first, unless the arrays show otherwise


def in_memory(values: NDArray[Any], axes: Sequence[Axis] = ()) -> LazyArray:
    return LazyArray(values.shape, values.__getitem__, lambda: axes, values.dtype.kind in "fiu")


def components(name: str, vector: LazyArray, axis: int) -> dict[str, LazyArray]:
    """Split an array whose `axis` counts two or three components into `name/x` and so on."""

    def other_axes() -> list[Axis]:
        axes = vector.axes()
        return [*axes[:axis], *axes[axis + 1 :]]

    def read(component: int, index: Index) -> NDArray[Any]:
        return vector.read((*index[:axis], component, *index[axis:]))

    shape = vector.shape[:axis] + vector.shape[axis + 1 :]
    return {
        f"{name}/{letter}": LazyArray(shape, partial(read, component), other_axes, vector.numeric)
        for component, letter in enumerate("xyz"[: vector.shape[axis]])
    }


def size_name(shape: Sequence[int]) -> str:
    """Write a shape as in `256×128`."""
    return "×".join(map(str, shape)) or "a single number"


def last_name(key: str) -> str:
    """Return the last part of an array's path, in lower case."""
    return key.rpartition("/")[2].strip().lower()


def group_of(key: str) -> str:
    return key.rpartition("/")[0]


def plain_name(key: str) -> str:
    """Spell a name without case or separators. A vector's component, as `B/x`, becomes `bx`."""
    group = SEPARATORS.sub("", last_name(group_of(key)))
    name = SEPARATORS.sub("", last_name(key))
    return group + name if name in AXIS_ROLES and VECTORS.fullmatch(group) else name


@lru_cache(4096)
def roles_of(key: str) -> dict[str, int]:
    """List the roles that a name may stand for, each with a rank: 0 for the role's own name."""
    ranks = {}
    for role, patterns in ALIASES.items():
        for rank, pattern in enumerate(patterns, 1):
            if re.fullmatch(pattern, plain_name(key)):
                ranks[role] = rank
    if last_name(key) in ALIASES:
        ranks[last_name(key)] = 0
    return ranks


def axis_role(name: str, given: Mapping[str, str]) -> str:
    """Tell which of x, y, z, r and time an axis is, if any. `given` are the user's own names."""
    named = [role for role, key in given.items() if last_name(key) == last_name(name)]
    roles = [*named, *roles_of(last_name(name)), *roles_of(last_name(name).removeprefix("n"))]
    return next((role for role in roles if role in (*AXIS_ROLES, "time")), "")


def keys_called(name: str, keys: Collection[str]) -> list[str]:
    """Find what the user means by a name: a whole path, its end, or either in another spelling."""
    name = name.strip("/")
    for spelling in (str, str.lower):
        if whole := [key for key in keys if spelling(key) == spelling(name)]:
            return whole
        if ending := [key for key in keys if spelling(key).endswith(f"/{spelling(name)}")]:
            return ending
    return [key for key in keys if plain_name(key) == plain_name(name)]


def unpacked(values: NDArray[Any], attributes: Mapping[str, Any]) -> NDArray[Any]:
    """Mask fill values and invalid ones, and apply `scale_factor` and `add_offset`."""
    if values.dtype.kind not in "fiu":
        return values
    absent = np.zeros(values.shape, bool)
    for name in ("_FillValue", "missing_value"):
        for fill in _numbers(attributes, name).astype(values.dtype):
            absent |= np.isnan(values) if np.isnan(fill) else values == fill
    stored = values = _unsigned(values, attributes)
    for scale in _numbers(attributes, "scale_factor")[:1]:
        values = values * np.float64(scale)
    for offset in _numbers(attributes, "add_offset")[:1]:
        values = values + np.float64(offset)
    valid_range, valid_min, valid_max = (
        _unsigned(_numbers(attributes, name), attributes) for name in LIMITS
    )
    for limit in (*valid_range[:1], *valid_min[:1]):
        absent |= ~_within(np.greater_equal, limit, stored, values)
    for limit in (*valid_range[1:2], *valid_max[:1]):
        absent |= ~_within(np.less_equal, limit, stored, values)
    return np.ma.array(values, mask=absent) if absent.any() else values


def _within(
    compare: np.ufunc, limit: np.generic, stored: NDArray[Any], values: NDArray[Any]
) -> NDArray[np.bool_]:
    """Apply a limit to the stored values, as CF says, unless it is a float and they are not."""
    if stored.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return compare(stored, limit.astype(stored.dtype))
    return compare(values if limit.dtype.kind == "f" else stored, limit)


def _unsigned(values: NDArray[Any], attributes: Mapping[str, Any]) -> NDArray[Any]:
    is_unsigned = text(attributes.get("_Unsigned", "")) == "true"
    return values.view(values.dtype.str.replace("i", "u")) if is_unsigned else values


def text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _numbers(attributes: Mapping[str, Any], name: str) -> NDArray[Any]:
    values = np.ravel(attributes.get(name, ()))
    return values if values.dtype.kind in "fiu" else np.empty(0)

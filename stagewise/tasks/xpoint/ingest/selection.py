"""Which of a file's arrays are the field, its coordinates and its time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stagewise.core.console import UserError, listed
from stagewise.tasks.xpoint.readers.contents import (
    AXIS_ROLES,
    FLUX_ROLES,
    MAGNETIC_ROLES,
    VECTORS,
    Arrays,
    LazyArray,
    NoFieldError,
    components,
    group_of,
    keys_called,
    last_name,
    plain_name,
    roles_of,
    size_name,
)
from stagewise.tasks.xpoint.readers.options import Reading

FIELD_ROLES = (*MAGNETIC_ROLES, *FLUX_ROLES, "jz")
COMPONENT_NAMES = [vector + letter for vector in "abej" for letter in AXIS_ROLES]
MOST_LISTED = 30


@dataclass(frozen=True)
class Selection:
    """The chosen keys of `arrays`, by role and the leading field first; samples go by name."""

    arrays: Arrays
    fields: dict[str, str]
    axes: dict[str, str]
    time: str | None
    samples: dict[str, str]

    @property
    def leader(self) -> str:
        return next(iter(self.fields.values()))


def select(where: str, arrays: Arrays, options: Reading) -> Selection:
    """Choose the fields, all from one group, and the coordinates and time that fit them."""
    arrays = _with_components(arrays)
    given = {
        role: _called(where, name, arrays, NoFieldError) for role, name in options.names.items()
    }
    free = [key for key in arrays if key not in given.values()]
    given_fields = {role: given[role] for role in FIELD_ROLES if role in given}
    fields = _fields(where, arrays, free, given_fields)
    leader = next(iter(fields.values()))

    free = [key for key in free if key not in fields.values()]
    axes = {}
    for role in (*AXIS_ROLES, "time"):
        if key := given.get(role) or _nearest_fitting(role, free, leader, arrays):
            axes[role] = key
    time = axes.pop("time", None)
    samples = {name: _called(where, name, arrays, UserError, leader) for name in options.sample}
    return Selection(arrays, fields, axes, time, samples)


def held(arrays: Arrays) -> str:
    """List the arrays in words, the fields first."""
    keys = [key for key in arrays if "@" not in key]
    keys.sort(key=lambda key: len(arrays[key].shape) < 2)
    names = (f"{key} ({size_name(arrays[key].shape)})" for key in keys)
    return f"it holds {listed(names, MOST_LISTED) or 'no arrays'}"


def _with_components(arrays: Arrays) -> Arrays:
    """Split vectors such as B into their components."""
    split: dict[str, LazyArray] = {}
    for key, array in arrays.items():
        axis = _component_axis(key, array.shape)
        split |= {key: array} if axis is None else components(key, array, axis)
    return split


def _component_axis(key: str, shape: tuple[int, ...]) -> int | None:
    """Find the axis of a vector's components, which is the last or stands before the last two."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    if len(long) > 2 and VECTORS.fullmatch(plain_name(key)):
        for axis in (long[-1], long[-3]):
            if shape[axis] in (2, 3):
                return axis
    return None


def _called(where: str, name: str, arrays: Arrays, absent: type[UserError], near: str = "") -> str:
    """Find the one array that the user names, in the group of `near` if there are several."""
    keys = keys_called(name, arrays) or keys_called(f"@{name}", arrays)
    keys = [key for key in keys if group_of(key) == group_of(near)] or keys
    if not keys:
        raise absent(f"{where}: has no array {name}; {held(arrays)}")
    if len(keys) > 1:
        raise UserError(f"{where}: has several arrays {name} ({listed(keys)}); give a whole path")
    return keys[0]


def _fields(where: str, arrays: Arrays, free: list[str], given: dict[str, str]) -> dict[str, str]:
    """Choose the keys of the fields by role: the leading one, and those in its group."""
    if "psi" in given or len(given.keys() & MAGNETIC_ROLES) > 1:
        return given
    shapes = {key: arrays[key].shape for key in free}
    planar = [key for key, shape in shapes.items() if len(shape) > 1 and math.prod(shape) > 1]
    known = {role: [given[role]] if role in given else _best(role, planar) for role in FIELD_ROLES}
    magnetic = [role for role in MAGNETIC_ROLES if known[role]]
    flux = [role for role in FLUX_ROLES if known[role]]
    if not magnetic and not flux:
        raise NoFieldError(
            f"{where}: holds no magnetic field (2-D arrays psi, Az, or bx and by); {held(arrays)}. "
            "If it is among them, say so with --names"
        )

    # B leads, unless the file has only one component of it, and a flux function.
    named = [role for role in magnetic if role in given]
    preferred = magnetic if len(magnetic) > 1 or not flux else flux
    candidates = known[(named or preferred)[0]]
    if len(candidates) > 1:
        raise UserError(
            f"{where}: has several fields ({listed(candidates)}); stack them, or choose with "
            "--names"
        )
    leader = candidates[0]
    beside = [key for key in planar if group_of(key) == group_of(leader)]
    fields = {role: keys[0] for role in FIELD_ROLES if (keys := _best(role, beside))} | given
    return dict(sorted(fields.items(), key=lambda pair: pair[1] != leader))


def _best(role: str, keys: Iterable[str]) -> list[str]:
    """List the keys whose names stand best for a role."""
    ranks = {key: roles_of(key)[role] for key in keys if role in roles_of(key)}
    return [key for key, rank in ranks.items() if rank == min(ranks.values())]


def _nearest_fitting(role: str, keys: list[str], leader: str, arrays: Arrays) -> str | None:
    """Choose the array for a coordinate or the time, if any fits the field."""
    fitting = [key for key in keys if role in roles_of(key) and _fits(key, role, leader, arrays)]
    return min(fitting, key=lambda key: _remoteness(key, role, leader), default=None)


def _fits(key: str, role: str, leader: str, arrays: Arrays) -> bool:
    """Judge a coordinate or a time. One of the usual names beside the field is taken as it is."""
    shape, field = _without_ones(arrays[key].shape), _without_ones(arrays[leader].shape)
    if last_name(key).startswith("@"):
        return f"{leader}/".startswith(key.rpartition("@")[0])
    if (
        len(shape) > 1
        and plain_name(key) in COMPONENT_NAMES
        and plain_name(leader) in COMPONENT_NAMES
    ):
        return False  # as E/x beside B/x
    if group_of(key) == group_of(leader) and last_name(key) in ("x", "y", "z", "time", "t"):
        return role != "time" or len(shape) < 2 or last_name(key) == "time"  # T is a temperature
    lines = [(size + edges,) for size in field for edges in (0, 1)]
    return arrays[key].numeric and shape in ((), field, field[-2:], *lines)


def _remoteness(key: str, role: str, leader: str) -> tuple[bool, bool, int, int]:
    """Prefer an array to an attribute, then one beside the field, and then the usual name."""
    is_attribute = last_name(key).startswith("@")
    nesting = -key.count("/") if is_attribute else key.count("/")
    return is_attribute, group_of(key) != group_of(leader), roles_of(key)[role], nesting


def _without_ones(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)

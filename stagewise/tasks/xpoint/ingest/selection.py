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
MOST_LISTED = 30


@dataclass(frozen=True)
class Selection:
    """Keys of `arrays`: by role, the leading field first; the samples go by the user's names."""

    arrays: Arrays
    fields: dict[str, str]
    axes: dict[str, str]
    time: str | None
    samples: dict[str, str]

    @property
    def leader(self) -> str:
        return next(iter(self.fields.values()))


def select(where: str, arrays: Arrays, options: Reading) -> Selection:
    """The fields come from one group. Coordinates and time may be in another, if they fit."""
    arrays = _with_components(arrays)
    given = {
        role: _called(where, name, arrays, NoFieldError) for role, name in options.names.items()
    }
    free = [key for key in arrays if key not in given.values()]
    fields = _fields(where, arrays, free, {r: key for r, key in given.items() if r in FIELD_ROLES})
    leader, free = next(iter(fields.values())), [key for key in free if key not in fields.values()]
    found = {}
    for role in (*AXIS_ROLES, "time"):
        fitting = (
            key for key in free if role in roles_of(key) and _fits(key, role, leader, arrays)
        )
        ranked = sorted(fitting, key=lambda key: _remoteness(key, role, leader))
        found[role] = given.get(role) or next(iter(ranked), None)
    time, axes = found.pop("time"), {role: key for role, key in found.items() if key}
    samples = {it: _called(where, it, arrays, UserError, leader) for it in options.sample}
    return Selection(arrays, fields, axes, time, samples)


def held(arrays: Arrays) -> str:
    """List the arrays, the fields first."""
    keys = sorted((it for it in arrays if "@" not in it), key=lambda it: len(arrays[it].shape) < 2)
    names = (f"{key} ({size_name(arrays[key].shape)})" for key in keys)
    return f"it holds {listed(names, MOST_LISTED) or 'no arrays'}"


def _with_components(arrays: Arrays) -> Arrays:
    """Split vectors such as B, whose components are the last axis or stand before the last two."""
    split: dict[str, LazyArray] = {}
    for key, array in arrays.items():
        long = [n for n, size in enumerate(array.shape) if size > 1]
        is_vector = len(long) > 2 and VECTORS.fullmatch(plain_name(key))
        axes = [n for n in (long[-1], long[-3]) if array.shape[n] in (2, 3)] if is_vector else []
        split |= components(key, array, axes[0]) if axes else {key: array}
    return split


def _called(where: str, name: str, arrays: Arrays, absent: type[UserError], near: str = "") -> str:
    keys = keys_called(name, arrays) or keys_called(f"@{name}", arrays)
    keys = [key for key in keys if group_of(key) == group_of(near)] or keys
    if not keys:
        raise absent(f"{where}: has no array {name}; {held(arrays)}")
    if len(keys) > 1:
        raise UserError(f"{where}: has several arrays {name} ({listed(keys)}); give a whole path")
    return keys[0]


def _fields(where: str, arrays: Arrays, free: list[str], given: dict[str, str]) -> dict[str, str]:
    planar = [it for it in free if len(shape := arrays[it].shape) > 1 and math.prod(shape) > 1]
    given = {role: given[role] for role in FIELD_ROLES if role in given}
    if "psi" in given or len(given.keys() & MAGNETIC_ROLES) > 1:
        return given
    known = {role: [given[role]] if role in given else _best(role, planar) for role in FIELD_ROLES}
    magnetic = [known[role] for role in MAGNETIC_ROLES if known[role]]
    flux = [known[role] for role in FLUX_ROLES if known[role]]
    if not magnetic and not flux:
        raise NoFieldError(
            f"{where}: holds no magnetic field (2-D arrays psi, Az, or bx and by); {held(arrays)}. "
            "If it is among them, say so with --names"
        )
    named = [[given[role]] for role in MAGNETIC_ROLES if role in given]
    leading = [*named, *magnetic[: len(magnetic) > 1], *flux, *magnetic][0]
    if len(leading) > 1:
        raise UserError(
            f"{where}: has several fields ({listed(leading)}); stack them, or choose with --names"
        )
    beside = [key for key in planar if group_of(key) == group_of(leading[0])]
    fields = {role: keys[0] for role in FIELD_ROLES if (keys := _best(role, beside))} | given
    return dict(sorted(fields.items(), key=lambda pair: pair[1] != leading[0]))


def _best(role: str, keys: Iterable[str]) -> list[str]:
    ranks = {key: roles_of(key)[role] for key in keys if role in roles_of(key)}
    return [key for key, rank in ranks.items() if rank == min(ranks.values())]


def _fits(key: str, role: str, leader: str, arrays: Arrays) -> bool:
    """Judge a coordinate or a time. One of the usual names beside the field is taken as it is."""
    shape, field = _without_ones(arrays[key].shape), _without_ones(arrays[leader].shape)
    if last_name(key).startswith("@"):
        return f"{leader}/".startswith(key.rpartition("@")[0])
    if len(shape) > 1 and all(plain_name(it) in _COMPONENTS for it in (key, leader)):
        return False  # as E/x beside B/x
    if group_of(key) == group_of(leader) and last_name(key) in ("x", "y", "z", "time", "t"):
        return role != "time" or len(shape) < 2 or last_name(key) == "time"  # T is a temperature
    lines = [(size + edges,) for size in field for edges in (0, 1)]
    return arrays[key].numeric and shape in ((), field, field[-2:], *lines)


_COMPONENTS = [vector + letter for vector in "abej" for letter in AXIS_ROLES]


def _remoteness(key: str, role: str, leader: str) -> tuple[bool, bool, int, int]:
    """Prefer an array to an attribute, then one beside the field, and then the usual name."""
    is_attribute = last_name(key).startswith("@")
    nesting = -key.count("/") if is_attribute else key.count("/")
    return is_attribute, group_of(key) != group_of(leader), roles_of(key)[role], nesting


def _without_ones(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)

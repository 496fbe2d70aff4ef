"""What every reader gives: a file's arrays by name, and what the file says of their axes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from stagewise.core.console import UserError

Index = tuple[int | slice, ...]  # for every axis, or for none


class NoFieldError(UserError):
    """The file is sound but holds no magnetic field, so a folder's scan passes over it."""


class Axis(NamedTuple):
    """An axis of an array, with its samples' coordinates if the file gives them."""

    name: str = ""
    points: NDArray[Any] | None = None


@dataclass(frozen=True)
class Stored:
    """An array that is read on request. Where it has no value, `read` gives a masked array."""

    shape: tuple[int, ...]
    read: Callable[[Index], NDArray[Any]]
    axes: Callable[[], Sequence[Axis]] = tuple  # one for each of `shape`, or none
    numeric: bool = True


Arrays = Mapping[str, Stored]  # by path; an attribute of a group or an array is `PATH/@NAME`


@dataclass(frozen=True)
class Contents:
    """An open file. `steps` lists the arrays of each step by its number, or under None."""

    kind: str
    steps: Mapping[int | None, Callable[[], Arrays]]
    parts: Sequence[Path] = ()  # other files that it is read from
    subcells: int = 1  # samples per cell of the simulation, along each axis
    scaled_current: bool = False  # whether its Jz has other units than those of −∇²ψ
    may_misname_axes: bool = False  # whether a person chose their names, and no code or standard
    is_indexed_xy: bool = False  # whether its kind has x first, unless the arrays show otherwise


def in_memory(values: NDArray[Any], axes: Sequence[Axis] = ()) -> Stored:
    return Stored(values.shape, values.__getitem__, lambda: axes, values.dtype.kind in "fiu")


def components(name: str, vector: Stored, axis: int) -> dict[str, Stored]:
    """Split an array whose `axis` counts two or three components into `name/x` and so on."""

    def component(n: int) -> Stored:
        return Stored(
            vector.shape[:axis] + vector.shape[axis + 1 :],
            lambda index: vector.read((*index[:axis], n, *index[axis:])),
            lambda: [it for place, it in enumerate(vector.axes()) if place != axis],
            vector.numeric,
        )

    return {f"{name}/{'xyz'[n]}": component(n) for n in range(vector.shape[axis])}


def size_name(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a single number"

"""A file's frames as it stores them: 2-D arrays, before their plane and order are settled."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import Question, UserError, listed, note, working_on
from stagewise.tasks.xpoint.ingest.raw import require_plane
from stagewise.tasks.xpoint.ingest.selection import Selection, held, select
from stagewise.tasks.xpoint.readers.contents import (
    AXIS_ROLES,
    MAGNETIC_ROLES,
    Axis,
    Contents,
    NoFieldError,
    axis_role,
    size_name,
)
from stagewise.tasks.xpoint.readers.options import Reading
from stagewise.tasks.xpoint.readers.registry import GKEYLL, Reader


class Slab(NamedTuple):
    """A 2-D array. Each axis is named x, y, z or r if the file says so, or else not at all."""

    key: str
    values: NDArray[Any]
    axes: tuple[Axis, ...]

    def transposed(self) -> "Slab":
        return Slab(self.key, self.values.T, self.axes[::-1])

    @property
    def letters(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)


@dataclass(frozen=True)
class Snapshot:
    where: str
    kind: str  # of file
    fields: dict[str, Slab]  # by role, the leading one first
    samples: dict[str, Slab]
    coordinates: dict[str, NDArray[Any]]  # those that no array has as its own
    time: float
    subcells: int
    holds: str  # the file's arrays, in words
    is_indexed_xy: bool

    @property
    def leader(self) -> Slab:
        return next(iter(self.fields.values()))


class Position(NamedTuple):
    """Where a frame is in its file: in which of its numbered steps, and which row of a stack."""

    step: int | None = None
    row: int | None = None


@dataclass(frozen=True)
class FieldFile:
    path: Path
    reader: Reader
    positions: tuple[Position, ...]
    parts: tuple[Path, ...] = ()  # other files that it is read from

    def read(self, positions: Sequence[Position], options: Reading) -> Iterator[Snapshot]:
        working_on(self.path)
        with self.reader.open(self.path, options) as contents:
            for step, together in groupby(positions, key=lambda it: it.step):
                stack = _Stack(self.path, contents, step, options)
                yield from (stack.snapshot(it.row) for it in together)


def field_file(path: Path, reader: Reader, options: Reading) -> FieldFile:
    """List a file's frames. Steps without a field, as those with only particles, are left out."""
    if reader is GKEYLL:  # which has one frame, and no header that could be read by itself
        return FieldFile(path, reader, (Position(),))
    working_on(path)
    positions, refusal = [], NoFieldError(f"{path}: holds no steps")
    with reader.open(path, options) as contents:
        for step in contents.steps:
            try:
                rows = _Stack(path, contents, step, options).rows()
            except NoFieldError as error:
                refusal = error
            else:
                positions += [Position(step, row) for row in rows]
    if not positions:
        raise refusal
    return FieldFile(path, reader, tuple(positions), tuple(contents.parts))


class _Stack:
    """The arrays of one step, which may have an axis of time."""

    def __init__(self, path: Path, contents: Contents, step: int | None, options: Reading) -> None:
        self.where = f"{path}, step {step}" if len(contents.steps) > 1 else str(path)
        self.contents, self.options = contents, options
        self.chosen: Selection = select(self.where, contents.steps[step](), options)
        self.leader = self.chosen.arrays[self.chosen.leader]
        self._axes_by_key: dict[str, list[Axis]] = {}
        self.axes = self._axes(self.chosen.leader)
        self.times = self._named_times()
        for (name, points), size in zip(self.axes, self.leader.shape, strict=True):
            if name == "time" and points is not None:
                self.times = points.ravel()[:size]  # a running code may have written one more
        self.time_axis = self._time_axis()

    def rows(self) -> Sequence[int | None]:
        """List the rows of a stack, or None for one frame, and remark on what is in doubt."""
        shape = self.leader.shape
        count = 1 if self.time_axis is None else shape[self.time_axis]
        if self.chosen.time and len(self.times) != count:
            note(f"{self.where}: its time is not one number per frame, and is left blank")
        if count > 1 and shape[0] == shape[-1] == len(self.times) and not self.axes[0].name:
            note(f"{self.where}: time fits both ends of {size_name(shape)}; taking the first axis")
        return range(count) if count > 1 else [None]

    def snapshot(self, row: int | None) -> Snapshot:
        chosen, count = self.chosen, 1 if row is None else self.leader.shape[self.time_axis or 0]
        kind = self.contents.kind
        if count > 1 and len(self.times) != count:
            self._require_flat_field()
            kind += f", taken for a stack of {count} frames"
        fields = {role: self._slab(key, row) for role, key in self._fields().items()}
        return Snapshot(
            self.where if row is None else f"{self.where}, frame {row}",
            kind,
            fields,
            {name: self._slab(key, row) for name, key in chosen.samples.items()},
            self._coordinates,
            float(self.times[row or 0]) if len(self.times) == count else math.nan,
            self.contents.subcells,
            held(chosen.arrays),
            self.contents.is_indexed_xy,
        )

    def _require_flat_field(self) -> None:
        """Ask about a stack without times that has all three components, as a 3-D field does."""
        fields, is_stated = self.chosen.fields, any(it.name == "time" for it in self.axes)
        for vector in (MAGNETIC_ROLES, ("ax", "ay", "az")):
            keys = [fields[role] for role in vector if role in fields]
            if len(keys) > 2 and not is_stated:
                named = f"bx={keys[0]},by={keys[1]}" if "bx" in vector else f"psi={keys[2]}"
                raise Question(
                    f"{self.where}: {listed(keys)} are {size_name(self.leader.shape)} and have no "
                    "time, which looks like a 3-D field",
                    {
                        "it is a 3-D field": "save a 2-D slice of it",
                        "the first axis counts frames": f"--names {named}",
                    },
                )

    @cached_property
    def _coordinates(self) -> dict[str, NDArray[Any]]:
        """Read the named coordinates, unless the field has its own along both axes."""
        bound = {axis.name for axis in self.axes if axis.points is not None} & {*AXIS_ROLES}
        keys = self.chosen.axes if len(bound) < 2 else {}
        return {letter: self.chosen.arrays[key].read(()) for letter, key in keys.items()}

    def _fields(self) -> dict[str, str]:
        """Leave out a current in other units, and a component that is out of a sure plane."""
        unused = {"jz"} if self.contents.scaled_current else set()
        letters = [
            it.name for it, size in zip(self.axes, self.leader.shape, strict=True) if size > 1
        ]
        in_plane = {f"b{letter}" for letter in letters} & self.chosen.fields.keys()
        is_sure = self.options.plane == "auto" and not self.contents.may_misname_axes
        if len(in_plane) == 2 and is_sure:
            unused |= {*MAGNETIC_ROLES} - in_plane
        unused -= self.options.names.keys()
        return {role: key for role, key in self.chosen.fields.items() if role not in unused}

    def _axes(self, key: str) -> list[Axis]:
        if key not in self._axes_by_key:
            array = self.chosen.arrays[key]
            axes = array.axes() or [Axis()] * len(array.shape)
            self._axes_by_key[key] = [self._known(axis) for axis in axes]
        return self._axes_by_key[key]

    def _known(self, axis: Axis) -> Axis:
        """Name an axis by its role, or by the coordinate that lies along it, as netCDF's x(i)."""
        if (role := axis_role(axis.name, self.options.names)) or not axis.name:
            return Axis(role, axis.points)
        for role, key in {**self.chosen.axes, "time": self.chosen.time}.items():
            if key and [it.name for it in self.chosen.arrays[key].axes()] == [axis.name]:
                return Axis(role, self.chosen.arrays[key].read(()))
        return Axis("", axis.points)

    def _named_times(self) -> NDArray[Any]:
        stored = self.chosen.arrays[self.chosen.time] if self.chosen.time else None
        return np.ravel(stored.read(())) if stored and stored.numeric else np.empty(0)

    def _is_flat(self, size: int) -> bool:
        return size == 1 or (size == 2 * self.options.ghosts + 1 and len(self.leader.shape) > 2)

    def _time_axis(self) -> int | None:
        """Tell a stack of frames from one frame and from a 3-D field."""
        shape, names = self.leader.shape, [axis.name for axis in self.axes]
        wide = [n for n, size in enumerate(shape) if not self._is_flat(size)]
        stated = [n for n, name in enumerate(names) if name == "time"]
        long = [n for n, size in enumerate(shape) if size != 1]
        ends = [n for n in long[:1] + long[-1:] if not names[n]] if len(long) > 2 else []
        timed = stated or [n for n in ends if shape[n] == len(self.times)]
        if timed and len({*wide} - {timed[0]}) <= 2 and shape[timed[0]]:
            return timed[0]
        if len(wide) <= 2:
            return None
        arrays = self.chosen.arrays
        sizes = {letter: math.prod(arrays[key].shape) for letter, key in self.chosen.axes.items()}
        in_space = names[0] or sizes.get("z", 1) > 1 or shape[0] == shape[1]
        in_space = in_space or (sizes.get("x"), sizes.get("y")) == shape[:2]
        if len(wide) > 3 or wide[0] or not shape[0] or in_space or self.chosen.time:
            raise UserError(
                f"{self.where}: {self.chosen.leader} is {size_name(shape)}, which looks like a 3-D "
                "field; save a 2-D slice, or a stack indexed [time, x, y] with an array `time`"
            )
        return 0

    def _slab(self, key: str, row: int | None) -> Slab:
        array = self.chosen.arrays[key]
        axes, shape = self._axes(key), array.shape
        stated = [n for n, axis in enumerate(axes) if axis.name == "time"]
        alike = self.time_axis if len(shape) == len(self.leader.shape) else None
        index: list[int | slice] = [n // 2 if self._is_flat(n) else slice(None) for n in shape]
        if (time_axis := stated[0] if stated else alike) is not None:
            if shape[time_axis] <= (row or 0):
                raise UserError(
                    f"{self.where}: {key} is {size_name(shape)}, and has no frame {row}"
                )
            index[time_axis] = row or 0
        kept = [n for n, it in enumerate(index) if isinstance(it, slice)]
        require_plane(self.where, key, [shape[n] for n in kept])
        return Slab(key, array.read(tuple(index)), tuple(axes[n] for n in kept))

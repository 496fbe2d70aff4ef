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
    """One frame's arrays, as its file has them."""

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
    """A file that holds frames, and where in it they are."""

    path: Path
    reader: Reader
    positions: tuple[Position, ...]
    parts: tuple[Path, ...] = ()  # other files that it is read from

    def read(self, positions: Sequence[Position], options: Reading) -> Iterator[Snapshot]:
        working_on(self.path)
        with self.reader.open(self.path, options) as contents:
            for step, together in groupby(positions, key=lambda position: position.step):
                stack = _Stack(self.path, contents, step, options)
                yield from (stack.snapshot(position.row) for position in together)


def field_file(path: Path, reader: Reader, options: Reading) -> FieldFile:
    """List a file's frames. Steps without a field, as those with only particles, are left out."""
    if reader is GKEYLL:  # which has one frame, and no header that could be read by itself
        return FieldFile(path, reader, (Position(),))
    working_on(path)
    positions = []
    refusal = NoFieldError(f"{path}: holds no steps")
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
        """Read the frame in this row of a stack, or the only one."""
        chosen = self.chosen
        count = 1 if row is None else self.leader.shape[self.time_axis or 0]
        kind = self.contents.kind
        if count > 1 and len(self.times) != count:
            self._require_flat_field()
            kind += f", taken for a stack of {count} frames"
        return Snapshot(
            where=self.where if row is None else f"{self.where}, frame {row}",
            kind=kind,
            fields={role: self._slab(key, row) for role, key in self._fields().items()},
            samples={name: self._slab(key, row) for name, key in chosen.samples.items()},
            coordinates=self._coordinates,
            time=float(self.times[row or 0]) if len(self.times) == count else math.nan,
            subcells=self.contents.subcells,
            holds=held(chosen.arrays),
            is_indexed_xy=self.contents.is_indexed_xy,
        )

    def _require_flat_field(self) -> None:
        """Ask about a stack without times that has all three components, as a 3-D field does."""
        if any(axis.name == "time" for axis in self.axes):
            return
        fields = self.chosen.fields
        for vector in (MAGNETIC_ROLES, ("ax", "ay", "az")):
            keys = [fields[role] for role in vector if role in fields]
            if len(keys) > 2:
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
        bound = {axis.name for axis in self.axes if axis.points is not None} & set(AXIS_ROLES)
        keys = self.chosen.axes if len(bound) < 2 else {}
        return {letter: self.chosen.arrays[key].read(()) for letter, key in keys.items()}

    def _fields(self) -> dict[str, str]:
        """Leave out a current in other units, and a component that is out of a sure plane."""
        unused = {"jz"} if self.contents.scaled_current else set()
        sized_axes = zip(self.axes, self.leader.shape, strict=True)
        letters = [axis.name for axis, size in sized_axes if size > 1]
        in_plane = {f"b{letter}" for letter in letters} & self.chosen.fields.keys()
        is_sure = self.options.plane == "auto" and not self.contents.may_misname_axes
        if len(in_plane) == 2 and is_sure:
            unused |= set(MAGNETIC_ROLES) - in_plane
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
        role = axis_role(axis.name, self.options.names)
        if role or not axis.name:
            return Axis(role, axis.points)
        for role, key in {**self.chosen.axes, "time": self.chosen.time}.items():
            if key and [along.name for along in self.chosen.arrays[key].axes()] == [axis.name]:
                return Axis(role, self.chosen.arrays[key].read(()))
        return Axis("", axis.points)

    def _named_times(self) -> NDArray[Any]:
        stored = self.chosen.arrays[self.chosen.time] if self.chosen.time else None
        return np.ravel(stored.read(())) if stored and stored.numeric else np.empty(0)

    def _is_flat(self, size: int) -> bool:
        """Tell whether an axis of this size is a single layer, with or without ghost cells."""
        return size == 1 or (size == 2 * self.options.ghosts + 1 and len(self.leader.shape) > 2)

    def _time_axis(self) -> int | None:
        """Tell a stack of frames from one frame and from a 3-D field."""
        shape = self.leader.shape
        wide = [axis for axis, size in enumerate(shape) if not self._is_flat(size)]
        timed = self._axis_with_times()
        if timed is not None and len(set(wide) - {timed}) <= 2 and shape[timed] > 0:
            return timed
        if len(wide) <= 2:
            return None

        # Without any sign of space or of a time, three axes are taken for [time, x, y].
        arrays = self.chosen.arrays
        sizes = {letter: math.prod(arrays[key].shape) for letter, key in self.chosen.axes.items()}
        starts_in_space = (
            self.axes[0].name
            or sizes.get("z", 1) > 1
            or shape[0] == shape[1]
            or (sizes.get("x"), sizes.get("y")) == shape[:2]
        )
        may_be_stack = len(wide) == 3 and wide[0] == 0 and shape[0] > 0
        if not may_be_stack or starts_in_space or self.chosen.time:
            raise UserError(
                f"{self.where}: {self.chosen.leader} is {size_name(shape)}, which looks like a 3-D "
                "field; save a 2-D slice, or a stack indexed [time, x, y] with an array `time`"
            )
        return 0

    def _axis_with_times(self) -> int | None:
        """Find the axis called time, or else an unnamed outer one that is as long as the times."""
        names = [axis.name for axis in self.axes]
        if "time" in names:
            return names.index("time")
        shape = self.leader.shape
        long = [axis for axis, size in enumerate(shape) if size != 1]
        if len(long) > 2:
            for axis in (long[0], long[-1]):
                if not names[axis] and shape[axis] == len(self.times):
                    return axis
        return None

    def _slab(self, key: str, row: int | None) -> Slab:
        """Read an array's part of one frame: that row in time, and the middle of any flat axis."""
        array, axes = self.chosen.arrays[key], self._axes(key)
        shape = array.shape
        names = [axis.name for axis in axes]
        time_axis = None
        if "time" in names:
            time_axis = names.index("time")
        elif len(shape) == len(self.leader.shape):
            time_axis = self.time_axis

        index: list[int | slice] = [
            size // 2 if self._is_flat(size) else slice(None) for size in shape
        ]
        if time_axis is not None:
            if shape[time_axis] <= (row or 0):
                raise UserError(
                    f"{self.where}: {key} is {size_name(shape)}, and has no frame {row}"
                )
            index[time_axis] = row or 0
        kept = [axis for axis, part in enumerate(index) if isinstance(part, slice)]
        require_plane(self.where, key, [shape[axis] for axis in kept])
        return Slab(key, array.read(tuple(index)), tuple(axes[axis] for axis in kept))

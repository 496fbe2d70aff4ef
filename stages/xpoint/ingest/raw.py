"""A frame as its file holds it, and the checks that make it one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.console import UserError
from stages.xpoint.field.frame import Array, Grid

SMALLEST_SIDE = 4
UNEVEN = 0.02  # how far a coordinate may be from an even grid, in cells


class NoFieldError(UserError):
    """The file is sound but holds no magnetic field, so a folder's scan passes over it."""


@dataclass(frozen=True)
class RawFrame:
    """A frame with psi, or bx and by, or all three, and perhaps jz, and with no periods yet."""

    fields: dict[str, Array]
    grid: Grid
    time: float
    subcells: int = 1  # samples per cell of the simulation, along each axis


@dataclass(frozen=True)
class FieldFile:
    """A file whose frames `read` gives by position. `stack` is their count, or None for one."""

    read: Callable[[Sequence[int]], Iterator[RawFrame]]
    stack: int | None = None


def raw_frame(
    where: str,
    fields: dict[str, NDArray[Any]],
    axes: Sequence[NDArray[Any] | None],
    time: float = math.nan,
) -> RawFrame:
    """Check 2-D arrays and their coordinates; an axis without coordinates counts in cells."""
    shape = common_shape(where, {name: values.shape for name, values in fields.items()})
    if len(shape) != 2 or min(shape) < SMALLEST_SIDE:
        raise UserError(
            f"{where}: the grid is {size_name(shape)}; a 2-D field needs {SMALLEST_SIDE} "
            "samples or more along each axis"
        )
    for name, values in fields.items():
        _require_real(where, name, values)
    lengths = [len(axis) if axis is not None and axis.ndim == 1 else None for axis in axes]
    if shape[0] != shape[1] and lengths == [shape[1], shape[0]]:
        raise UserError(f"{where}: the arrays are indexed [y, x]; transpose them to [x, y]")
    (x0, dx), (y0, dy) = (_even_axis(where, n, axes[n], shape) for n in (0, 1))
    grid = Grid((shape[0], shape[1]), (x0, y0), (dx, dy))
    return RawFrame({name: values.astype(float) for name, values in fields.items()}, grid, time)


def common_shape(where: str, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    (first, shape), *others = shapes.items()
    for name, other in others:
        if other != shape:
            raise UserError(
                f"{where}: {first} is {size_name(shape)} but {name} is {size_name(other)}; "
                "both must be on one grid"
            )
    return shape


def size_name(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a single number"


def _require_real(where: str, name: str, values: NDArray[Any]) -> None:
    if values.dtype.kind not in "fiu":
        raise UserError(f"{where}: {name} holds {values.dtype.name} values, not real numbers")
    if not np.isfinite(values).all():
        bad = np.argwhere(~np.isfinite(values))
        raise UserError(
            f"{where}: {name} is NaN or infinite at {len(bad):,} of {values.size:,} samples, "
            f"first at {bad[0].tolist()}; mend the file or leave it out"
        )


def _even_axis(
    where: str, axis: int, values: NDArray[Any] | None, shape: tuple[int, ...]
) -> tuple[float, float]:
    """Find the first sample's coordinate and the spacing, from centres, cell edges or a mesh."""
    if values is None:
        return 0.0, 1.0
    name, size = "xy"[axis], shape[axis]
    _require_real(where, name, values)
    if values.shape == shape:
        if np.ptp(values, axis=1 - axis).max() > UNEVEN * np.ptp(values) / size:
            raise UserError(
                f"{where}: {name} varies along axis {1 - axis}; the arrays must be indexed "
                "[x, y] on a rectangular grid"
            )
        values = values.take(0, axis=1 - axis)
    line = np.squeeze(values).astype(float)
    if line.shape == (size + 1,):
        line = (line[:-1] + line[1:]) / 2
    if line.shape != (size,):
        raise UserError(
            f"{where}: {name} has {size_name(values.shape)} values but the field is "
            f"{size_name(shape)}; both must be on one grid"
        )
    step = (line[-1] - line[0]) / (size - 1)
    if not step or np.abs(line - line[0] - step * np.arange(size)).max() > UNEVEN * abs(step):
        raise UserError(f"{where}: {name} is not evenly spaced; interpolate to an even grid")
    return float(line[0]), float(step)

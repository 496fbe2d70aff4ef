"""A frame as its file gives it: checking it, finding its periodic axes, and completing it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.sparse.linalg import LinearOperator, gmres

from stagewise.core.console import UserError
from stagewise.core.memory import require_memory
from stagewise.tasks.xpoint.field.frame import (
    Array,
    Frame,
    Grid,
    Mask,
    current,
    field_from_flux,
    flux_from_field,
    flux_per_period,
    largest,
    periodic_axes,
    rms,
)
from stagewise.tasks.xpoint.readers.contents import size_name

SMALLEST_SIDE = 4
BYTES_PER_CELL = 40  # the least that a frame takes, while ψ, B and Jz are made from one another
FARTHEST = 1e70  # of a coordinate; with more, its powers would overflow
UNEVEN = 0.02  # how far a coordinate may be from an even grid, in cells
FILLING_STEPS = 40  # of GMRES, to continue B under a mask

Offset = tuple[float, float]  # in cells


@dataclass(frozen=True)
class RawFrame:
    """A frame with psi, or bx and by, or all three, and perhaps jz, and with no periods yet."""

    where: str
    fields: dict[str, Array]
    samples: dict[str, Array]  # other fields, with NaN where they have no value
    grid: Grid
    plane: str
    masked: Mask | None  # where the fields only repeat their nearest values
    time: float = math.nan
    subcells: int = 1  # samples per cell of the simulation, along each axis
    offsets: Mapping[str, Offset] = field(default_factory=dict)  # of fields, and of `@sample`
    reading: str = ""


def raw_frame(
    where: str,
    fields: dict[str, NDArray[Any]],
    samples: dict[str, NDArray[Any]],
    axes: Sequence[NDArray[Any] | None],
    plane: str,
) -> RawFrame:
    """Check 2-D arrays, which may be masked ones, and their coordinates."""
    first = next(iter(fields))
    shape = fields[first].shape
    for name, values in (*fields.items(), *samples.items()):
        if values.shape != shape:
            raise UserError(
                f"{where}: {first} is {size_name(shape)} but {name} is {size_name(values.shape)}; "
                "both must be on one grid"
            )
        _require_real(where, name, values)
    for name, values in fields.items():
        _require_finite(where, name, np.ma.filled(values, 0), float(np.finfo(np.float32).max))
    grid = even_grid(where, shape, axes, plane)

    masks = [np.ma.getmaskarray(values) for values in fields.values() if np.ma.is_masked(values)]
    masked = np.any(masks, axis=0) if masks else None
    fields = {name: np.ascontiguousarray(values, float) for name, values in fields.items()}
    if masked is not None:
        if masked.all():
            raise UserError(f"{where}: {first} has no values, as all its samples are masked")
        fields = {name: _filled(values, masked) for name, values in fields.items()}
    if plane == "rz" and "bx" in fields and axes[0] is not None:
        # R·B has the same nulls, no divergence in the plane, and the poloidal flux for its ψ.
        fields |= {name: fields[name] * grid.axis(0)[:, None] for name in ("bx", "by")}
    samples = {name: np.ma.filled(values.astype(float), np.nan) for name, values in samples.items()}
    return RawFrame(where, fields, samples, grid, plane, masked)


def _filled(values: Array, masked: Mask) -> Array:
    """Give each masked sample the value of the nearest other."""
    i, j = ndimage.distance_transform_edt(masked, return_distances=False, return_indices=True)
    return values[i, j]


def require_plane(where: str, name: str, shape: Sequence[int]) -> None:
    """Refuse an array that is not 2-D, is too small, or would not fit in memory as a frame."""
    if len(shape) != 2 or min(shape) < SMALLEST_SIDE:
        raise UserError(
            f"{where}: the grid of {name} is {size_name(shape)}; a 2-D field needs "
            f"{SMALLEST_SIDE} samples or more along each axis"
        )
    require_memory(where, f"a frame of {size_name(shape)}", BYTES_PER_CELL * math.prod(shape))


def even_grid(
    where: str, shape: tuple[int, ...], axes: Sequence[NDArray[Any] | None], names: Sequence[str]
) -> Grid:
    """Check the coordinates, and make their grid. An axis without any counts in cells."""
    x0, dx = _even_axis(where, names[0] or "x", 0, axes[0], shape)
    y0, dy = _even_axis(where, names[1] or "y", 1, axes[1], shape)
    return Grid((shape[0], shape[1]), (x0, y0), (dx, dy))


def _require_real(where: str, name: str, values: NDArray[Any]) -> None:
    if values.dtype.kind not in "fiu":
        raise UserError(f"{where}: {name} holds {values.dtype.name} values, not real numbers")


def _require_finite(where: str, name: str, values: NDArray[Any], most: float) -> None:
    if largest(values) <= most:  # which NaN is not
        return
    if not np.isfinite(values).all():
        bad = np.argwhere(~np.isfinite(values))
        raise UserError(
            f"{where}: {name} is NaN or infinite at {len(bad):,} of {values.size:,} samples, "
            f"first at {bad[0].tolist()}; mend the file or leave it out"
        )
    raise UserError(f"{where}: {name} is out of float32's range; use other units")


def _even_axis(
    where: str, name: str, axis: int, values: NDArray[Any] | None, shape: tuple[int, ...]
) -> tuple[float, float]:
    """Find the first sample's coordinate and the spacing, from centres, cell edges or a mesh."""
    if values is None:
        return 0.0, 1.0
    size = shape[axis]
    _require_real(where, name, values)
    _require_finite(where, name, values, FARTHEST)
    if values.shape == shape:
        if np.ptp(values, axis=1 - axis).max() > UNEVEN * np.ptp(values) / size:
            raise UserError(
                f"{where}: {name} varies along both axes, or along the wrong one; the grid must "
                "be rectangular"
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
    if abs(step) < 1 / FARTHEST:
        raise UserError(f"{where}: {name} has steps of only {step:g}; use other units")
    return float(line[0]), float(step)


def completed(raw: RawFrame, grid: Grid, file: str, number: int) -> Frame:
    """Move the arrays onto the grid, and derive whichever of ψ, B and Jz the file lacks."""
    box = slice(grid.shape[0]), slice(grid.shape[1])

    def on_grid(values: Array, key: str) -> Array:
        return _moved(values[box], raw.offsets.get(key), grid)

    fields = {name: on_grid(values, name) for name, values in raw.fields.items()}
    samples = {name: on_grid(values, f"@{name}") for name, values in raw.samples.items()}
    masked = None if raw.masked is None else raw.masked[box]
    if masked is not None and ("bx" not in fields or raw.offsets):  # B reaches a sample further
        masked = _widened(masked, grid)

    if "bx" not in fields:
        fields["bx"], fields["by"] = field_from_flux(fields["psi"], grid)
    if "psi" not in fields and masked is not None:
        fields["bx"], fields["by"] = _continued(fields["bx"], fields["by"], masked, grid)
        fields["psi"] = _filled(flux_from_field(fields["bx"], fields["by"], grid), masked)
    elif "psi" not in fields:
        fields["psi"] = flux_from_field(fields["bx"], fields["by"], grid)
    if "jz" not in fields:
        fields["jz"] = current(fields["bx"], fields["by"], grid)
        if masked is not None and not (with_rim := _widened(masked, grid)).all():
            fields["jz"] = _filled(fields["jz"], with_rim)

    _require_single_precision(raw.where, fields)
    psi, bx, by, jz = (fields[name].astype(np.float32) for name in ("psi", "bx", "by", "jz"))
    return Frame(
        file, number, raw.time, grid, psi, bx, by, jz, raw.plane, masked, samples, raw.reading
    )


def _widened(masked: Mask, grid: Grid) -> Mask:
    return ndimage.maximum_filter(masked, 3, mode=grid.filter_modes)


def _moved(values: Array, offset: Offset | None, grid: Grid) -> Array:
    """Interpolate values that lie less than a cell off the grid. At a wall, extrapolate."""
    for axis, share in enumerate(offset or ()):
        direction = 1 if share > 0 else -1
        rows = np.moveaxis(values, axis, 0)[::direction]
        beyond = rows[-1:] if grid.periodic[axis] else 2 * rows[:1] - rows[1:2]
        rows = (1 - abs(share)) * rows + abs(share) * np.concatenate([beyond, rows[:-1]])
        values = np.ascontiguousarray(np.moveaxis(rows[::direction], 0, axis))
    return values


def _continued(bx: Array, by: Array, masked: Mask, grid: Grid) -> Array:
    """Fill the masked part with a B that has no divergence, as any other would distort all of ψ."""
    field = np.stack([bx, by])

    def of_its_flux(field: Array) -> Array:
        psi = flux_from_field(field[0], field[1], grid)
        return np.stack(field_from_flux(psi, grid))[:, masked].ravel()

    def divergent(inside: Array) -> Array:
        alone = np.zeros_like(field)
        alone[:, masked] = inside.reshape(2, -1)
        return inside - of_its_flux(alone)

    lack = of_its_flux(field) - field[:, masked].ravel()
    operator = LinearOperator((len(lack), len(lack)), divergent, dtype=float)
    change, _ = gmres(operator, lack, rtol=1e-3, restart=FILLING_STEPS, maxiter=1)
    field[:, masked] += change.reshape(2, -1)
    return field


def _require_single_precision(where: str, fields: dict[str, Array]) -> None:
    limits = np.finfo(np.float32)
    peaks = {name: largest(values) for name, values in fields.items()}
    for name in fields:
        vanishes = name == "bx" and 0 < max(peaks["bx"], peaks["by"]) < float(limits.tiny) * 1e6
        if peaks[name] > float(limits.max) or vanishes:
            raise UserError(f"{where}: {name} is out of float32's range; use other units")


NEARBY_ROWS = 3
ROUGHEST_SEAM = 2.0  # as a multiple of the roughest row nearby
TWIN_TOLERANCE = 0.1
NEGLIGIBLE = 1e-4  # as a share of the field's rms
ROUNDING = 1e-6  # of float32, with room to spare


def settle_grid(frames: Sequence[RawFrame], periodic: str) -> Grid:
    """Settle the frames' common grid with its periodic axes, detected if `periodic` is `auto`.

    Where a period's first row is repeated as its last, the grid leaves the repeat out.
    """
    grid = frames[0].grid
    shape, wraps = list(grid.shape), [False, False]
    for axis in (0, 1):
        size = shape[axis] - _ends_on_its_first_row(frames, axis)
        if periodic == "auto":
            joins = (_joins_up(_one_period(frame, axis, size)) for frame in frames)
            wraps[axis] = not _ends_are_masked(frames[0], axis) and all(joins)
        else:
            wraps[axis] = periodic_axes(periodic)[axis]
        if wraps[axis]:
            shape[axis] = size
    return replace(grid, shape=(shape[0], shape[1]), periodic=(wraps[0], wraps[1]))


def _ends_are_masked(frame: RawFrame, axis: int) -> bool:
    return frame.masked is not None and frame.masked.take([0, -1], axis).mean() >= 0.5


def _one_period(frame: RawFrame, axis: int, size: int) -> tuple[Array, Array]:
    """Return B as two of (size, samples), as if the first `size` rows on `axis` were a period."""
    # Modal data jumps at every cell's edge, so only one sample per cell is looked at.
    kept = slice(0, size, frame.subcells if size >= SMALLEST_SIDE * frame.subcells else 1)
    rows = {name: np.moveaxis(values, axis, 0)[kept] for name, values in frame.fields.items()}
    if "bx" in rows:
        return rows["bx"], rows["by"]
    psi = rows["psi"]
    along = np.diff(psi, axis=0, append=psi[:1] + flux_per_period(psi, 0))
    return along, np.gradient(psi, axis=1)


def _ends_on_its_first_row(frames: Sequence[RawFrame], axis: int) -> bool:
    size = frames[0].grid.shape[axis]
    if size <= SMALLEST_SIDE * frames[0].subcells:
        return False
    if not all(_ends_are_equal(frame, axis) for frame in frames):
        return False

    def kink(rows: int) -> float:
        components = [part for frame in frames for part in _one_period(frame, axis, rows)]
        return sum(_roughness(component, 2)[0] for component in components)

    # Rows that mirror each other about the seam are equal too, but join up better as they are.
    return kink(size - 1) < kink(size) / 2


def _ends_are_equal(frame: RawFrame, axis: int) -> bool:
    names = ("bx", "by") if "bx" in frame.fields else ("psi",)
    given = [frame.fields[name] for name in names]
    gaps = [values.take([-1], axis) - values.take([0], axis) for values in given]
    if len(given) == 1:  # under a mean field, ψ gains a constant over a period
        gaps[0] -= gaps[0].mean()
    return rms(*gaps) <= ROUNDING * rms(*given)


def _joins_up(field: tuple[Array, Array]) -> bool:
    """Judge the seam. First differences see a jump through noise, and second ones see a kink."""
    negligible = NEGLIGIBLE * rms(*field)
    for rows, order in product(field, (1, 2)):
        seam, nearby = _roughness(rows, order)
        # A double current sheet has one on the seam, and its twin half a period away.
        twin, _ = _roughness(rows, order, -(len(rows) // 2))
        smooth = seam <= ROUGHEST_SEAM * nearby + negligible
        if not smooth and abs(seam - twin) > TWIN_TOLERANCE * seam:
            return False
    return True


def _roughness(rows: Array, order: int, at: int = 0) -> tuple[float, float]:
    """Return the rms of the largest difference across a seam before row `at`, and beside it."""
    near = min(NEARBY_ROWS + order, len(rows))
    differences = np.diff(rows[np.arange(at - near, at + near) % len(rows)], order, axis=0)
    sizes = np.sqrt(np.square(differences).mean(axis=1))
    seam = np.arange(near - order, near)
    # ψ's slope across the seam is in the row before it, so that row's differences are not "beside".
    beside = np.delete(sizes, [seam[0] - 1, *seam])
    return float(sizes[seam].max()), float(beside.max())

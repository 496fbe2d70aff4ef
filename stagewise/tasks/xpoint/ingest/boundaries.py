"""Telling a periodic axis from a walled one, by how the field joins up across its ends."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from stagewise.tasks.xpoint.field.frame import Array, Grid, periodic_axes
from stagewise.tasks.xpoint.field.physics import flux_per_period, rms
from stagewise.tasks.xpoint.ingest.raw import SMALLEST_SIDE, RawFrame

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
    """Tell whether the last row along an axis repeats the first, one period on."""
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

"""The field lines that run through X-points."""

from collections.abc import Iterator

import numpy as np
from contourpy import contour_generator
from scipy.ndimage import map_coordinates

from stagewise.tasks.xpoint.field.frame import Array, Frame
from stagewise.tasks.xpoint.field.physics import flux_per_period
from stagewise.tasks.xpoint.labels.depth import AROUND


def separatrices(frame: Frame, x_points: Array) -> Iterator[Array]:
    """Yield lines of fractional indices (n, 2). They go on across a periodic seam."""
    grid, psi = frame.grid, frame.psi.astype(float)
    masked = np.zeros(grid.shape, bool) if frame.masked is None else frame.masked
    for axis in np.flatnonzero(grid.periodic).tolist():
        psi = np.concatenate([psi, psi.take([0], axis) + flux_per_period(psi, axis)], axis)
        masked = np.concatenate([masked, masked.take([0], axis)], axis)
    contours = contour_generator(z=np.ma.array(psi, mask=masked).T, line_type="Separate")

    def height(places: Array) -> Array:
        return map_coordinates(psi, places.T, order=1, mode="nearest")

    for point in x_points:
        level = float(height(point[None])[0])
        slack = np.abs(height(point + AROUND) - level).max()
        lines: list[Array] = contours.lines(level)  # type: ignore[assignment]
        # Between samples the branches miss the point, along a thin sheet by many cells.
        ways = (it[np.square(it - point).sum(axis=1).argmin()] - point for it in lines)
        flat = (
            np.abs(height(point + np.linspace(0, it, 32)) - level).max() <= slack for it in ways
        )
        chosen = [n for n, is_flat in enumerate(flat) if is_flat]
        ends = [{*map(tuple, grid.wrap(it[[0, -1]].round(2)).round(2).tolist())} for it in lines]
        for n in chosen:  # which grows
            chosen += [m for m, its in enumerate(ends) if m not in chosen and its & ends[n]]
            yield lines[n]

"""All that tracking needs to know of a frame's points, so that the frame itself can go."""

from dataclasses import dataclass

import numpy as np

from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Indices, Mask
from stagewise.tasks.xpoint.field.points import Found
from stagewise.tasks.xpoint.labels.depth import measure, ranking
from stagewise.tasks.xpoint.tracking.partners import partners

CORNERS = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])


@dataclass(frozen=True)
class Sites:
    """A row for each point: the X-points and then the O-points, each the deepest first."""

    grid: Grid
    time: float
    jumps: Array  # (2,), what ψ gains over a period along each axis
    is_x: Mask
    points: Array  # fractional indices, and after them any score
    psi: Array
    depth: Array
    slopes: Array  # (n, 4), those of B, scaled to a norm of 1
    partner: Indices  # a row, or -1
    turns: Indices  # (n, 2), the periods by which the partner lies beyond its own place

    @property
    def places(self) -> Array:
        return self.points[:, :2]

    @property
    def kinds(self) -> dict[str, Mask]:
        return {"X": self.is_x, "O": ~self.is_x}

    @property
    def flux(self) -> Array:
        """ψ at each X-point less that at its partner, with its sign; NaN without one."""
        flux = self.psi - self.psi[self.partner] - self.turns @ self.jumps
        return np.where(self.partner < 0, np.nan, flux)


def sites_of(found: Found, time: float, least_depth: float, least_score: float | None) -> Sites:
    """Measure all the nulls of a frame, and keep those that are deep and likely enough."""
    frame, points = found
    measured = measure(frame, points)
    psi, slopes, kept, order = {}, {}, {}, {}
    for kind, sizes in measured.sizes.items():
        psi[kind], slopes[kind] = _local_shape(frame, measured.jumps, points[kind][:, :2])
        kept[kind] = sizes[:, 0] >= least_depth
        if least_score is not None:
            kept[kind] &= points[kind][:, 2] >= least_score
        ranked = ranking(sizes)
        order[kind] = ranked[kept[kind][ranked]]

    def rows(columns: dict[str, Array]) -> Array:
        return np.concatenate([columns[kind][order[kind]] for kind in "XO"])

    o_points, turns = partners(frame, points, psi, kept, measured)
    counts, row_of = [len(order[kind]) for kind in "XO"], np.full(len(points["O"]) + 1, -1)
    row_of[order["O"]] = counts[0] + np.arange(counts[1])
    return Sites(
        frame.grid,
        time,
        measured.jumps,
        np.repeat([True, False], counts),
        rows(points),
        rows(psi),
        rows(measured.sizes)[:, 0],
        rows(slopes),
        np.append(row_of[o_points[order["X"]]], np.full(counts[1], -1)),
        np.vstack([turns[order["X"]], np.zeros((counts[1], 2), int)]),
    )


def _local_shape(frame: Frame, jumps: Array, nulls: Array) -> tuple[Array, Array]:
    """Interpolate ψ, and take the slopes of B in the cell.

    A line between samples cuts off a peak, by an amount that changes as the peak moves, and that
    would show in the rate. Going half way along each sample's slope is exact for a parabola.
    """
    grid = frame.grid
    cells = np.floor(nulls).clip(max=np.subtract(grid.shape, 2) + grid.periodic).astype(int)
    offsets = (nulls - cells)[:, None] - CORNERS
    turns, corners = np.divmod(cells[:, None] + CORNERS, grid.shape)
    psi, bx, by = (
        it[*np.moveaxis(corners, -1, 0)].astype(float) for it in (frame.psi, frame.bx, frame.by)
    )
    rise = (np.stack([-by, bx], axis=-1) * offsets) @ grid.spacing
    heights = ((psi + turns @ jumps + rise / 2) * (1 - np.abs(offsets)).prod(axis=-1)).sum(axis=1)
    slopes = np.hstack([it @ (CORNERS - 0.5) / grid.spacing for it in (bx, by)])
    return heights, slopes / np.linalg.norm(slopes, axis=1, keepdims=True).clip(1e-300)

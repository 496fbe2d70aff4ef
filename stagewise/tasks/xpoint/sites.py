"""All that tracking needs to know of a frame's points, so that the frame itself can go.

An X-point's *partner* is the O-point whose island it bounds, which is the one that it would cancel
with. If it has none, as when it cancels against a wall, the partner is the one with most flux among
those that steepest ascent or descent reaches from it. Among several sheets that go round a periodic
box, a main X-point has the deepest island of its own sheet.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Indices, Mask
from stagewise.tasks.xpoint.field.points import Found
from stagewise.tasks.xpoint.labels.depth import AROUND, BESIDE, Measured, measure, ranking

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


def sites_of(found: Found, time: float, min_depth: float, min_score: float | None) -> Sites:
    """Measure all the nulls of a frame, and keep those that are deep and likely enough."""
    frame, points = found
    measured = measure(frame, points)
    psi, slopes, kept, order = {}, {}, {}, {}
    for kind, sizes in measured.sizes.items():
        psi[kind], slopes[kind] = _local_shape(frame, measured.jumps, points[kind][:, :2])
        kept[kind] = sizes[:, 0] >= min_depth
        if min_score is not None:
            kept[kind] &= points[kind][:, 2] >= min_score
        ranked = ranking(sizes)
        order[kind] = ranked[kept[kind][ranked]]

    def rows(by_kind: dict[str, Array]) -> Array:
        return np.concatenate([by_kind[kind][order[kind]] for kind in "XO"])

    partners, turns = _partners(frame, points, psi, kept, measured)
    x_count, o_count = len(order["X"]), len(order["O"])
    row_of = np.full(len(points["O"]) + 1, -1)  # by O-point; the last entry is for having none
    row_of[order["O"]] = x_count + np.arange(o_count)
    return Sites(
        grid=frame.grid,
        time=time,
        jumps=measured.jumps,
        is_x=np.repeat([True, False], [x_count, o_count]),
        points=rows(points),
        psi=rows(psi),
        depth=rows(measured.sizes)[:, 0],
        slopes=rows(slopes),
        partner=np.append(row_of[partners[order["X"]]], np.full(o_count, -1)),
        turns=np.vstack([turns[order["X"]], np.zeros((o_count, 2), int)]),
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
    i, j = np.moveaxis(corners, -1, 0)
    psi, bx, by = (values[i, j].astype(float) for values in (frame.psi, frame.bx, frame.by))
    rise = (np.stack([-by, bx], axis=-1) * offsets) @ grid.spacing
    weights = (1 - np.abs(offsets)).prod(axis=-1)
    heights = ((psi + turns @ jumps + rise / 2) * weights).sum(axis=1)
    slopes = np.hstack([component @ (CORNERS - 0.5) / grid.spacing for component in (bx, by)])
    return heights, slopes / np.linalg.norm(slopes, axis=1, keepdims=True).clip(1e-300)


def _partners(
    frame: Frame,
    points: dict[str, Array],
    psi: dict[str, Array],
    kept: dict[str, Mask],
    measured: Measured,
) -> tuple[Indices, Indices]:
    """Give each kept X-point a kept O-point or -1, and the periods (n, 2) by which to shift that.

    `measured` is of all the points. An X-point that cannot cancel, as the main one of a sheet in a
    periodic box, takes the island whose ends it joins round the box.
    """
    grid, pairs = frame.grid, measured.pairs
    x_places, o_places = points["X"][:, :2], points["O"][:, :2]
    partners, turns = np.full(len(x_places), -1), np.zeros((len(x_places), 2), int)
    if not kept["O"].any():
        return partners, turns

    pair_of_x = _pairs_of_x_points(x_places, measured, grid)
    has_pair = kept["O"] & (measured.pair_of["O"] >= 0)
    o_point_of = np.full(len(pairs.into) + 1, -1)  # by pair; the last entry is for having none
    o_point_of[measured.pair_of["O"][has_pair]] = np.flatnonzero(has_pair)
    has_island = o_point_of >= 0
    saddles = np.where(pair_of_x[:, None] < 0, x_places.round(), pairs.passes[pair_of_x])
    saddles = saddles.astype(int)
    saddles -= grid.turns(x_places, saddles) * grid.shape

    def assign(x_points: Indices, o_points: Indices, near: Array | Indices) -> None:
        partners[x_points] = o_points
        turns[x_points] = grid.turns(o_places[o_points], near)

    def assign_by_walking(walkers: Mask, goals: Mask, most_flux: bool) -> None:
        starts = np.flatnonzero(kept["X"] & walkers)
        walker, pair, near = _reached(frame, measured, saddles[starts], goals)
        x_points, o_points = starts[walker], o_point_of[pair]
        shift = grid.turns(o_places[o_points], near) @ measured.jumps
        flux = np.abs(psi["X"][x_points] - psi["O"][o_points] - shift)
        order = np.argsort(-flux if most_flux else flux, kind="stable")
        _, first = np.unique(x_points[order], return_index=True)
        best = order[first]
        assign(x_points[best], o_points[best], near[best])

    cancels = np.flatnonzero(has_island[pair_of_x])
    pair = pair_of_x[cancels]
    bottoms = pairs.bottoms[pair] - pairs.turns[pair] * grid.shape
    assign(cancels, o_point_of[pair], bottoms + saddles[cancels] - pairs.passes[pair])

    # A pair that is too close to show in the samples of ψ has no pass.
    slight = {kind: np.flatnonzero(kept[kind] & (measured.pair_of[kind] < 0)) for kind in "XO"}
    x_points, o_points = nearest_pairs(x_places, o_places, slight["X"], slight["O"], grid)
    assign(x_points, o_points, x_places[x_points])

    # A sheet's basin fills round the box, and then spills over the X-point of the next sheet. That
    # X-point cancels with the basin's island, but bounds the nearer one of its own sheet.
    sheets = np.append(pairs.wraps | pairs.lasting, False)
    if pairs.wraps.any() and (sheets & has_island).sum() > 1:
        unpaired = (pair_of_x < 0) & (partners < 0)
        assign_by_walking(sheets[pair_of_x] | unpaired, sheets & has_island, most_flux=False)
    assign_by_walking(partners < 0, has_island, most_flux=True)
    return partners, turns


def _pairs_of_x_points(places: Array, measured: Measured, grid: Grid) -> Indices:
    """List each X-point's pair, but not one that it has only from another saddle of its height."""
    pair = measured.pair_of["X"]
    passes = measured.pairs.passes[pair]
    far = np.flatnonzero(np.linalg.norm(grid.offsets(places, passes * 1.0), axis=1) > 2 * BESIDE)
    to_nearest, _ = KDTree(places, boxsize=grid.boxsize).query(passes[far])
    foreign = far[to_nearest <= BESIDE]
    return np.where(np.isin(np.arange(len(places)), foreign), -1, pair)


def nearest_pairs(
    a: Array, b: Array, among_a: Indices, among_b: Indices, grid: Grid
) -> tuple[Indices, Indices]:
    """Pair the points of two sets that are each other's nearest, among those given."""
    if not len(among_a) or not len(among_b):
        return among_a[:0], among_b[:0]
    a, b = a[among_a], b[among_b]
    _, there = KDTree(b, boxsize=grid.boxsize).query(a)
    _, back = KDTree(a, boxsize=grid.boxsize).query(b)
    mutual = back[there] == np.arange(len(a))
    return among_a[mutual], among_b[there[mutual]]


def _reached(
    frame: Frame, measured: Measured, saddles: Indices, is_goal: Mask
) -> tuple[Indices, Indices, Indices]:
    """Walk down and up from around each saddle, to the first basin whose pair is a goal.

    Returns for every walk that gets there its saddle, the pair, and where that pair's bottom lies.
    """
    grid, pairs, jumps = frame.grid, measured.pairs, measured.jumps
    saddle = np.arange(len(saddles)).repeat(len(AROUND))
    starts = (saddles[:, None] + AROUND).reshape(-1, 2)
    rise = _heights(frame, jumps, starts) - _heights(frame, jumps, saddles)[saddle]
    sloped = np.isfinite(rise) & (rise != 0)
    saddle, starts, rise = saddle[sloped], starts[sloped], rise[sloped]
    ends = _walked(frame, jumps, starts, np.sign(rise))

    pair = np.full(len(saddle), -1)
    minima, maxima = slice(0, measured.minima), slice(measured.minima, None)
    for walks, basins in (rise < 0, minima), (rise > 0, maxima):
        if walks.any():  # among equal samples, a walk may end beside the bottom
            tree = KDTree(pairs.bottoms[basins], boxsize=grid.boxsize)
            distance, nearest = tree.query(ends[walks])
            pair[walks] = np.where(distance <= BESIDE, nearest + basins.start, -1)
    arrived = pair >= 0
    saddle, ends, pair = saddle[arrived], ends[arrived], pair[arrived]
    turns = grid.turns(pairs.bottoms[pair], ends)

    # Follow each basin into those that it spills into, doubling the steps in each round.
    stays = is_goal[:-1] | (pairs.into < 0)
    into = np.where(stays, np.arange(len(stays)), pairs.into)
    onward = pairs.into_turns * ~stays[:, None]
    for _ in range(len(stays).bit_length()):
        into, onward = into[into], onward + onward[into]
    goal = into[pair]
    near = pairs.bottoms[goal] + (turns + onward[pair]) * grid.shape
    return saddle[is_goal[goal]], goal[is_goal[goal]], near[is_goal[goal]]


def _walked(frame: Frame, jumps: Array, starts: Indices, signs: Array) -> Indices:
    """Step from sample to sample where `signs` times ψ rises most steeply, until it does not."""
    steps = np.vstack([(0, 0), AROUND])
    lengths = np.append(1, np.linalg.norm(AROUND * frame.grid.spacing, axis=1))
    places, moving = starts.copy(), np.arange(len(starts))
    for _ in range(4 * sum(frame.grid.shape)):  # with a jump, a slope may have no end
        heights = _heights(frame, jumps, places[moving, None] + steps)
        slopes = np.fmax((heights - heights[:, :1]) * signs[moving, None] / lengths, 0)
        best = slopes.argmax(axis=1)
        places[moving] += steps[best]
        moving = moving[best > 0]
        if not len(moving):
            break
    return places


def _heights(frame: Frame, jumps: Array, places: Indices) -> Array:
    """Look up ψ at (..., 2), which goes on across a seam, and is NaN beyond a wall."""
    turns, inside = np.divmod(places, frame.grid.shape)
    heights = frame.psi[inside[..., 0], inside[..., 1]] + turns @ jumps
    if not all(frame.grid.periodic):
        heights[turns[..., np.logical_not(frame.grid.periodic)].any(axis=-1)] = np.nan
    return heights

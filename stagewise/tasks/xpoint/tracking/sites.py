"""Each X-point's partner: the O-point whose island it bounds.

That is the one that it would cancel with. If it has none, as when it cancels against a wall, it is
the one with most flux among those that steepest ascent or descent reaches from it. Among several
sheets that go round a periodic box, a main X-point has the deepest island of its own sheet.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Indices, Mask
from stagewise.tasks.xpoint.field.points import Found
from stagewise.tasks.xpoint.labels.depth import AROUND, BESIDE, Measured, measure, ranking


class Partners(NamedTuple):
    """For each X-point an O-point or -1, and the periods (n, 2) by which to shift that one."""

    o_points: Indices
    turns: Indices


def partners(
    frame: Frame,
    points: dict[str, Array],
    psi: dict[str, Array],
    kept: dict[str, Mask],
    measured: Measured,
) -> Partners:
    """Pair the kept X-points with kept O-points. `measured` is of all the points.

    One that cannot cancel, as the main X-point of a sheet in a periodic box, takes the island whose
    ends it joins round the box.
    """
    grid, pairs, (x, o) = frame.grid, measured.pairs, (points[kind][:, :2] for kind in "XO")
    found = Partners(np.full(len(x), -1), np.zeros((len(x), 2), int))
    if not kept["O"].any():
        return found
    own, owned = _own_pairs(x, measured, grid), kept["O"] & (measured.pair_of["O"] >= 0)
    owners = np.full(len(pairs.into) + 1, -1)  # by pair, its O-point
    owners[measured.pair_of["O"][owned]] = np.flatnonzero(owned)
    saddles = np.where(own[:, None] < 0, x.round(), pairs.passes[own]).astype(int)
    saddles -= grid.turns(x, saddles) * grid.shape

    def take(chosen: Indices, o_points: Indices, near: Array | Indices) -> None:
        found.o_points[chosen], found.turns[chosen] = o_points, grid.turns(o[o_points], near)

    cancels = np.flatnonzero(owners[own] >= 0)
    pair = own[cancels]
    bottoms = pairs.bottoms[pair] - pairs.turns[pair] * grid.shape
    take(cancels, owners[pair], bottoms + saddles[cancels] - pairs.passes[pair])

    # A pair that is too close to show in the samples of ψ has no pass.
    slight = {kind: np.flatnonzero(kept[kind] & (measured.pair_of[kind] < 0)) for kind in "XO"}
    chosen, o_points = nearest_pairs(x, o, slight["X"], slight["O"], grid)
    take(chosen, o_points, x[chosen])

    def take_reached(walkers: Mask, goals: Mask, most_flux: bool) -> None:
        starts = np.flatnonzero(kept["X"] & walkers)
        walker, pair, near = _reached(frame, measured, saddles[starts], goals)
        chosen, o_points = starts[walker], owners[pair]
        shift = grid.turns(o[o_points], near) @ measured.jumps
        flux = np.abs(psi["X"][chosen] - psi["O"][o_points] - shift)
        order = np.argsort(-flux if most_flux else flux, kind="stable")
        best = order[np.unique(chosen[order], return_index=True)[1]]
        take(chosen[best], o_points[best], near[best])

    # A sheet's basin fills round the box, and then spills over the X-point of the next sheet. That
    # X-point cancels with the basin's island, but bounds the nearer one of its own sheet.
    sheets = np.append(pairs.wraps | pairs.lasting, False)
    if pairs.wraps.any() and (sheets & (owners >= 0)).sum() > 1:
        unpaired = (own < 0) & (found.o_points < 0)
        take_reached(sheets[own] | unpaired, sheets & (owners >= 0), most_flux=False)
    take_reached(found.o_points < 0, owners >= 0, most_flux=True)
    return found


def _own_pairs(x: Array, measured: Measured, grid: Grid) -> Indices:
    """List each X-point's pair, but not one that it has only from another saddle of its height."""
    own = measured.pair_of["X"]
    passes = measured.pairs.passes[own]
    far = np.flatnonzero(np.linalg.norm(grid.offsets(x, passes * 1.0), axis=1) > 2 * BESIDE)
    foreign = far[KDTree(x, boxsize=grid.boxsize).query(passes[far])[0] <= BESIDE]
    return np.where(np.isin(np.arange(len(x)), foreign), -1, own)


def nearest_pairs(
    a: Array, b: Array, among_a: Indices, among_b: Indices, grid: Grid
) -> tuple[Indices, Indices]:
    """Pair the points of two sets that are each other's nearest, among those given."""
    if not len(among_a) or not len(among_b):
        return among_a[:0], among_b[:0]
    a, b = a[among_a], b[among_b]
    there, back = (KDTree(to, boxsize=grid.boxsize).query(its)[1] for its, to in ((a, b), (b, a)))
    mutual = back[there] == np.arange(len(a))
    return among_a[mutual], among_b[there[mutual]]


def _reached(
    frame: Frame, measured: Measured, saddles: Indices, is_kept: Mask
) -> tuple[Indices, Indices, Indices]:
    """Walk down and up from around each saddle, to the first basin that has a kept O-point.

    Returns for every walk that gets there its saddle, the pair, and where that pair's bottom lies.
    """
    grid, pairs = frame.grid, measured.pairs
    saddle = np.arange(len(saddles)).repeat(len(AROUND))
    starts = (saddles[:, None] + AROUND).reshape(-1, 2)
    rise = (
        _heights(frame, measured.jumps, starts) - _heights(frame, measured.jumps, saddles)[saddle]
    )
    saddle, starts, rise = (it[np.isfinite(rise) & (rise != 0)] for it in (saddle, starts, rise))
    ends, pair = _walked(frame, measured.jumps, starts, np.sign(rise)), np.full(len(saddle), -1)
    for walks, kind in (
        (rise < 0, slice(measured.minima)),
        (rise > 0, slice(measured.minima, None)),
    ):
        if walks.any():  # among equal samples, a walk may end beside the bottom
            tree = KDTree(pairs.bottoms[kind], boxsize=grid.boxsize)
            distance, nearest = tree.query(ends[walks])
            pair[walks] = np.where(distance <= BESIDE, nearest + (kind.start or 0), -1)
    saddle, ends, pair = (it[pair >= 0] for it in (saddle, ends, pair))
    turns = grid.turns(pairs.bottoms[pair], ends)

    stays = is_kept[:-1] | (pairs.into < 0)
    into = np.where(stays, np.arange(len(stays)), pairs.into)
    onward = pairs.into_turns * ~stays[:, None]
    for _ in range(len(stays).bit_length()):
        into, onward = into[into], onward + onward[into]
    near, pair = pairs.bottoms[into[pair]] + (turns + onward[pair]) * grid.shape, into[pair]
    return saddle[is_kept[pair]], pair[is_kept[pair]], near[is_kept[pair]]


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
        if not len(moving := moving[best > 0]):
            break
    return places


def _heights(frame: Frame, jumps: Array, places: Indices) -> Array:
    """Look up ψ at (..., 2), which goes on across a seam, and is NaN beyond a wall."""
    turns, inside = np.divmod(places, frame.grid.shape)
    heights = frame.psi[inside[..., 0], inside[..., 1]] + turns @ jumps
    if not all(frame.grid.periodic):
        heights[turns[..., np.logical_not(frame.grid.periodic)].any(axis=-1)] = np.nan
    return heights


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

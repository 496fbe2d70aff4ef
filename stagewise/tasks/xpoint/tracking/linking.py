"""Telling which point of a frame is which of the frame before.

A link costs more the farther the point is from where it was expected, for the room that it has
among its like, and the more its shape and depth differ. The links with the least total cost are
chosen at once. One that costs 1 is no better than a point that ends and another that begins.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree

from stagewise.tasks.xpoint.field.frame import Array, Grid, Indices, Mask
from stagewise.tasks.xpoint.tracking.sites import Sites

MOST_MISSED = 1  # frames in a row
TIERS = 0.05, 0.005, 0.0005, 0  # of depth: a point's like are those of its tier and the deeper
CHOICES = 4  # of the nearest points, in each tier
LEAST_ROOM, MOST_ROOM = 3.0, 0.25  # in cells, and as a share of the grid's longer side
LEADERS = 32  # the deepest points, whose common motion is taken for that of the frame
ROOM_PER_ISLAND = 3  # a point moves at most so many times as far as it is from the other kind
DEPTH_COST, MISSED_COST = 0.3, 0.4


@dataclass(frozen=True)
class Tracks:
    """The points that may go on, as they were last seen."""

    number: Indices
    is_x: Mask
    place: Array  # in the file's units, as the grid may move
    velocity: Array  # NaN until it has been seen twice
    time: Array
    missed: Indices
    depth: Array
    slopes: Array
    room: Array

    def __getitem__(self, chosen: Mask | Indices) -> "Tracks":
        return Tracks(*(column[chosen] for column in vars(self).values()))


class Linker:
    """Gives the points of frame after frame their track numbers. New ones come from `numbers`."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.numbers = numbers
        self.tracks: Tracks | None = None

    def __call__(self, sites: Sites) -> Indices:
        new, old = _as_tracks(sites), self.tracks
        if old and len(old.number) and len(new.number):
            before, now = _links(old, new, sites.grid, sites.time)
            moved = _way(old[before], new[now], sites.grid) * sites.grid.spacing
            steps = sites.time - old.time[before, None]
            new.number[now] = old.number[before]
            new.velocity[now] = moved / np.where(steps, steps, np.nan)
            old = old[~np.isin(old.number, new.number)]
        born = new.number < 0
        new.number[born] = np.fromiter(self.numbers, int, born.sum())
        self.tracks = new
        if old:
            lost = replace(old, missed=old.missed + 1)[old.missed < MOST_MISSED]
            columns = zip(vars(new).values(), vars(lost).values(), strict=True)
            self.tracks = Tracks(*map(np.concatenate, columns))
        return new.number


def _as_tracks(sites: Sites) -> Tracks:
    count, grid = len(sites.psi), sites.grid
    room = np.full(count, MOST_ROOM * max(grid.shape))
    for least in reversed(TIERS):
        kinds = [np.flatnonzero(it & (sites.depth >= least)) for it in sites.kinds.values()]
        trees = [KDTree(sites.places[it], boxsize=grid.boxsize) for it in kinds]
        for like, own, other in zip(kinds, trees, trees[::-1], strict=True):
            places = sites.places[like]
            room[like] = np.minimum(
                own.query(places, 2)[0][:, 1], ROOM_PER_ISLAND * other.query(places)[0]
            )
    return Tracks(
        np.full(count, -1),
        sites.is_x,
        grid.coordinates(sites.places),
        np.full((count, 2), np.nan),
        np.full(count, sites.time),
        np.zeros(count, int),
        sites.depth,
        sites.slopes,
        room.clip(LEAST_ROOM, max(LEAST_ROOM, MOST_ROOM * max(grid.shape))),
    )


def _likes(is_x: Mask, depth: Array) -> Iterator[Indices]:
    """Yield the points of each kind and tier, the deep tiers first."""
    for least in TIERS:
        for kind in (is_x, ~is_x):
            yield np.flatnonzero(kind & (depth >= least))


def _links(old: Tracks, new: Tracks, grid: Grid, time: float) -> tuple[Indices, Indices]:
    """Link the leading points first, to learn how the whole frame drifts; then link all."""
    seen, drift = old[old.missed == old.missed.min()], np.zeros(2)
    a, b = (it[np.argsort(-it.depth, kind="stable")[:LEADERS]] for it in (seen, new))
    for _ in range(2):
        before, now = _cheapest(a, b, grid, time, drift)
        if len(before) > 1:
            drift = np.median(_way(a[before], b[now], grid), axis=0)
    if step := time - seen.time[0]:
        drift = drift * ((time - old.time) / step)[:, None]
    return _cheapest(old, new, grid, time, drift)


def _way(old: Tracks, new: Tracks, grid: Grid) -> Array:
    """Measure the way from each old point to its new one, in cells."""
    return grid.offsets(grid.indices(old.place), grid.indices(new.place))


def _cheapest(
    old: Tracks, new: Tracks, grid: Grid, time: float, drift: Array
) -> tuple[Indices, Indices]:
    drift = np.broadcast_to(drift, old.place.shape)
    own = old.velocity / grid.spacing * (time - old.time)[:, None]
    own = np.where(np.isnan(own), drift, own)
    before, now = _candidates(old, new, grid, (drift, own))
    a, b = old[before], new[now]
    # A point may have kept its own velocity, or have moved with the rest, or anything between.
    way, off = (own - drift)[before], grid.offsets(drift[before], _way(a, b, grid))
    along = (off * way).sum(axis=1) / np.square(way).sum(axis=1).clip(1e-12)
    distance = np.linalg.norm(off - way * along.clip(0, 1)[:, None], axis=1)
    unlike = (1 - (a.slopes * b.slopes).sum(axis=1)) / 2  # 1 for a maximum and a minimum of ψ
    deeper = np.abs(a.depth - b.depth) / (a.depth + b.depth + TIERS[-2])
    costs = np.square(distance / np.maximum(a.room, b.room)) + unlike
    costs += DEPTH_COST * deeper + MISSED_COST * a.missed
    return _matched(
        before[costs < 1], now[costs < 1], costs[costs < 1], len(old.time), len(new.time)
    )


def _candidates(
    old: Tracks, new: Tracks, grid: Grid, moves: tuple[Array, ...]
) -> tuple[Indices, Indices]:
    start, end, pairs = (
        grid.indices(old.place),
        grid.wrap(grid.indices(new.place)),
        [np.empty(0, int)],
    )
    for ours, theirs in zip(_likes(old.is_x, old.depth), _likes(new.is_x, new.depth), strict=True):
        if len(ours) and len(theirs):
            tree, nearest = KDTree(end[theirs], boxsize=grid.boxsize), range(1, CHOICES + 1)
            for move in moves:
                near = tree.query((start + move)[ours], [*nearest[: len(theirs)]])[1]
                pairs.append((ours[:, None] * len(end) + theirs[near]).ravel())
    return np.divmod(np.unique(np.concatenate(pairs)), len(end))


def _matched(
    rows: Indices, columns: Indices, costs: Array, old: int, new: int
) -> tuple[Indices, Indices]:
    """Solve the assignment, in which each old point may also end, for a cost of 1."""
    ends = np.arange(old)
    edges = np.append(rows, ends), np.append(columns, new + ends)
    weights = np.append(costs, np.ones(old)) + 1  # a weight of 0 would be no edge
    before, now = min_weight_full_bipartite_matching(coo_array((weights, edges)).tocsr())
    return before[now < new], now[now < new]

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
    missed: Indices  # frames since then
    depth: Array
    slopes: Array
    room: Array  # in cells

    def __getitem__(self, chosen: Mask | Indices) -> "Tracks":
        return Tracks(*(column[chosen] for column in vars(self).values()))

    def __add__(self, other: "Tracks") -> "Tracks":
        columns = zip(vars(self).values(), vars(other).values(), strict=True)
        return Tracks(*map(np.concatenate, columns))

    def deepest(self, count: int) -> "Tracks":
        return self[np.argsort(-self.depth, kind="stable")[:count]]

    def likes(self) -> Iterator[Indices]:
        """Yield the rows of each kind and tier, the deep tiers first."""
        for min_depth in TIERS:
            for kind in (self.is_x, ~self.is_x):
                yield np.flatnonzero(kind & (self.depth >= min_depth))


class Linker:
    """Gives the points of frame after frame their track numbers. New ones come from `numbers`."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.numbers = numbers
        self.tracks: Tracks | None = None

    def __call__(self, sites: Sites) -> Indices:
        old, new = self.tracks, _as_tracks(sites)
        if old and len(old.number) and len(new.number):
            before, now = _links(old, new, sites.grid, sites.time)
            moved = _displacement(old[before], new[now], sites.grid) * sites.grid.spacing
            steps = sites.time - old.time[before, None]
            new.number[now] = old.number[before]
            new.velocity[now] = moved / np.where(steps, steps, np.nan)
        born = new.number < 0
        new.number[born] = np.fromiter(self.numbers, int, born.sum())

        self.tracks = new
        if old:
            lost = old[~np.isin(old.number, new.number) & (old.missed < MOST_MISSED)]
            self.tracks = new + replace(lost, missed=lost.missed + 1)
        return new.number


def _as_tracks(sites: Sites) -> Tracks:
    count = len(sites.psi)
    return Tracks(
        number=np.full(count, -1),
        is_x=sites.is_x,
        place=sites.grid.coordinates(sites.places),
        velocity=np.full((count, 2), np.nan),
        time=np.full(count, sites.time),
        missed=np.zeros(count, int),
        depth=sites.depth,
        slopes=sites.slopes,
        room=_room(sites),
    )


def _room(sites: Sites) -> Array:
    """Measure how many cells each point may move, by the neighbours of its tier of depth."""
    most = MOST_ROOM * max(sites.grid.shape)
    room = np.full(len(sites.psi), most)
    for min_depth in reversed(TIERS):
        kinds = [np.flatnonzero(kind & (sites.depth >= min_depth)) for kind in sites.kinds.values()]
        trees = [KDTree(sites.places[rows], boxsize=sites.grid.boxsize) for rows in kinds]
        for rows, same_kind, other_kind in zip(kinds, trees, trees[::-1], strict=True):
            to_same, _ = same_kind.query(sites.places[rows], 2)  # the nearest is the point itself
            to_other, _ = other_kind.query(sites.places[rows])
            room[rows] = np.minimum(to_same[:, 1], ROOM_PER_ISLAND * to_other)
    return room.clip(LEAST_ROOM, max(LEAST_ROOM, most))


def _links(old: Tracks, new: Tracks, grid: Grid, time: float) -> tuple[Indices, Indices]:
    """Link the leading points first, to learn how the whole frame drifts; then link all."""
    latest = old[old.missed == old.missed.min()]
    old_leaders, new_leaders = latest.deepest(LEADERS), new.deepest(LEADERS)
    drift = np.zeros(2)
    for _ in range(2):
        before, now = _cheapest_links(old_leaders, new_leaders, grid, time, drift)
        if len(before) > 1:
            drift = np.median(_displacement(old_leaders[before], new_leaders[now], grid), axis=0)
    if step := time - latest.time[0]:
        drift = drift * ((time - old.time) / step)[:, None]
    return _cheapest_links(old, new, grid, time, drift)


def _displacement(old: Tracks, new: Tracks, grid: Grid) -> Array:
    """Measure the way from each old point to its new one, in cells."""
    return grid.offsets(grid.indices(old.place), grid.indices(new.place))


def _cheapest_links(
    old: Tracks, new: Tracks, grid: Grid, time: float, drift: Array
) -> tuple[Indices, Indices]:
    drift = np.broadcast_to(drift, old.place.shape)
    coasting = old.velocity / grid.spacing * (time - old.time)[:, None]
    coasting = np.where(np.isnan(coasting), drift, coasting)
    before, now = _candidates(old, new, grid, (drift, coasting))
    start, end = old[before], new[now]

    # A point may have kept its own velocity, or have moved with the rest, or anything between.
    leeway = (coasting - drift)[before]
    deviation = grid.offsets(drift[before], _displacement(start, end, grid))
    along = (deviation * leeway).sum(axis=1) / np.square(leeway).sum(axis=1).clip(1e-12)
    distance = np.linalg.norm(deviation - leeway * along.clip(0, 1)[:, None], axis=1)
    # This is 1 for a maximum and a minimum of ψ.
    shape_change = (1 - (start.slopes * end.slopes).sum(axis=1)) / 2
    depth_change = np.abs(start.depth - end.depth) / (start.depth + end.depth + TIERS[-2])
    costs = np.square(distance / np.maximum(start.room, end.room)) + shape_change
    costs += DEPTH_COST * depth_change + MISSED_COST * start.missed

    cheap = costs < 1
    return _assignment(before[cheap], now[cheap], costs[cheap], len(old.time), len(new.time))


def _candidates(
    old: Tracks, new: Tracks, grid: Grid, moves: tuple[Array, ...]
) -> tuple[Indices, Indices]:
    """List the links from each old point to those of its like that lie nearest after a move."""
    starts, ends = grid.indices(old.place), grid.wrap(grid.indices(new.place))
    links = [np.empty(0, int)]  # each as one number, so that repeats can be dropped
    for before, now in zip(old.likes(), new.likes(), strict=True):
        if not len(before) or not len(now):
            continue
        tree = KDTree(ends[now], boxsize=grid.boxsize)
        ranks = list(range(1, min(CHOICES, len(now)) + 1))
        for move in moves:
            _, nearest = tree.query((starts + move)[before], ranks)
            links.append((before[:, None] * len(ends) + now[nearest]).ravel())
    return np.divmod(np.unique(np.concatenate(links)), len(ends))


def _assignment(
    rows: Indices, columns: Indices, costs: Array, old_count: int, new_count: int
) -> tuple[Indices, Indices]:
    """Choose the cheapest links, one to one. Each old point may also end, for a cost of 1."""
    ends = np.arange(old_count)
    edges = np.append(rows, ends), np.append(columns, new_count + ends)
    weights = np.append(costs, np.ones(old_count)) + 1  # a weight of 0 would be no edge
    before, now = min_weight_full_bipartite_matching(coo_array((weights, edges)).tocsr())
    return before[now < new_count], now[now < new_count]

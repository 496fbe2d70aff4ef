"""The depth of a null: the flux between it and the one that it would cancel with.

That is the persistence of ψ: how far each basin around a minimum, or a maximum, fills before it
spills over a saddle into a deeper one. It is measured on the samples of ψ, and then handed to the
nulls of B that these stand for.

Samples touch their eight neighbours. Only the basins and the passes between them matter, so these
are found first, for all samples at once. Then, round by round, every basin whose lowest pass leads
to a deeper one is merged into it. Heights are only ever compared across a pass, which is what lets
a periodic axis have a jump.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Indices, Mask, Periodic
from stagewise.tasks.xpoint.field.points import values_at

AROUND = np.array([step for step in product((-1, 0, 1), repeat=2) if any(step)])
LEVELS = 2.0**40  # heights are whole numbers up to this, so that adding a jump rounds nothing

NO_MEAN_FIELD = 1e-4  # a jump of ψ below this share of its range is rounding
DEPTHS = np.array([0, *(1e-4 * 1.5 ** np.arange(18))]).round(5)  # to choose a least one from
DEEP = 0.01  # from which pictures count a point as deep
BESIDE = 2.0  # cells
TIE = 0.02  # as a share of a pair's flux, within which two heights may be one
CHOICES = 4  # of the nearest nulls, for each sample


class Pairs(NamedTuple):
    """Samples as indices (n, 2), and the height between each bottom and its pass."""

    bottoms: Indices
    passes: Indices
    heights: Array
    lasting: Mask  # the deepest basin, with the lowest pass that leads round the box
    turns: Indices  # (n, 2), the periods by which the pass lies beyond the bottom
    into: Indices  # the pair whose basin it spills into, or -1
    into_turns: Indices  # (n, 2), the periods by which that bottom lies beyond this one
    wraps: Mask  # the basin joins itself round the box before it spills, as a sheet does


@dataclass(frozen=True)
class _Passes:
    """Ways from one basin to another, each listed in both directions."""

    start: Indices
    end: Indices
    turns: Indices  # (n, 2), the periods by which the end lies beyond the start
    level: Array  # as seen from the start
    sample: Indices
    sample_turns: Indices  # (n, 2), the periods by which the sample lies beyond the start

    def __getitem__(self, chosen: Indices | Mask) -> "_Passes":
        return _Passes(*(column[chosen] for column in vars(self).values()))

    @staticmethod
    def joined(parts: list["_Passes"]) -> "_Passes":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return _Passes(*map(np.concatenate, columns))


def basin_pairs(heights: Array, periodic: Periodic, jumps: Array) -> Pairs:
    """Pair each basin with the pass at which it ends. `jumps` are the gains over a period.

    A lasting basin that has no pass round the box is paired with its own bottom.
    """
    unit = (float(np.ptp(heights)) or 1.0) / LEVELS
    jumps = np.round(jumps / unit)
    levels = np.round((heights.astype(float) - heights.min()) / unit)
    for axis in np.flatnonzero(periodic).tolist():
        levels = np.concatenate([levels, levels.take([0], axis) + jumps[axis]], axis)
    bottoms, passes = _basins(levels, periodic, jumps)
    floors = np.append(levels.ravel()[bottoms], -np.inf)  # the last is where endless slopes lead

    spilled = []
    is_left = np.ones(len(bottoms), bool)
    first_loops = np.full(len(floors), np.inf)
    while True:
        spills = _spills(passes, floors, jumps)
        if not len(spills.start):
            break
        spilled.append(spills)
        is_left[spills.start] = False
        loops = passes[(passes.start == passes.end) & passes.turns.any(axis=1)]
        np.minimum.at(first_loops, loops.start, loops.level)
        passes = _merged(passes, spills, len(floors), jumps)
    ends = _Passes.joined([*spilled, _lasting(np.flatnonzero(is_left), passes, bottoms, floors)])

    def turns_and_indices(samples: Indices) -> tuple[Indices, Indices]:
        return np.divmod(np.column_stack(np.divmod(samples, levels.shape[1])), heights.shape)

    bottom_turns, bottom_indices = turns_and_indices(bottoms[ends.start])
    pass_turns, pass_indices = turns_and_indices(ends.sample)
    into = np.append(np.argsort(ends.start), -1)[ends.end]
    return Pairs(
        bottoms=bottom_indices,
        passes=pass_indices,
        heights=(ends.level - floors[ends.start]) * unit,
        lasting=is_left[ends.start],
        turns=ends.sample_turns + pass_turns - bottom_turns,
        into=into,
        into_turns=ends.turns + bottom_turns[into] - bottom_turns,
        wraps=first_loops[ends.start] < ends.level,
    )


def _lasting(basins: Indices, passes: _Passes, bottoms: Indices, floors: Array) -> _Passes:
    """End the basin that never spills, if any, at the lowest of its passes round the box."""
    nowhere = np.full(len(basins), len(bottoms))
    no_turns = np.zeros((len(basins), 2), int)
    if not len(passes.start):
        return _Passes(basins, nowhere, no_turns, floors[basins], bottoms[basins], no_turns)
    loop = passes[np.argsort(passes.level)[: min(1, len(basins))]]
    return _Passes(basins, nowhere, no_turns, loop.level, loop.sample, loop.sample_turns)


def _ways_down() -> Indices:
    """Name one neighbour in each separate group of lower ones, for every set of those: (256, 4)."""
    ways = np.full((256, 4), -1)
    for lower in range(256):
        ring = np.insert(lower >> np.arange(8) & 1, 4, 0).reshape(3, 3)
        groups, count = ndimage.label(ring, np.ones((3, 3)))
        for group in range(count):
            ways[lower, group] = np.argmax(np.delete(groups, 4) == group + 1)
    return ways


WAYS_DOWN = _ways_down()


def _basins(levels: Array, periodic: Periodic, jumps: Array) -> tuple[Indices, _Passes]:
    """Find the bottoms and passes. A periodic axis ends on its first row, and is joined there."""
    nx, ny = levels.shape
    lower = _lower_neighbours(levels).ravel()
    steps = np.append(AROUND @ (ny, 1), 0).astype(np.int32)[WAYS_DOWN]
    bottoms = np.flatnonzero(lower == 0)
    drain = np.arange(levels.size, dtype=np.int32) + steps[:, 0][lower]
    while not np.array_equal(drain, further := drain.take(drain)):
        drain = further

    # A sample with several ways down is a pass from where the first leads to each of the others.
    forks = np.flatnonzero((steps[:, 1] != 0)[lower])
    fork, way = np.nonzero(steps[lower[forks], 1:])
    here = [forks[fork]]
    there = [forks[fork] + steps[lower[forks[fork]], way + 1]]
    turns = [np.zeros((len(fork), 2), int)]
    # So is each sample on a seam, from the last row to the first.
    first_rows = np.arange(ny), np.arange(nx) * ny
    to_last_row = (nx - 1) * ny, ny - 1
    for axis in np.flatnonzero(periodic).tolist():
        here.append(first_rows[axis] + to_last_row[axis])
        there.append(first_rows[axis])
        turns.append(np.tile(np.eye(2, dtype=int)[axis], (len(first_rows[axis]), 1)))

    sample, turn = np.concatenate(here), np.concatenate(turns)
    start = np.searchsorted(bottoms, drain[sample])
    end = np.searchsorted(bottoms, drain[np.concatenate(there)])
    level = levels.ravel()[sample]
    forth = _Passes(start, end, turn, level, sample, np.zeros_like(turn))
    back = _Passes(end, start, -turn, level - turn @ jumps, sample, -turn)
    return bottoms, _Passes.joined([forth, back])


def _lower_neighbours(levels: Array) -> NDArray[np.uint8]:
    """Give each sample a bit for each of AROUND, which is set if that neighbour is lower."""
    nx, ny = levels.shape
    walled = np.pad(levels, 1, constant_values=np.inf)
    lower = np.zeros((nx, ny), np.uint8)
    for bit, (i, j) in enumerate(AROUND + 1):
        below = np.less_equal if bit < 4 else np.less  # of equals, the earlier sample is lower
        lower |= below(walled[i : i + nx, j : j + ny], levels).view(np.uint8) << bit
    return lower


def _spills(passes: _Passes, floors: Array, jumps: Array) -> _Passes:
    """Choose each basin's lowest pass, if that leads to a deeper basin."""
    drop = floors[passes.start] - floors[passes.end] - passes.turns @ jumps
    leads_away = (passes.start != passes.end) | (drop != 0)
    lowest = np.full(len(floors), np.inf)
    np.minimum.at(lowest, passes.start[leads_away], passes.level[leads_away])
    deeper = (drop > 0) | ((drop == 0) & (passes.end < passes.start))
    chosen = np.flatnonzero(deeper & (passes.level == lowest[passes.start]))
    return passes[chosen[np.unique(passes.start[chosen], return_index=True)[1]]]


def _merged(passes: _Passes, spills: _Passes, basins: int, jumps: Array) -> _Passes:
    """Hand the passes of the basins that spill on to those that they end up in."""
    into, turns = np.arange(basins), np.zeros((basins, 2), int)
    into[spills.start], turns[spills.start] = spills.end, spills.turns
    moving = spills.start
    for _ in range(basins.bit_length()):
        turns[moving] += turns[into[moving]]
        into[moving] = into[into[moving]]
    into[np.isin(into, moving)] = basins - 1  # they spill round and round a box with a jump
    before, after = turns[passes.start], turns[passes.end]
    moved = _Passes(
        start=into[passes.start],
        end=into[passes.end],
        turns=passes.turns + after - before,
        level=passes.level - before @ jumps,
        sample=passes.sample,
        sample_turns=passes.sample_turns - before,
    )
    leads_somewhere = (moved.start != moved.end) | moved.turns.any(axis=1)
    return moved[(moved.start != basins - 1) & leads_somewhere]


class Measured(NamedTuple):
    """The pairs of ψ, its minima before its maxima, and by kind the pair of each point, or -1."""

    pairs: Pairs
    minima: int
    jumps: Array  # what ψ gains over a period along each axis
    pair_of: dict[str, Indices]
    sizes: dict[str, Array]


def depths(frame: Frame, points: dict[str, Array]) -> dict[str, Array]:
    """Measure the finder's points, by kind, as (n, 2): the depth, and its flux in the file's units.

    Depth is a share of the range of ψ. It is 1 for a point that cannot cancel, whose flux is then
    that of its island, and 0 for one too slight to show in the samples of ψ.
    """
    return measure(frame, points).sizes


def measure(frame: Frame, points: dict[str, Array]) -> Measured:
    """Pair the extrema of ψ with its saddles, and give each of the finder's points its pair."""
    grid = frame.grid
    span = float(np.ptp(frame.psi)) or 1.0
    slopes = -frame.by.mean(dtype=float), frame.bx.mean(dtype=float)
    jumps = np.multiply(slopes, grid.spacing) * grid.boxsize
    jumps[np.abs(jumps) < NO_MEAN_FIELD * span] = 0

    low = basin_pairs(frame.psi, grid.periodic, jumps)
    high = basin_pairs(-frame.psi, grid.periodic, -jumps)
    minima = len(low.into)
    high = high._replace(into=np.where(high.into < 0, -1, high.into + minima))
    pairs = Pairs._make(map(np.concatenate, zip(low, high, strict=True)))
    sizes = np.column_stack([np.where(pairs.lasting, 1, pairs.heights / span), pairs.heights])
    sizes[:, 0] = sizes[:, 0].clip(max=1)  # with a mean field, an island may leave the frame

    saddles = pairs.heights > 0
    if not all(grid.periodic):
        saddles &= ~pairs.lasting
        saddles[_deeper_twins(pairs, saddles, grid)] = False
    extrema = (pairs.heights > 0) | pairs.lasting
    candidates = {"X": (pairs.passes, saddles), "O": (pairs.bottoms, extrema)}
    pair_of = {}
    for kind, nulls in points.items():
        samples, chosen = candidates[kind]
        owners = _hand_out(samples[chosen], sizes[chosen], nulls[:, :2], frame, jumps)
        pair_of[kind] = np.append(np.flatnonzero(chosen), -1)[owners]
    sizes = np.vstack([sizes, (0, 0)])  # for the pair -1
    sizes_of = {kind: sizes[pair] for kind, pair in pair_of.items()}
    return Measured(pairs, minima, jumps, pair_of, sizes_of)


def ranking(sizes: Array) -> Indices:
    """Order points by their depth, the deepest first, and equal ones by their flux."""
    return np.lexsort(-sizes.T[::-1])


def deepest_first(frame: Frame, points: dict[str, Array], least: float) -> dict[str, Array]:
    """Rank the points of at least that depth, and add it as their last column."""
    ranked = {}
    for kind, sizes in depths(frame, points).items():
        order = ranking(sizes)
        deep = order[sizes[order, 0] >= least]
        ranked[kind] = np.column_stack([points[kind], sizes[:, 0]])[deep]
    return ranked


def _deeper_twins(pairs: Pairs, saddles: Mask, grid: Grid) -> Indices:
    """Find the deeper of each two pairs that end at one saddle, as walls allow a low and a high."""
    reach = np.linalg.norm(grid.offsets(pairs.bottoms * 1.0, pairs.passes * 1.0), axis=1)
    wide = np.flatnonzero(saddles & (reach > 2 * BESIDE))
    tree = KDTree(pairs.passes[wide], boxsize=grid.boxsize)
    twins = wide[tree.query_pairs(1.5, output_type="ndarray")]
    return twins[np.arange(len(twins)), pairs.heights[twins].argmax(axis=1)]


def _hand_out(samples: Indices, sizes: Array, nulls: Array, frame: Frame, jumps: Array) -> Indices:
    """Give each sample to the nearest null that is still free, the deepest first; the rest get -1.

    Along a thin sheet the two may lie far apart, so a null also fits if its ψ is about the same.
    """
    grid = frame.grid
    found = np.full(len(nulls), -1)
    if not len(nulls) or not len(samples):
        return found
    choices = range(1, min(CHOICES, len(nulls)) + 1)
    distance, near = KDTree(nulls, boxsize=grid.boxsize).query(samples, list(choices))
    across = grid.turns(samples[:, None], nulls[near]) @ jumps
    psi, levels = values_at(frame, nulls)[0], frame.psi[tuple(samples.T)]
    gap = psi[near] - across - levels[:, None]
    outermost = (samples == 0) | (samples == np.subtract(grid.shape, 1))
    inside = ~(outermost & np.logical_not(grid.periodic)).any(axis=1, keepdims=True)
    fits = (distance <= BESIDE) | (inside & (np.abs(gap) <= sizes[:, 1:] / 2))
    owners: dict[int, int] = {}
    order = ranking(sizes)
    fitting = np.where(fits, near, -1).tolist()
    for sample in order.tolist():
        for null in fitting[sample]:
            if null >= 0 and owners.setdefault(null, sample) == sample:
                break
    found[list(owners)] = list(owners.values())
    # Among saddles of one height, as in a lattice of islands, two pairs may end at the same.
    crowded = (distance[:, 0] <= BESIDE) & inside[:, 0] & (sizes[:, 0] > TIE)
    for sample in order[crowded[order] & ~np.isin(order, found)]:
        gaps = np.where(found < 0, np.abs(psi - levels[sample]), np.inf)
        if gaps.min() <= TIE * sizes[sample, 1]:
            found[gaps.argmin()] = sample
    return found

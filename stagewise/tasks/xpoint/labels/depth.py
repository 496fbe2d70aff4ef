"""The persistence of a landscape's basins: how far each fills before it spills into a deeper one.

Samples touch their eight neighbours. Only the basins and the passes between them matter, so these
are found first, for all samples at once. Then, round by round, every basin whose lowest pass leads
to a deeper one is merged into it. Heights are only ever compared across a pass, which is what lets
a periodic axis have a jump.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Indices, Periodic
from stagewise.tasks.xpoint.field.points import values_at

AROUND = np.array([step for step in product((-1, 0, 1), repeat=2) if any(step)])
LEVELS = 2.0**40  # heights are whole numbers up to this, so that adding a jump rounds nothing


class Pairs(NamedTuple):
    """Samples as indices (n, 2), and the height between each bottom and its pass."""

    bottoms: Indices
    passes: Indices
    heights: Array
    lasting: NDArray[np.bool_]  # the deepest basin, with the lowest pass that leads round the box
    turns: Indices  # (n, 2), the periods by which the pass lies beyond the bottom
    into: Indices  # the pair whose basin it spills into, or -1
    into_turns: Indices  # (n, 2), the periods by which that bottom lies beyond this one
    wraps: NDArray[
        np.bool_
    ]  # the basin joins itself round the box before it spills, as a sheet does


@dataclass(frozen=True)
class _Passes:
    """Ways from one basin to another, each listed in both directions."""

    start: Indices
    end: Indices
    turns: Indices  # (n, 2), the periods by which the end lies beyond the start
    level: Array  # as seen from the start
    sample: Indices
    sample_turns: Indices  # (n, 2), the periods by which the sample lies beyond the start

    def __getitem__(self, chosen: Indices | NDArray[np.bool_]) -> "_Passes":
        return _Passes(*(column[chosen] for column in vars(self).values()))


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

    ended: list[_Passes] = []
    first_loops = np.full(len(floors), np.inf)
    while len((spills := _spills(passes, floors, jumps)).start):
        ended.append(spills)
        loops = passes[(passes.start == passes.end) & passes.turns.any(axis=1)]
        np.minimum.at(first_loops, loops.start, loops.level)
        passes = _merged(passes, spills, len(floors), jumps)
    gone = np.concatenate([np.empty(0, int), *(it.start for it in ended)])
    left = np.setdiff1d(np.arange(len(bottoms)), gone)
    loop = passes[np.argsort(passes.level)[:1]]
    here, nowhere = np.zeros((len(left), 2), int), np.full(len(left), len(bottoms))
    top = (loop.level, loop.sample, loop.sample_turns) if len(loop.start) else None
    lasting: list[Any] = [it[: len(left)] for it in top or (floors[left], bottoms[left], here)]
    ended.append(_Passes(left, nowhere, here, *lasting))

    ends = _Passes(*map(np.concatenate, zip(*(vars(it).values() for it in ended), strict=True)))
    (below, bottom), (above, sample) = (
        np.divmod(np.column_stack(np.divmod(it, levels.shape[1])), heights.shape)
        for it in (bottoms[ends.start], ends.sample)
    )
    into = np.append(np.argsort(ends.start), -1)[ends.end]
    return Pairs(
        bottom,
        sample,
        (ends.level - floors[ends.start]) * unit,
        np.arange(len(into)) >= len(gone),
        ends.sample_turns + above - below,
        into,
        ends.turns + below[into] - below,
        first_loops[ends.start] < ends.level,
    )


def _ways_down() -> Indices:
    """Name one neighbour in each separate group of lower ones, for every set of those: (256, 4)."""
    ways = np.full((256, 4), -1)
    for lower in range(256):
        ring = np.insert(lower >> np.arange(8) & 1, 4, 0).reshape(3, 3)
        groups, count = ndimage.label(ring, np.ones((3, 3)))
        ways[lower, :count] = [np.argmax(np.delete(groups, 4) == n + 1) for n in range(count)]
    return ways


WAYS_DOWN = _ways_down()


def _basins(levels: Array, periodic: Periodic, jumps: Array) -> tuple[Indices, _Passes]:
    """Find the bottoms and passes. A periodic axis ends on its first row, and is joined there."""
    (nx, ny), flat = levels.shape, levels.ravel()
    walled, lower = np.pad(levels, 1, constant_values=np.inf), np.zeros((nx, ny), np.uint8)
    for bit, (i, j) in enumerate(AROUND + 1):
        below = np.less_equal if bit < 4 else np.less  # of equals, the earlier sample is lower
        lower |= below(walled[i : i + nx, j : j + ny], levels).view(np.uint8) << bit
    del walled
    exits, steps = lower.ravel(), np.append(AROUND @ (ny, 1), 0).astype(np.int32)[WAYS_DOWN]
    bottoms = np.flatnonzero(exits == 0)
    drain = np.arange(flat.size, dtype=np.int32) + steps[:, 0][exits]
    while not np.array_equal(drain, further := drain.take(drain)):
        drain = further

    forks = np.flatnonzero((steps[:, 1] != 0)[exits])
    fork, way = np.nonzero(steps[exits[forks], 1:])
    here, there = [forks[fork]], [forks[fork] + steps[exits[forks[fork]], way + 1]]
    turns = [np.zeros((len(fork), 2), int)]
    first_rows = np.arange(ny), np.arange(nx) * ny
    for axis in np.flatnonzero(periodic).tolist():
        here.append(first_rows[axis] + ((nx - 1) * ny, ny - 1)[axis])
        there.append(first_rows[axis])
        turns.append(np.tile(np.eye(2, dtype=int)[axis], (len(first_rows[axis]), 1)))
    sample, turn = np.concatenate(here), np.concatenate(turns)
    start, end = (np.searchsorted(bottoms, drain[it]) for it in (sample, np.concatenate(there)))
    level = flat[sample]
    both_ways = (start, end), (end, start), (turn, -turn), (level, level - turn @ jumps)
    samples = (sample, sample), (0 * turn, -turn)
    columns: list[NDArray[Any]] = [np.concatenate(it) for it in (*both_ways, *samples)]
    return bottoms, _Passes(*columns)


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
    start, end, turn = into[passes.start], into[passes.end], passes.turns + after - before
    level, sample_turns = passes.level - before @ jumps, passes.sample_turns - before
    moved = _Passes(start, end, turn, level, passes.sample, sample_turns)
    return moved[(start != basins - 1) & ((start != end) | turn.any(axis=1))]


NO_MEAN_FIELD = 1e-4  # a jump of ψ below this share of its range is rounding
DEPTHS = np.array([0, *(1e-4 * 1.5 ** np.arange(18))]).round(5)  # to choose a least one from
DEEP = 0.01  # from which pictures count a point as deep
BESIDE = 2.0  # cells
TIE = 0.02  # as a share of a pair's flux, within which two heights may be one
CHOICES = 4  # of the nearest nulls, for each sample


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
    span, grid = float(np.ptp(frame.psi)) or 1.0, frame.grid
    slopes = -frame.by.mean(dtype=float), frame.bx.mean(dtype=float)
    jumps = np.multiply(slopes, grid.spacing) * grid.boxsize
    jumps[np.abs(jumps) < NO_MEAN_FIELD * span] = 0
    low, high = (basin_pairs(sign * frame.psi, grid.periodic, sign * jumps) for sign in (1, -1))
    high = high._replace(into=np.where(high.into < 0, -1, high.into + len(low.into)))
    pairs = Pairs._make(map(np.concatenate, zip(low, high, strict=True)))
    sizes = np.column_stack([np.where(pairs.lasting, 1, pairs.heights / span), pairs.heights])
    sizes[:, 0] = sizes[:, 0].clip(max=1)  # with a mean field, an island may leave the frame

    saddles = pairs.heights > 0
    if not all(grid.periodic):
        saddles &= ~pairs.lasting
        saddles[_deeper_twins(pairs, saddles, grid)] = False
    extrema = (pairs.heights > 0) | pairs.lasting
    known, pair_of = {"X": (pairs.passes, saddles), "O": (pairs.bottoms, extrema)}, {}
    for kind, nulls in points.items():
        samples, chosen = known[kind]
        owners = _hand_out(samples[chosen], sizes[chosen], nulls[:, :2], frame, jumps)
        pair_of[kind] = np.append(np.flatnonzero(chosen), -1)[owners]
    sizes = np.vstack([sizes, (0, 0)])
    return Measured(pairs, len(low.into), jumps, pair_of, {k: sizes[n] for k, n in pair_of.items()})


def ranking(sizes: Array) -> Indices:
    """Order points by their depth, the deepest first, and equal ones by their flux."""
    return np.lexsort(-sizes.T[::-1])


def deepest_first(frame: Frame, points: dict[str, Array], least: float) -> dict[str, Array]:
    """Rank the points of at least that depth, and add it as their last column."""
    ranked = {}
    for kind, sizes in depths(frame, points).items():
        order = ranking(sizes)
        ranked[kind] = np.column_stack([points[kind], sizes[:, 0]])[order[sizes[order, 0] >= least]]
    return ranked


def _deeper_twins(pairs: Pairs, saddles: NDArray[np.bool_], grid: Grid) -> Indices:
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
    grid, found = frame.grid, np.full(len(nulls), -1)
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
    for sample, its in zip(order.tolist(), np.where(fits, near, -1)[order].tolist(), strict=True):
        for null in its:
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

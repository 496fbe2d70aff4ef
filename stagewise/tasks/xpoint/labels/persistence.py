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

from stagewise.tasks.xpoint.field.frame import Array, Indices, Periodic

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

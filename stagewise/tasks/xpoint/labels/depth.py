"""The depth of a null: the flux between it and the one that it would cancel with.

That is the persistence of ψ, whose minima and maxima each end at a saddle. It is measured on the
samples of ψ, and then handed to the nulls of B that these stand for.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Indices
from stagewise.tasks.xpoint.field.points import values_at
from stagewise.tasks.xpoint.labels.persistence import Pairs, basin_pairs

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

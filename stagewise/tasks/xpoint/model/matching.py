"""Pairing found points with true ones."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree

from stagewise.core.scores import Ratio
from stagewise.tasks.xpoint.field.frame import Array, Grid

OUTCOMES = ("hits", "false_alarms", "misses")
RADIUS = 5.0  # cells
THRESHOLDS = np.arange(2, 99, 2) / 100
STEPS_PER_RADIUS = 1000  # the solver is only sure to end on whole numbers


def match(found: Array, true: Array, grid: Grid, radius: float) -> NDArray[np.intp]:
    """Pair indices (n, 2) one to one: the most within `radius`, and of those the nearest."""
    if not len(found) or not len(true):
        return np.empty((0, 2), dtype=int)
    trees = [KDTree(grid.wrap(points), boxsize=grid.boxsize) for points in (found, true)]
    near = trees[0].sparse_distance_matrix(trees[1], radius, output_type="ndarray")
    # Each found point may pair with a stand-in of its own, at more than all real pairs cost.
    rows = np.arange(len(found))
    unpaired = np.full(len(found), (STEPS_PER_RADIUS + 2.0) * len(found))
    costs = np.concatenate([1 + np.round(near["v"] / radius * STEPS_PER_RADIUS), unpaired])
    edges = np.concatenate([near["i"], rows]), np.concatenate([near["j"], len(true) + rows])
    pairs = np.column_stack(min_weight_full_bipartite_matching(csr_array((costs, edges))))
    return pairs[pairs[:, 1] < len(true)]


def tally(found: Array, true: Array, grid: Grid, radius: float) -> NDArray[np.int_]:
    """Count hits, false alarms and misses."""
    hits = len(match(found, true, grid, radius))
    return np.array([hits, len(found) - hits, len(true) - hits])


def is_hit(found: Array, true: Array, grid: Grid, radius: float) -> NDArray[np.bool_]:
    return np.isin(np.arange(len(found)), match(found, true, grid, radius)[:, 0])


def named(prefix: str, tally: NDArray[np.int_]) -> dict[str, int]:
    return {prefix + outcome: int(count) for outcome, count in zip(OUTCOMES, tally, strict=True)}


def share(prefix: str, hits: int, *errors: str) -> Ratio:
    """Make the metric that divides the weighted hits by themselves and the errors."""
    numerator = {f"{prefix}hits": hits}
    return Ratio(numerator, numerator | {prefix + error: 1 for error in errors}, "higher")


def tally_by_threshold(
    found: Array,
    scores: Array,
    true: Array,
    grid: Grid,
    radius: float,
    thresholds: Array = THRESHOLDS,
) -> NDArray[np.int_]:
    """Take the `tally` at each threshold, as (thresholds, 3)."""
    best_first = found[np.argsort(-scores, kind="stable")]
    kept = (scores >= thresholds[:, None]).sum(axis=1)
    tallies = {count: tally(best_first[:count], true, grid, radius) for count in set(kept)}
    return np.array([tallies[count] for count in kept])


def f1(tallies: NDArray[np.int_]) -> Array:
    hits, false_alarms, misses = np.moveaxis(tallies, -1, 0)
    return 2 * hits / np.maximum(2 * hits + false_alarms + misses, 1)

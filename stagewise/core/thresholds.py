"""The one search for a threshold, which models and rivals make on validation data."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def count_reaching(scores: ArrayLike, thresholds: ArrayLike) -> NDArray[np.intp]:
    """Count the scores at or above each threshold."""
    ordered = np.sort(scores, axis=None)
    return len(ordered) - ordered.searchsorted(np.asarray(thresholds))


def f1_score(hits: Any, false_alarms: Any, misses: Any) -> Any:
    """Compute F1, which for pixels is called Dice, from counts. It is 0 where all three are."""
    return 2 * hits / np.maximum(2 * hits + false_alarms + misses, 1)


def best_threshold(thresholds: ArrayLike, quality: ArrayLike, near: float | None = None) -> float:
    """Pick the threshold of the highest quality.

    Of equally good ones, take the nearest to `near`, or without that the middle one.
    """
    best = np.asarray(thresholds)[np.asarray(quality) == np.max(quality)]
    return float(best[len(best) // 2 if near is None else np.abs(best - near).argmin()])

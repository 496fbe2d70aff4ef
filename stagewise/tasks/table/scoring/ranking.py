"""How well a score ranks the positive rows of two classes, from counts that add up over units.

The counts are `[(negative, positive), place]`, with a place at each positive row's score and one
between each two. That is all that ROC and precision-recall curves depend on, so they are exact.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Ranks = NDArray[np.int64]
MOST_MARKS = 10_000  # with more positive rows, only so many of their scores get a place


def marks_of(positive_scores: Array) -> Array:
    chosen = np.linspace(0, len(positive_scores) - 1, min(len(positive_scores), MOST_MARKS))
    return np.sort(positive_scores)[chosen.round().astype(int)]


def count_ranks(scores: Array, is_positive: NDArray[np.bool_], marks: Array) -> Ranks:
    places, size = (
        marks.searchsorted(scores) + marks.searchsorted(scores, "right"),
        2 * len(marks) + 1,
    )
    return np.bincount(is_positive * size + places, minlength=2 * size).reshape(2, size)


class Curves(NamedTuple):
    """The rates at each threshold that some row has, from the highest down."""

    false_positive_rate: Array
    recall: Array
    precision: Array


def curves(ranks: Ranks) -> Curves:
    false, hits = ranks[:, ranks.any(axis=0)][:, ::-1].cumsum(axis=1)
    negatives, positives = np.maximum(ranks.sum(axis=1), 1)
    return Curves(false / negatives, hits / positives, hits / (hits + false))


def roc_auc(ranks: Ranks) -> float:
    """Compute the area under the ROC curve. With one class absent, it is that of guessing."""
    if not ranks.any(axis=1).all():
        return 0.5
    rate, recall, _ = curves(ranks)
    return float(np.trapezoid(np.append(0, recall), np.append(0, rate)))


def average_precision(ranks: Ranks) -> float:
    _, recall, precision = curves(ranks)
    return float(np.diff(recall, prepend=0) @ precision)

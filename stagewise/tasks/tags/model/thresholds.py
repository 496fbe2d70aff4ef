"""Choosing thresholds from counts of scores, without holding the scores."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

STEPS = 100
LOWEST = 5  # of the steps; the many false labels below it need not be counted
FEWEST_EXAMPLES = 10  # in validation, for a label to get a threshold of its own
Histogram = NDArray[np.int64]  # [(false, true), label, step], or without the label


def add_scores(histogram: Histogram, scores: Tensor, targets: Tensor) -> Histogram:
    places = ((scores >= LOWEST / STEPS) | targets).nonzero(as_tuple=True)
    steps = (scores[places].nan_to_num() * STEPS).long().clamp(max=STEPS - 1)
    where = [targets[places].long(), *([places[1]] if histogram.ndim == 3 else []), steps]
    np.add.at(histogram, tuple(index.cpu().numpy() for index in where), 1)
    return histogram


def empty_histogram(*labels: int) -> Histogram:
    return np.zeros((2, *labels, STEPS), np.int64)


def f1_by_step(histogram: Histogram) -> NDArray[np.float64]:
    false, hits = np.cumsum(histogram[..., ::-1], axis=-1)[..., ::-1]
    f1 = 2 * hits / np.maximum(hits + false + hits[..., :1], 1)
    f1[..., :LOWEST] = 0
    return f1


def choose_thresholds(histogram: Histogram, per_label: bool) -> tuple[float, list[float]]:
    """Choose the threshold with the best micro F1, and a threshold for each label."""
    one, f1 = float(_best(f1_by_step(histogram.sum(axis=1)))), f1_by_step(histogram)
    own = per_label & (histogram[1].sum(axis=1) >= FEWEST_EXAMPLES) & f1.any(axis=1)
    return one, np.where(own, _best(f1), one).tolist()


def _best(f1: NDArray[np.float64]) -> NDArray[np.float64]:
    """Pick the best threshold, and of equally good ones the nearest to one half."""
    nearest_first = np.argsort(abs(np.arange(STEPS) - STEPS / 2), kind="stable")
    return nearest_first[f1[..., nearest_first].argmax(axis=-1)] / STEPS

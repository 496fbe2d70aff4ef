"""Choosing thresholds from counts of scores, without holding the scores."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

STEPS = 100
LOWEST = 5  # of the steps; most scores are below it, and need not be counted
FEWEST_EXAMPLES = 10  # in validation, for a label to get a threshold of its own


class ScoreCounts:
    def __init__(self, labels: int) -> None:
        self.counts = np.zeros((2, labels, STEPS), np.int64)  # [(false, true), label, step]
        self.support = np.zeros(labels, np.int64)

    def add(self, scores: Tensor, targets: Tensor) -> None:
        places = (scores >= LOWEST / STEPS).nonzero(as_tuple=True)
        steps = (scores[places] * STEPS).long().clamp(max=STEPS - 1)
        where = tuple(it.cpu().numpy() for it in (targets[places].long(), places[1], steps))
        np.add.at(self.counts, where, 1)
        np.add.at(self.support, targets.nonzero()[:, 1].cpu().numpy(), 1)

    def thresholds(self, per_label: bool) -> tuple[float, list[float]]:
        """The one with the best micro F1, and each label's."""
        false, hits = np.cumsum(self.counts[..., ::-1], axis=-1)[..., ::-1]
        one = float(_best(hits.sum(0), false.sum(0), self.support.sum()))
        own = per_label & (self.support >= FEWEST_EXAMPLES) & hits.any(axis=1)
        return one, np.where(own, _best(hits, false, self.support[:, None]), one).tolist()


def _best(hits: NDArray[np.int64], false: NDArray[np.int64], support: Any) -> NDArray[np.float64]:
    """Along the last axis; of equally good steps, the nearest to one half."""
    f1 = 2 * hits / np.maximum(hits + false + support, 1)
    nearest_first = LOWEST + np.argsort(abs(np.arange(LOWEST, STEPS) - STEPS / 2), kind="stable")
    return nearest_first[f1[..., nearest_first].argmax(axis=-1)] / STEPS

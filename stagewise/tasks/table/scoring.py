"""How well a score ranks the positive rows of two classes, from counts that add up over units.

The counts are `[(negative, positive), place]`, with a place at each positive row's score and one
between each two. That is all that ROC and precision-recall curves depend on, so they are exact.
"""

import csv
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stagewise.core.console import UserError
from stagewise.core.scores import Counts, Formula, Ratio, add_up
from stagewise.tasks.table.batches import Batches
from stagewise.tasks.table.objectives import Classes, Objective, counts_of
from stagewise.tasks.table.rows import PLACES, ROWS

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


Answerer = Callable[[Tensor], Tensor]  # from [row, input] to [row, output]
BATCH = 4096
OTHER = {"positive": "negative", "negative": "positive"}


def in_batches(indices: Sequence[int]) -> Iterator[Sequence[int]]:
    return (indices[start : start + BATCH] for start in range(0, len(indices), BATCH))


def metrics_of(objective: Objective, prefix: str = "") -> dict[str, Ratio | Formula]:
    metrics = objective.metrics(prefix)
    if objective.outputs == 2:
        metrics["roc_auc"] = Formula(lambda it: roc_auc(it[f"{prefix}ranks"]), "higher")
        metrics["average_precision"] = Formula(
            lambda it: average_precision(it[f"{prefix}ranks"]), "higher"
        )
    return metrics


def class_metrics() -> Iterator[tuple[str, Ratio]]:
    """Yield the precision and the recall of each of two classes."""
    for own, other in OTHER.items():
        for name, mistakes in (("precision", f"false_{own}s"), ("recall", f"false_{other}s")):
            hits = {f"true_{own}s": 1}
            yield f"{own}.{name}", Ratio(hits, {**hits, mistakes: 1}, "higher")


class Scorer:
    def __init__(self, answerer: Answerer, objective: Objective, test: Batches) -> None:
        self.answerer, self.objective, self.test = answerer, objective, test
        self.positive = objective.positive if isinstance(objective, Classes) else None

    @cached_property
    def _ranked(self) -> tuple[Tensor, Tensor, Array]:
        """Answer all rows once, as in another batch a score could round to beside its mark."""
        parts = map(self._answer, in_batches(range(len(self.test))))
        outputs, answers = map(torch.cat, zip(*parts, strict=True))
        return outputs, answers, marks_of(self._log_odds(outputs[answers == self.positive]))

    def _log_odds(self, outputs: Tensor) -> Array:
        return (outputs[:, 1] - outputs[:, 0]).numpy() * (1 if self.positive else -1)

    def score(self, rows: Sequence[int]) -> Counts:
        if self.positive is None:
            totals: list[Counts] = []
            for part in in_batches(rows):
                totals = [add_up([*totals, counts_of(self.objective, *self._answer(part))])]
            return totals[0]
        *whole, marks = self._ranked
        outputs, answers = (it[rows] for it in whole)
        counts = counts_of(self.objective, outputs, answers)
        confusion, yes, no = counts["confusion"], self.positive, 1 - self.positive
        return {
            **counts,
            "true_positives": confusion[yes, yes],
            "false_negatives": confusion[yes, no],
            "false_positives": confusion[no, yes],
            "true_negatives": confusion[no, no],
            "ranks": count_ranks(self._log_odds(outputs), answers.numpy() == yes, marks),
        }

    def _answer(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        inputs, answers = self.test.batch(rows)
        outputs = self.answerer(inputs)
        for place in np.flatnonzero(~(outputs.isfinite().all(dim=1) & answers.isfinite()).numpy()):
            raise UserError(
                f"{_place_in_file(rows[int(place)])} of the table (convert.source): its loss is "
                "not finite; look for an extreme value in it, or for a training that diverged"
            )
        return outputs, answers


def _place_in_file(test_row: int) -> str:
    with (ROWS / PLACES).open(encoding="utf-8", newline="") as stream:
        counted, _ = next(lines := csv.reader(stream))
        tested = (place for place, split in lines if split == "test")
        return f"{counted} {int(next(islice(tested, test_row, None))):,}"

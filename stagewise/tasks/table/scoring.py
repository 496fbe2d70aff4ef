"""Scoring whatever answers rows, be it the model, the baseline or the rival, in one way.

For two classes, the scores' *ranks* are counted as `[(negative, positive), place]`, with a place
at each positive row's score and one between each two. Such counts add up over the test's units,
and they are all that ROC and precision-recall curves depend on, so those are exact.
"""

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
from stagewise.io.tables import saved_rows
from stagewise.tasks.table.batches import Batches
from stagewise.tasks.table.objectives import Objective, counts_of
from stagewise.tasks.table.rows import PLACES, ROWS

Array = NDArray[np.float64]
Ranks = NDArray[np.int64]
Forward = Callable[[Tensor], Tensor]  # from [row, input] to [row, output]
BATCH = 4096  # rows
MOST_MARKS = 10_000  # with more positive rows, only so many of their scores get a place


class Scorer:
    """Counts what the metrics need, for any rows of the test."""

    def __init__(self, forward: Forward, objective: Objective, test: Batches) -> None:
        self.forward, self.objective, self.test = forward, objective, test

    def score(self, rows: Sequence[int]) -> Counts:
        if self.objective.positive is not None:
            return self._score_two_classes(rows, self.objective.positive)
        totals: Counts = {}
        for batch in in_batches(rows):
            counts = counts_of(self.objective, *self._outputs_and_answers(batch))
            totals = add_up([totals, counts] if totals else [counts])
        return totals

    def _score_two_classes(self, rows: Sequence[int], positive: int) -> Counts:
        all_outputs, all_answers = self._whole_test
        outputs, answers = all_outputs[rows], all_answers[rows]
        counts = counts_of(self.objective, outputs, answers)
        confusion, negative = counts["confusion"], 1 - positive
        return {
            **counts,
            "true_positives": confusion[positive, positive],
            "false_negatives": confusion[positive, negative],
            "false_positives": confusion[negative, positive],
            "true_negatives": confusion[negative, negative],
            "ranks": count_ranks(self._logits(outputs), answers.numpy() == positive, self._marks),
        }

    @cached_property
    def _whole_test(self) -> tuple[Tensor, Tensor]:
        """Answer all rows once, as in another batch a score could round to beside its mark."""
        batches = map(self._outputs_and_answers, in_batches(range(len(self.test))))
        outputs, answers = zip(*batches, strict=True)
        return torch.cat(outputs), torch.cat(answers)

    @cached_property
    def _marks(self) -> Array:
        outputs, answers = self._whole_test
        return marks_of(self._logits(outputs[answers == self.objective.positive]))

    def _logits(self, outputs: Tensor) -> Array:
        """Give the logit of the positive class against the other."""
        difference = (outputs[:, 1] - outputs[:, 0]).numpy()
        return difference if self.objective.positive else -difference

    def _outputs_and_answers(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        inputs, answers = self.test.batch(rows)
        outputs = self.forward(inputs)
        is_finite = (outputs.isfinite().all(dim=1) & answers.isfinite()).numpy()
        if not is_finite.all():
            place = _place_in_file(rows[int(is_finite.argmin())])
            raise UserError(
                f"{place} of the table (convert.source): its loss is not finite; look for an "
                "extreme value in it, or for a training that diverged"
            )
        return outputs, answers


def in_batches(indices: Sequence[int]) -> Iterator[Sequence[int]]:
    return (indices[start : start + BATCH] for start in range(0, len(indices), BATCH))


def _place_in_file(test_row: int) -> str:
    """Say where a row of the test came from, such as `line 12` or `test.csv, line 12`."""
    with (ROWS / PLACES).open(encoding="utf-8", newline="") as stream:
        tested = (row for row in saved_rows(stream) if row["split"] == "test")
        row = next(islice(tested, test_row, None))
    unit = list(row)[-2]  # line, row or record
    place = f"{unit} {int(row[unit]):,}"
    return f"{row['file']}, {place}" if "file" in row else place


def metrics_of(objective: Objective, prefix: str = "") -> dict[str, Ratio | Formula]:
    """Define the test's metrics, of the counts whose names start with `prefix`."""
    metrics = objective.metrics(prefix)
    if objective.positive is not None:
        key = f"{prefix}ranks"
        metrics["roc_auc"] = Formula(lambda counts: roc_auc(counts[key]), "higher")
        metrics["average_precision"] = Formula(
            lambda counts: average_precision(counts[key]), "higher"
        )
    return metrics


def class_metrics() -> dict[str, Ratio]:
    """Define the precision and the recall of each of two classes."""
    metrics = {}
    for side, other in (("positive", "negative"), ("negative", "positive")):
        hits = {f"true_{side}s": 1}
        metrics[f"{side}.precision"] = Ratio(hits, {**hits, f"false_{side}s": 1}, "higher")
        metrics[f"{side}.recall"] = Ratio(hits, {**hits, f"false_{other}s": 1}, "higher")
    return metrics


def marks_of(positive_scores: Array) -> Array:
    """Choose the scores that get a place: all of them, or some that are evenly spaced by rank."""
    chosen = np.linspace(0, len(positive_scores) - 1, min(len(positive_scores), MOST_MARKS))
    return np.sort(positive_scores)[chosen.round().astype(int)]


def count_ranks(scores: Array, is_positive: NDArray[np.bool_], marks: Array) -> Ranks:
    """Count the negative and the positive rows at each mark, and between each two."""
    places = marks.searchsorted(scores) + marks.searchsorted(scores, "right")
    size = 2 * len(marks) + 1
    return np.bincount(is_positive * size + places, minlength=2 * size).reshape(2, size)


class Curves(NamedTuple):
    """The rates at each threshold that some row has, from the highest down."""

    false_positive_rate: Array
    recall: Array
    precision: Array


def curves(ranks: Ranks) -> Curves:
    from_the_top = ranks[:, ranks.any(axis=0)][:, ::-1]
    false_alarms, hits = from_the_top.cumsum(axis=1)
    negatives, positives = np.maximum(ranks.sum(axis=1), 1)
    return Curves(false_alarms / negatives, hits / positives, hits / (hits + false_alarms))


def roc_auc(ranks: Ranks) -> float:
    """Compute the area under the ROC curve. With one class absent, it is that of guessing."""
    if not ranks.any(axis=1).all():
        return 0.5
    rate, recall, _ = curves(ranks)
    return float(np.trapezoid(np.append(0, recall), np.append(0, rate)))


def average_precision(ranks: Ranks) -> float:
    _, recall, precision = curves(ranks)
    return float(np.diff(recall, prepend=0) @ precision)

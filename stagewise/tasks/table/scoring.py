"""What the metrics need of any method's outputs, as counts that add up over the test's units."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stagewise.core.console import UserError
from stagewise.core.fold_paths import FOLD
from stagewise.core.scores import (
    Counts,
    Formula,
    Ratio,
    add_up,
)
from stagewise.tasks.table.objectives import (
    Batches,
    Forward,
    Objective,
    counts_of,
)
from stagewise.tasks.table.rows import (
    ROWS,
    places_in_test,
    row_name,
)

Array = NDArray[np.float64]
Ranks = NDArray[np.int64]
BATCH = 4096  # rows
MOST_MARKS = 10_000  # with more positive rows, only so many of their scores get a place
BINS = 10  # of probability, for the calibration


class Scorer:
    """Counts what the metrics need, for the model, the baseline or the rival alike."""

    def __init__(self, forward: Forward, objective: Objective, test: Batches) -> None:
        self.forward, self.objective, self.test = forward, objective, test

    def score(self, rows: Sequence[int]) -> Counts:
        if self.objective.positive is not None:
            return self._score_two_classes(rows, self.objective.positive)
        totals: Counts = {}
        for batch in in_batches(rows):
            counts = counts_of(self.objective, *self._run(batch))
            totals = add_up([totals, counts] if totals else [counts])
        return totals

    def outputs_and_answers(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Give a batch's outputs as `score` counted them, and its answers."""
        if self.objective.positive is None:
            return self._run(rows)
        outputs, answers = self._whole_test
        return outputs[rows], answers[rows]

    def _score_two_classes(self, rows: Sequence[int], positive: int) -> Counts:
        outputs, answers = self.outputs_and_answers(rows)
        counts = counts_of(self.objective, outputs, answers)
        confusion, negative = counts["confusion"], 1 - positive
        return {
            **counts,
            "true_positives": confusion[positive, positive],
            "false_negatives": confusion[positive, negative],
            "false_positives": confusion[negative, positive],
            "true_negatives": confusion[negative, negative],
            "ranks": count_ranks(self._logits(outputs), answers.numpy() == positive, self._marks),
            **({"marks": self._marks} if FOLD else {}),
        }

    @cached_property
    def _whole_test(self) -> tuple[Tensor, Tensor]:
        """Answer all rows once, as in another batch a score could round to beside its mark."""
        batches = map(self._run, in_batches(range(len(self.test))))
        outputs, answers = zip(*batches, strict=True)
        return torch.cat(outputs), torch.cat(answers)

    @cached_property
    def _marks(self) -> Array:
        """Mark the positive rows or, to be ranked among other folds' rows later, all of them."""
        outputs, answers = self._whole_test
        is_marked = (answers == self.objective.positive) | bool(FOLD)
        return marks_of(self._logits(outputs[is_marked]))

    def _logits(self, outputs: Tensor) -> Array:
        """Give the logit of the positive class against the other."""
        difference = (outputs[:, 1] - outputs[:, 0]).numpy()
        return difference if self.objective.positive else -difference

    def _run(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        inputs, answers = self.test.batch(rows)
        outputs = self.forward(inputs)
        is_finite = (outputs.isfinite().all(dim=1) & answers.isfinite()).numpy()
        if not is_finite.all():
            place = next(islice(places_in_test(ROWS), rows[int(is_finite.argmin())], None))
            row = f"the row {place['id']!r}" if "id" in place else row_name(place)
            raise UserError(
                f"{row} of the table (convert.source): its loss is not finite; look for an "
                "extreme value in it, or for a training that diverged"
            )
        return outputs, answers


def in_batches(indices: Sequence[int]) -> Iterator[Sequence[int]]:
    return (indices[start : start + BATCH] for start in range(0, len(indices), BATCH))


def metrics_of(objective: Objective, prefix: str = "") -> dict[str, Ratio | Formula]:
    metrics = objective.metrics(prefix)
    if objective.positive is not None:
        key = f"{prefix}ranks"
        metrics["roc_auc"] = Formula(lambda counts: roc_auc(counts[key]), "higher")
        metrics["average_precision"] = Formula(
            lambda counts: average_precision(counts[key]), "higher"
        )
    return metrics


def class_metrics() -> dict[str, Ratio]:
    metrics = {}
    for side, other in (("positive", "negative"), ("negative", "positive")):
        hits = {f"true_{side}s": 1}
        metrics[f"{side}.precision"] = Ratio(hits, {**hits, f"false_{side}s": 1}, "higher")
        metrics[f"{side}.recall"] = Ratio(hits, {**hits, f"false_{other}s": 1}, "higher")
    return metrics


# The scores of two classes are counted as *ranks*, [(negative, positive), place], with a place at
# each positive row's score and one between each two. Such counts add up over the test's units, and
# they are all that ROC and precision-recall curves depend on, so those are exact.


def marks_of(positive_scores: Array) -> Array:
    """Choose the scores that get a place: all of them, or some that are evenly spaced by rank."""
    chosen = np.linspace(0, len(positive_scores) - 1, min(len(positive_scores), MOST_MARKS))
    return np.sort(positive_scores)[chosen.round().astype(int)]


def count_ranks(scores: Array, is_positive: NDArray[np.bool_], marks: Array) -> Ranks:
    places = marks.searchsorted(scores) + marks.searchsorted(scores, "right")
    size = 2 * len(marks) + 1
    return np.bincount(is_positive * size + places, minlength=2 * size).reshape(2, size)


def curves(ranks: Ranks) -> tuple[Array, Array, Array]:
    """Give the false positive rate, recall and precision at each threshold, highest first."""
    from_the_top = ranks[:, ranks.any(axis=0)][:, ::-1]
    false_alarms, hits = from_the_top.cumsum(axis=1)
    negatives, positives = np.maximum(ranks.sum(axis=1), 1)
    return false_alarms / negatives, hits / positives, hits / (hits + false_alarms)


def roc_auc(ranks: Ranks) -> float:
    """Compute the area under the ROC curve. With one class absent, it is that of guessing."""
    if not ranks.any(axis=1).all():
        return 0.5
    rate, recall, _ = curves(ranks)
    return float(np.trapezoid(np.append(0, recall), np.append(0, rate)))


def average_precision(ranks: Ranks) -> float:
    _, recall, precision = curves(ranks)
    return float(np.diff(recall, prepend=0) @ precision)


# Calibration is counted as [(rows, their probabilities' sum, those that came true), bin].


def count_calibration(outputs: Tensor, answers: Tensor, positive: int | None) -> Array:
    """Bin the probabilities of the positive class or, of more classes, of the likeliest."""
    probabilities = outputs.softmax(dim=1).numpy()
    said = probabilities.argmax(axis=1) if positive is None else np.full(len(outputs), positive)
    chances = probabilities[np.arange(len(said)), said]
    bins = (chances * BINS).astype(int).clip(max=BINS - 1)
    came_true = answers.numpy() == said
    return np.array([np.bincount(bins, weights, BINS) for weights in (None, chances, came_true)])


def calibration_error(counts: Counts) -> float:
    """Compute the expected calibration error: the bins' mean gap between promise and outcome."""
    rows, promised, came_true = counts["calibration"]
    return float(np.abs(promised - came_true).sum() / max(rows.sum(), 1))

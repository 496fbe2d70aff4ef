"""Precision, recall, F1 and accuracy, from counts that add up over the test's units.

The plain metrics count every true tag. Those under `kept_labels` count only the tags of the labels
that tokenize kept, which are all that a model can name.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from stagewise.core.metric_files import RIVAL
from stagewise.core.scores import LOSS, Counts, Formula, Ratio, mean_of
from stagewise.core.thresholds import f1_score
from stagewise.tasks.tags.corpus import lines_of

AVERAGES = ("micro", "macro", "weighted", "samples")
MEASURES = ("f1", "precision", "recall")
KEPT = "kept_labels."

Integers = NDArray[np.int64]
Targets = NDArray[np.bool_]  # [document, label]


@dataclass(frozen=True)
class OtherTags:
    """The documents' true tags whose labels were not kept. Each is a miss, whatever is said."""

    by_document: list[list[int]]  # the labels' numbers
    names: Sequence[str]

    @classmethod
    def in_test(cls, kept_labels: Sequence[str]) -> Self:
        kept = set(kept_labels)
        numbers: dict[str, int] = {}
        by_document = []
        for document in map(msgspec.json.decode, lines_of("test")):
            names = sorted(set(document["labels"]) - kept)
            by_document.append([numbers.setdefault(name, len(numbers)) for name in names])
        return cls(by_document, list(numbers))

    def of(self, documents: Sequence[int] | Integers) -> "OtherTags":
        return OtherTags([self.by_document[number] for number in documents], self.names)


def measures(hits: Integers, predicted: Integers, true: Integers) -> dict[str, NDArray[np.float64]]:
    """Compute precision, recall and F1. What would divide by zero is 0, as in scikit-learn."""
    return {
        "precision": hits / np.maximum(predicted, 1),
        "recall": hits / np.maximum(true, 1),
        "f1": f1_score(hits, predicted - hits, true - hits),
    }


def count_outcomes(
    predicted: Targets, true: Targets, others: OtherTags, prefix: str = ""
) -> Counts:
    """Count the outcomes of decisions against answers, each [document, kept label]."""
    documents, labels = true.shape
    by_document, by_label = [], []
    for marks in (predicted & true, predicted, true):
        rows, columns = np.divmod(np.flatnonzero(marks), labels)
        by_document.append(np.bincount(rows, minlength=documents))
        by_label.append(np.bincount(columns, minlength=labels))
    hits, named, kept_tags = by_document
    all_tags = kept_tags + np.array([len(tags) for tags in others.by_document], np.int64)
    other_tags = np.fromiter(chain.from_iterable(others.by_document), int)
    counts = {
        "hits": int(hits.sum()),
        "predicted": int(named.sum()),
        "by_label": np.array(by_label),
        "by_other_label": np.bincount(other_tags, minlength=len(others.names)),
    }
    for scope, tags in (("", all_tags), ("kept_", kept_tags)):
        counts[f"{scope}true"] = int(tags.sum())
        for name, values in measures(hits, named, tags).items():
            counts[f"{scope}{name}_sum"] = float(values.sum())
    return {prefix + name: value for name, value in counts.items()}


def _label_average(scope: str, prefix: str, measure: str, weighted: bool, counts: Counts) -> float:
    """Average over the kept labels and, outside their scope, the others that occur, at 0 each."""
    hits, predicted, true = counts[f"{prefix}by_label"]
    if not scope:  # pooled folds have the tags that one of them kept, and another did not
        true = true + counts.get(f"{prefix}unkept", 0)
    others = np.zeros(0) if scope else counts[f"{prefix}by_other_label"]
    weights, other_weights = (true, others) if weighted else (np.ones(len(true)), others > 0)
    total = max(weights.sum() + other_weights.sum(), 1)
    return float(measures(hits, predicted, true)[measure] @ weights / total)


def _averages(scope: str, prefix: str = "") -> dict[str, Ratio | Formula]:
    """Define the twelve averages.

    The `scope` is "" for all tags, or "kept_". The `prefix` is "" for the model, or "baseline_".
    """
    hits, predicted, true = f"{prefix}hits", f"{prefix}predicted", f"{scope}true"
    metrics: dict[str, Ratio | Formula] = {
        "micro.f1": Ratio({hits: 2}, {predicted: 1, true: 1}, "higher"),
        "micro.precision": Ratio({hits: 1}, {predicted: 1}, "higher"),
        "micro.recall": Ratio({hits: 1}, {true: 1}, "higher"),
    }
    for average in ("macro", "weighted"):
        for name in MEASURES:
            formula = partial(_label_average, scope, prefix, name, average == "weighted")
            metrics[f"{average}.{name}"] = Formula(formula, "higher")
    for name in MEASURES:
        metrics[f"samples.{name}"] = mean_of(f"{prefix}{scope}{name}_sum", "higher")
    return metrics


METRICS: dict[str, Ratio | Formula] = {
    **_averages(""),
    "loss": LOSS,
    "baseline.micro_f1": _averages("", "baseline_")["micro.f1"],
    "baseline.macro_f1": _averages("", "baseline_")["macro.f1"],
    **{KEPT + name: metric for name, metric in _averages("kept_").items()},
    f"baseline.{KEPT}micro.f1": _averages("kept_", "baseline_")["micro.f1"],
    f"baseline.{KEPT}macro.f1": _averages("kept_", "baseline_")["macro.f1"],
}
ONE_LABEL_METRICS: dict[str, Ratio | Formula] = {
    "accuracy": mean_of("hits", "higher"),
    "baseline.accuracy": mean_of("baseline_hits", "higher"),
    **METRICS,
}
# In metrics that have no `kept_labels`, the plain names count the kept labels alone.
FORMER_NAMES = {
    **{name: name.removeprefix(KEPT) for name in METRICS if name.startswith(KEPT)},
    **{RIVAL + name: RIVAL + name.removeprefix(KEPT) for name in METRICS if name.startswith(KEPT)},
    f"baseline.{KEPT}micro.f1": "baseline.micro_f1",
    f"baseline.{KEPT}macro.f1": "baseline.macro_f1",
}

"""Precision, recall and F1 of tags, from counts that add up."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from stages.engine.scores import LOSS, Counts, Formula, Ratio, mean_of

Whole = NDArray[np.int64]
AVERAGES = ("micro", "macro", "weighted", "samples")


def measures(hits: Whole, predicted: Whole, true: Whole) -> dict[str, NDArray[np.float64]]:
    """Compute precision, recall and F1. What would divide by zero is 0, as in scikit-learn."""
    return {
        "precision": hits / np.maximum(predicted, 1),
        "recall": hits / np.maximum(true, 1),
        "f1": 2 * hits / np.maximum(predicted + true, 1),
    }


def count(predicted: NDArray[np.bool_], true: NDArray[np.bool_], prefix: str = "") -> Counts:
    """Count the outcomes of decisions against answers, each [document, label]."""
    documents, labels = true.shape
    places = [np.divmod(np.flatnonzero(it), labels) for it in (predicted & true, predicted, true)]
    by_document = measures(*(np.bincount(rows, minlength=documents) for rows, _ in places))
    by_label = np.array([np.bincount(columns, minlength=labels) for _, columns in places])
    counts = {
        **dict(zip(("hits", "predicted", "true"), by_label.sum(axis=1).tolist(), strict=True)),
        **{f"{name}_sum": float(values.sum()) for name, values in by_document.items()},
        "by_label": by_label,
    }
    return {prefix + name: value for name, value in counts.items()}


def _over_labels(key: str, measure: str, weighted: bool, counts: Counts) -> float:
    hits, predicted, true = counts[key]
    weights = true if weighted else np.ones(len(true))
    return float(measures(hits, predicted, true)[measure] @ weights / max(weights.sum(), 1))


def _averaged(key: str, measure: str, weighted: bool) -> Formula:
    return Formula(partial(_over_labels, key, measure, weighted), "higher")


MEASURES = ("f1", "precision", "recall")
METRICS: dict[str, Ratio | Formula] = {
    "micro.f1": Ratio({"hits": 2}, {"predicted": 1, "true": 1}, "higher"),
    "micro.precision": Ratio({"hits": 1}, {"predicted": 1}, "higher"),
    "micro.recall": Ratio({"hits": 1}, {"true": 1}, "higher"),
    **{f"macro.{name}": _averaged("by_label", name, weighted=False) for name in MEASURES},
    **{f"weighted.{name}": _averaged("by_label", name, weighted=True) for name in MEASURES},
    **{f"samples.{name}": mean_of(f"{name}_sum", "higher") for name in MEASURES},
    "loss": LOSS,
    "baseline.micro_f1": Ratio(
        {"baseline_hits": 2}, {"baseline_predicted": 1, "true": 1}, "higher"
    ),
    "baseline.macro_f1": _averaged("baseline_by_label", "f1", weighted=False),
}

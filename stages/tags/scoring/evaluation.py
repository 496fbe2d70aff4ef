"""The tagger's precision, recall and F1 on the test documents, beside the most frequent labels."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.engine.sample_evaluation import SampleEvaluation
from stages.engine.scores import LOSS, Counts, Formula, Ratio, mean_of
from stages.engine.task import Task
from stages.formats.files.tables import save_table
from stages.formats.pictures import chart
from stages.tags.dataset.shards import Shards
from stages.tags.dataset.vocabulary import Vocabulary
from stages.tags.model.batches import Batch, inference_batch
from stages.tags.model.taggers import Tagger, scores, squared_hinge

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


class TagsEvaluation(SampleEvaluation):
    def __init__(
        self,
        task: Task,
        model: Tagger,
        vocabulary: Vocabulary,
        test: Shards,
        described: dict[str, Any],
    ) -> None:
        documents = map(test.__getitem__, range(len(test)))
        unit_of, tags = np.fromiter(((it.unit, len(it.labels)) for it in documents), "2i").T
        units = {
            f"bucket_{n:02}": np.flatnonzero(unit_of == n).tolist() for n in np.unique(unit_of)
        }
        super().__init__(task, model, METRICS, units, inference_batch(vocabulary))
        facts, self.vocabulary = task.facts, vocabulary
        self.thresholds = np.array(facts["thresholds"], np.float32)
        self.baseline = np.arange(len(vocabulary.labels)) < facts["baseline_labels"]
        self.headline = ["micro.f1", "macro.f1", "baseline.micro_f1"]
        self.fingerprint = described["fingerprint"]
        self.chosen = {
            "threshold": facts["threshold"],
            "labels": len(vocabulary.labels),
            "label_coverage": round(int(tags.sum()) / max(described["tags"], 1), 5),
            "baseline.labels": facts["baseline_labels"],
            **{f"{average}.support": int(tags.sum()) for average in AVERAGES},
        }

    def count_batch(self, batch: Batch) -> Counts:
        margins, true = self.model(batch.tokens, batch.counts), batch.targets.cpu().numpy()
        return {
            "loss_count": len(true),
            "loss_sum": squared_hinge(margins, batch.targets).item(),
            **count(scores(margins).cpu().numpy() >= self.thresholds, true),
            **count(np.broadcast_to(self.baseline, true.shape), true, "baseline_"),
        }

    def draw(self, totals: Counts, folder: Path) -> None:
        hits, predicted, true = totals["by_label"]
        measured, examples = measures(hits, predicted, true), self.vocabulary.label_counts
        columns = {
            "label": self.vocabulary.labels,
            "train_examples": examples,
            "threshold": [round(value, 2) for value in self.thresholds.tolist()],
            **{name: values.round(5).tolist() for name, values in measured.items()},
            "support": true.tolist(),
        }
        save_table(folder / "labels.csv", list(columns), zip(*columns.values(), strict=True))

        tested = true > 0
        title = f"Each of the {tested.sum():,} labels that occur in test"
        with chart(folder / "labels.png", (6.5, 4.5), title) as axes:
            size = 18 if tested.sum() < 500 else 5
            axes.scatter(np.array(examples)[tested], measured["f1"][tested], size, alpha=0.5, lw=0)
            axes.set(xscale="log", xlabel="training documents", ylabel="F1", ylim=(-0.03, 1.03))

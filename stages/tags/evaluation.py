"""The tagger on the test documents, beside a baseline that names the most frequent labels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from stages.engine.scores import Counts, Evaluation, add_up
from stages.formats.pictures import save_figure
from stages.formats.tables import save_table
from stages.tags import scoring
from stages.tags.batches import tagged
from stages.tags.models import Tagger, squared_hinge
from stages.tags.shards import Shards
from stages.tags.vocabulary import Vocabulary

AVERAGES = ("micro", "macro", "weighted", "samples")


class TagsEvaluation(Evaluation):
    metrics = scoring.METRICS
    headline = ("micro.f1", "macro.f1", "baseline.micro_f1")

    def __init__(
        self,
        model: Tagger,
        vocabulary: Vocabulary,
        facts: Mapping[str, Any],
        test: Shards,
        described: Mapping[str, Any],
    ) -> None:
        self.model, self.vocabulary, self.test = model, vocabulary, test
        self.thresholds = np.array(facts["thresholds"], np.float32)
        self.baseline = np.arange(len(vocabulary.labels)) < facts["baseline_labels"]
        documents = map(test.__getitem__, range(len(test)))
        self.unit_of, tags = np.fromiter(((it.unit, len(it.labels)) for it in documents), "2i").T
        self.units = [f"bucket_{unit:02}" for unit in np.unique(self.unit_of)]
        self.samples, self.fingerprint = len(test), described["fingerprint"]
        self.chosen = {
            "threshold": facts["threshold"],
            "labels": len(vocabulary.labels),
            "label_coverage": round(int(tags.sum()) / max(described["tags"], 1), 5),
            "baseline.labels": facts["baseline_labels"],
            **{f"{average}.support": int(tags.sum()) for average in AVERAGES},
        }

    def score(self, unit: str) -> Counts:
        places = np.flatnonzero(self.unit_of == int(unit.removeprefix("bucket_"))).tolist()
        totals: list[Counts] = []
        for margins, scores, targets in tagged(
            self.model, self.vocabulary, map(self.test.__getitem__, places)
        ):
            true = targets.cpu().numpy()
            counts = {
                "loss_count": len(true),
                "loss_sum": squared_hinge(margins, targets).item(),
                **scoring.count(scores.cpu().numpy() >= self.thresholds, true),
                **scoring.count(np.broadcast_to(self.baseline, true.shape), true, "baseline_"),
            }
            totals = [add_up([*totals, counts])]
        return totals[0]

    def draw(self, totals: Counts, folder: Path) -> None:
        hits, predicted, true = totals["by_label"]
        measured, examples = scoring.measures(hits, predicted, true), self.vocabulary.label_counts
        columns = {
            "label": self.vocabulary.labels,
            "train_examples": examples,
            "threshold": [round(value, 2) for value in self.thresholds.tolist()],
            **{name: values.round(5).tolist() for name, values in measured.items()},
            "support": true.tolist(),
        }
        save_table(folder / "labels.csv", list(columns), zip(*columns.values(), strict=True))

        figure = Figure(figsize=(6.5, 4.5), layout="constrained")
        axes, tested = figure.subplots(), true > 0
        size = 18 if tested.sum() < 500 else 5
        axes.scatter(np.array(examples)[tested], measured["f1"][tested], size, alpha=0.5, lw=0)
        title = f"Each of the {tested.sum():,} labels that occur in test"
        axes.set(xscale="log", xlabel="training documents", ylabel="F1", ylim=(-0.03, 1.03))
        axes.set_title(title)
        axes.grid(alpha=0.3)
        save_figure(figure, folder / "labels.png")

"""The model's precision, recall and F1 on the test documents, beside the baseline and rival."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from stagewise.core.metric_files import RIVAL
from stagewise.core.scores import Counts, Rivalled
from stagewise.core.splits import Twins
from stagewise.core.task import Task
from stagewise.evaluation.samples import SampleEvaluation
from stagewise.io.figures import chart
from stagewise.io.tables import save_table
from stagewise.tasks.tags.corpus import split_path
from stagewise.tasks.tags.inference import inference_batch_size, run_batch, squared_hinge, to_scores
from stagewise.tasks.tags.metrics import (
    AVERAGES,
    KEPT,
    METRICS,
    OtherTags,
    count_outcomes,
    measures,
)
from stagewise.tasks.tags.rival import TagsRival
from stagewise.tasks.tags.shards import Shards
from stagewise.tasks.tags.vocabulary import Vocabulary

# In metrics that have no `kept_labels`, the plain names count the kept labels alone.
FORMER_NAMES = {
    **{name: name.removeprefix(KEPT) for name in METRICS if name.startswith(KEPT)},
    **{RIVAL + name: RIVAL + name.removeprefix(KEPT) for name in METRICS if name.startswith(KEPT)},
    f"baseline.{KEPT}micro.f1": "baseline.micro_f1",
    f"baseline.{KEPT}macro.f1": "baseline.macro_f1",
}


class TagsEvaluation(SampleEvaluation):
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        vocabulary: Vocabulary,
        test: Shards,
        manifest: dict[str, Any],
        settings: Rivalled,
    ) -> None:
        members: defaultdict[int, list[int]] = defaultdict(list)
        kept_tags = 0
        for index, document in enumerate(test):
            members[document.unit].append(index)
            kept_tags += len(document.labels)
        units = {f"bucket_{unit:02}": members[unit] for unit in sorted(members)}
        super().__init__(task, model, METRICS, units, inference_batch_size(vocabulary))

        self.vocabulary = vocabulary
        self.thresholds = np.array(task.facts["thresholds"], np.float32)
        self.baseline = np.arange(len(vocabulary.labels)) < task.facts["baseline_labels"]
        self.others = OtherTags.read(split_path("test"), vocabulary.labels)
        self.headline = ["micro.f1", "macro.f1", "baseline.micro_f1", f"{KEPT}micro.f1"]
        self.fingerprint = manifest["test"]["fingerprint"]
        self.twins = Twins(**manifest["twins"]) if manifest.get("twins") else None
        if settings.rival:
            self.rival = TagsRival(vocabulary.labels, self.others, units, settings.main)

        all_tags = kept_tags + sum(map(len, self.others.by_document))
        if all_tags > kept_tags:
            self.former_names = FORMER_NAMES
        self.chosen = {
            "threshold": task.facts["threshold"],
            "labels": len(vocabulary.labels),
            "label_coverage": round(kept_tags / max(all_tags, 1), 5),
            "baseline.labels": task.facts["baseline_labels"],
            **{f"{average}.support": all_tags for average in AVERAGES},
            **{f"{KEPT}{average}.support": kept_tags for average in AVERAGES},
        }

    def _count(self, indices: list[int]) -> Counts:
        margins, targets = run_batch(self.model, self._batch(indices))
        true, others = targets.cpu().numpy(), self.others.of(indices)
        predicted = to_scores(margins).cpu().numpy() >= self.thresholds
        return {
            "loss_count": len(true),
            "loss_sum": squared_hinge(margins, targets).item(),
            **count_outcomes(predicted, true, others),
            **count_outcomes(np.broadcast_to(self.baseline, true.shape), true, others, "baseline_"),
        }

    def draw(self, totals: Counts, folder: Path) -> None:
        """Save each label's scores, and plot its F1 against its number of training documents."""
        hits, predicted, true = totals["by_label"]
        measured = measures(hits, predicted, true)
        examples = self.vocabulary.label_counts
        columns = {
            "label": self.vocabulary.labels,
            "train_examples": examples,
            "threshold": [round(value, 2) for value in self.thresholds.tolist()],
            **{name: values.round(5).tolist() for name, values in measured.items()},
            "support": true.tolist(),
        }
        save_table(folder / "labels.csv", list(columns), zip(*columns.values(), strict=True))

        tested = true > 0
        title = f"Each of the {tested.sum():,} kept labels that occur in test"
        with chart(folder / "labels.png", (6.5, 4.5), title) as axes:
            size = 18 if tested.sum() < 500 else 5
            axes.scatter(np.array(examples)[tested], measured["f1"][tested], size, alpha=0.5, lw=0)
            axes.set(xscale="log", xlabel="training documents", ylabel="F1", ylim=(-0.03, 1.03))

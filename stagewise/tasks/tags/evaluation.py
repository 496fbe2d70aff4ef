"""The tagger's precision, recall and F1 on the test documents, beside the baseline and rival."""

from pathlib import Path
from typing import Any

import numpy as np

from stagewise.core.metric_files import RIVAL
from stagewise.core.scores import Counts, Rivalled
from stagewise.core.splits import Twins
from stagewise.core.task import Task
from stagewise.evaluation.samples import SampleEvaluation
from stagewise.io.figures import chart
from stagewise.io.tables import save_table
from stagewise.tasks.tags.corpus import documents_of
from stagewise.tasks.tags.inference import inference_batch
from stagewise.tasks.tags.metrics import AVERAGES, KEPT, METRICS, OtherTags, count, measures
from stagewise.tasks.tags.networks import Tagger, scores, squared_hinge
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
    model: Tagger

    def __init__(
        self,
        task: Task,
        model: Tagger,
        vocabulary: Vocabulary,
        test: Shards,
        manifest: dict[str, Any],
        options: Rivalled,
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
        self.headline = ["micro.f1", "macro.f1", "baseline.micro_f1", f"{KEPT}micro.f1"]
        self.others = OtherTags.read(documents_of("test"), vocabulary.labels)
        kept = int(tags.sum())
        every = kept + sum(map(len, self.others.by_document))
        if every > kept:
            self.former_names = FORMER_NAMES
        self.fingerprint = manifest["test"]["fingerprint"]
        self.twins = Twins(**manifest["twins"]) if manifest.get("twins") else None
        if options.rival:
            self.rival = TagsRival(vocabulary.labels, self.others, units, options.main)
        self.chosen = {
            "threshold": facts["threshold"],
            "labels": len(vocabulary.labels),
            "label_coverage": round(kept / max(every, 1), 5),
            "baseline.labels": facts["baseline_labels"],
            **{f"{average}.support": every for average in AVERAGES},
            **{f"{KEPT}{average}.support": kept for average in AVERAGES},
        }

    def _count(self, indices: list[int]) -> Counts:
        device, others = self.model.output.bias.device, self.others.of(indices)
        tokens, counts, targets = (tensor.to(device) for tensor in self._batch(indices))
        margins, true = self.model(tokens, counts), targets.cpu().numpy()
        return {
            "loss_count": len(true),
            "loss_sum": squared_hinge(margins, targets).item(),
            **count(scores(margins).cpu().numpy() >= self.thresholds, true, others),
            **count(np.broadcast_to(self.baseline, true.shape), true, others, "baseline_"),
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
        title = f"Each of the {tested.sum():,} kept labels that occur in test"
        with chart(folder / "labels.png", (6.5, 4.5), title) as axes:
            size = 18 if tested.sum() < 500 else 5
            axes.scatter(np.array(examples)[tested], measured["f1"][tested], size, alpha=0.5, lw=0)
            axes.set(xscale="log", xlabel="training documents", ylabel="F1", ylim=(-0.03, 1.03))

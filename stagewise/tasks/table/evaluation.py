"""The model on the test rows, beside the constant baseline and the rival."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from stagewise.core.scores import LOSS, Counts, Evaluation, Rivalled
from stagewise.core.splits import Twins
from stagewise.io.figures import chart
from stagewise.tasks.table import plots
from stagewise.tasks.table.batches import Batches, outputs_of
from stagewise.tasks.table.networks import Model
from stagewise.tasks.table.objectives import objective_of
from stagewise.tasks.table.plots import importances
from stagewise.tasks.table.rival import TableRival
from stagewise.tasks.table.rows import FORMAT, MANIFEST, ROWS, input_places
from stagewise.tasks.table.scoring import BATCH, Scorer, class_metrics, in_batches, metrics_of


class TableEvaluation(Evaluation):
    def __init__(
        self, model: nn.Module, facts: Mapping[str, Any], settings: Model, options: Rivalled
    ) -> None:
        self.facts, self.target, self.test = facts, facts["target"], Batches(ROWS, "test")
        self.samples, stored = len(self.test), FORMAT.read_json(ROWS / MANIFEST)
        parts = in_batches(range(self.samples))
        unit_of = np.concatenate([self.test.read(it)[:, -1].astype(int) for it in parts])
        self.members = {
            f"part_{n:02}": np.flatnonzero(unit_of == n).tolist() for n in np.unique(unit_of)
        }
        self.units, self.fingerprint = list(self.members), stored["fingerprint"]
        self.twins = Twins(**stored["twins"]) if "twins" in stored else None

        self.threshold = facts.get("threshold", 0.5)
        self.objective, plain = objective_of(self.target, self.threshold), objective_of(self.target)
        self.answerer = partial(outputs_of, model)
        self.own = Scorer(self.answerer, self.objective, self.test)
        self.baseline = Scorer(lambda it: plain.constant.expand(len(it), -1), plain, self.test)

        own, per_class, self.chosen = metrics_of(plain), {}, {}
        if self.own.positive is not None:
            per_class = dict(class_metrics())
            positive = self.target["classes"][self.own.positive]
            self.chosen = {"positive.class": positive, "threshold": self.threshold}
        baseline = {f"baseline.{name}": it for name, it in metrics_of(plain, "baseline_").items()}
        self.metrics = {**own, **per_class, **baseline, "loss": LOSS}
        main = options.main if options.main in own else next(iter(own))
        self.headline = [*own, f"baseline.{main}"]
        if options.rival:
            shared = [*own, *(it for it in (*per_class, "loss") if it == options.main)]
            self.rival = TableRival(facts, settings.threshold, self.members, shared)

    def score(self, unit: str) -> Counts:
        own, constant = (it.score(self.members[unit]) for it in (self.own, self.baseline))
        return {**own, **{f"baseline_{name}": it for name, it in constant.items()}}

    def draw(self, totals: Counts, folder: Path) -> None:
        name, classes = plots.shortened(self.target["name"]), self.target.get("classes")
        picture = folder / ("confusion.png" if classes else "predictions.png")
        with chart(picture, (6, 5.5), f"{name} in the test rows") as axes:
            if classes:
                plots.draw_confusion(axes, totals["confusion"], classes)
            else:
                inputs, answers = self.test.sampled(BATCH)
                scaled = answers.double().numpy(), self.answerer(inputs)[:, 0].numpy()
                scale, mean = self.target["scale"], self.target["mean"]
                plots.draw_predictions(axes, *(it * scale + mean for it in scaled))
        if self.own.positive is not None:
            positive = f"{name} = {plots.shortened(classes[self.own.positive])}"
            plots.save_curves(totals, positive, self.threshold, folder)
        places = input_places(self.facts)
        rises = importances(self.answerer, self.objective, Batches(ROWS, "valid"), places)
        plots.save_importances(rises, len(places), folder / "importance.png")

"""The model on the test rows, beside the constant baseline and the rival."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from stagewise.core.scores import LOSS, Counts, Evaluation, Rivalled
from stagewise.core.splits import Twins
from stagewise.tasks.table import plots
from stagewise.tasks.table.batches import Batches, outputs_of
from stagewise.tasks.table.objectives import Objective, Rule, objective_of
from stagewise.tasks.table.rival import TableRival
from stagewise.tasks.table.rows import FORMAT, MANIFEST, ROWS, UNIT, Facts, input_places
from stagewise.tasks.table.scoring import (
    BATCH,
    Forward,
    Scorer,
    class_metrics,
    in_batches,
    metrics_of,
)

# How much of valid is shuffled to measure the columns' importance.
MOST_CELLS, FEWEST_ROWS, MOST_ROWS = 100_000, 100, 2000
MOST_COLUMNS = 64  # that are measured one by one
SHUFFLES = 3


class TableEvaluation(Evaluation):
    def __init__(
        self, model: nn.Module, facts: Facts, threshold_rule: Rule | float, options: Rivalled
    ) -> None:
        self.facts, self.target = facts, facts["target"]
        self.test = Batches(ROWS, "test")
        self.rows_of_unit = _rows_by_unit(self.test)
        self.units, self.samples = list(self.rows_of_unit), len(self.test)
        manifest = FORMAT.read_json(ROWS / MANIFEST)
        self.fingerprint = manifest["fingerprint"]
        self.twins = Twins(**manifest["twins"]) if "twins" in manifest else None

        self.threshold = facts.get("threshold", 0.5)
        self.objective = objective_of(self.target, self.threshold)
        self.forward = partial(outputs_of, model)
        self.scorer = Scorer(self.forward, self.objective, self.test)
        self.baseline = Scorer(self._constant, objective_of(self.target), self.test)

        overall = metrics_of(self.objective)
        per_class, self.chosen = {}, {}
        if self.objective.positive is not None:
            per_class = class_metrics()
            positive = self.target["classes"][self.objective.positive]
            self.chosen = {"positive.class": positive, "threshold": self.threshold}
        of_baseline = {
            f"baseline.{name}": metric
            for name, metric in metrics_of(self.objective, "baseline_").items()
        }
        self.metrics = {**overall, **per_class, **of_baseline, "loss": LOSS}
        main = options.main if options.main in overall else next(iter(overall))
        self.headline = [*overall, f"baseline.{main}"]

        if options.rival:
            compared = list(overall)
            if options.main in per_class or options.main == "loss":
                compared.append(options.main)
            self.rival = TableRival(facts, threshold_rule, self.rows_of_unit, compared)

    def _constant(self, inputs: Tensor) -> Tensor:
        return self.objective.constant.expand(len(inputs), -1)

    def score(self, unit: str) -> Counts:
        rows = self.rows_of_unit[unit]
        counts = dict(self.scorer.score(rows))
        for name, count in self.baseline.score(rows).items():
            counts[f"baseline_{name}"] = count
        return counts

    def draw(self, totals: Counts, folder: Path) -> None:
        name = self.target["name"]
        if classes := self.target.get("classes"):
            plots.save_confusion(folder, name, totals["confusion"], classes)
            if self.objective.positive is not None:
                positive = classes[self.objective.positive]
                plots.save_curves(folder, name, positive, totals, self.threshold)
        else:
            inputs, answers = self.test.sampled(BATCH)
            scale, mean = self.target["scale"], self.target["mean"]
            true = answers.double().numpy() * scale + mean
            predicted = self.forward(inputs)[:, 0].numpy() * scale + mean
            plots.save_predictions(folder, name, true, predicted)
        places = input_places(self.facts)
        rises = importances(self.forward, self.objective, Batches(ROWS, "valid"), places)
        plots.save_importances(folder, rises, len(places))


def _rows_by_unit(test: Batches) -> dict[str, list[int]]:
    batches = in_batches(range(len(test)))
    units = np.concatenate([test.read(batch)[:, UNIT].astype(int) for batch in batches])
    return {f"part_{unit:02}": np.flatnonzero(units == unit).tolist() for unit in np.unique(units)}


def importances(
    forward: Forward, objective: Objective, valid: Batches, places: Mapping[str, range]
) -> dict[str, list[float]]:
    """Measure permutation importance: by what share each shuffle of a column raises the loss.

    The most important column comes first. A wide table is first shuffled in groups of columns, of
    which the strongest quarter stay.
    """
    inputs, answers = valid.sampled(int(np.clip(MOST_CELLS // valid.width, FEWEST_ROWS, MOST_ROWS)))
    loss = objective.loss(forward(inputs), answers).item()
    rng = np.random.default_rng(0)

    def rise(names: Sequence[str]) -> float:
        moved = [place for name in names for place in places[name]]
        order = torch.from_numpy(rng.permutation(len(inputs)))
        shuffled = inputs.clone()
        shuffled[:, moved] = inputs[:, moved][order]
        return objective.loss(forward(shuffled), answers).item() / (loss or 1) - 1

    names = list(places)
    while len(names) > MOST_COLUMNS:
        groups = [names[start::MOST_COLUMNS] for start in range(MOST_COLUMNS)]
        strongest = sorted(groups, key=rise)[-MOST_COLUMNS // 4 :]
        names = [name for group in strongest for name in group]
    rises = {name: [rise([name]) for _ in range(SHUFFLES)] for name in names}
    return {name: rises[name] for name in sorted(rises, key=lambda name: -sum(rises[name]))}

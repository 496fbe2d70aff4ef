"""The model on the test rows, beside the constant baseline and the rival, with its pictures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stagewise.core.scores import (
    LOSS,
    Counts,
    Evaluation,
    FoldCounts,
    Formula,
    Ratio,
    Rivalled,
    SampleRow,
    add_up,
    mean_of,
)
from stagewise.core.splits import Twins
from stagewise.io.figures import shortened
from stagewise.tasks.table.conformal import Bounds, interval
from stagewise.tasks.table.objectives import (
    Batches,
    Classes,
    Forward,
    Objective,
    Rule,
    objective_of,
    outputs_of,
)
from stagewise.tasks.table.pictures import (
    save_calibration,
    save_confusion,
    save_curves,
    save_importances,
    save_predictions,
)
from stagewise.tasks.table.pooling import pooled_errors, pooled_ranks
from stagewise.tasks.table.rival import TableRival
from stagewise.tasks.table.rows import (
    FORMAT,
    MANIFEST,
    ROWS,
    UNIT,
    Facts,
    input_places,
    places_in_test,
    row_name,
)
from stagewise.tasks.table.scoring import (
    BATCH,
    Scorer,
    calibration_error,
    class_metrics,
    count_calibration,
    in_batches,
    metrics_of,
)

TESTED_SHARE = 0.9  # of the bounds whose coverage is reported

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
        self.consecutive = manifest.get("consecutive", False)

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
        prefixed = metrics_of(self.objective, "baseline_")
        of_baseline = {f"baseline.{name}": metric for name, metric in prefixed.items()}
        bounds = Bounds(**facts["bounds"]) if "bounds" in facts else None
        self.bounds = bounds if bounds and bounds.errors_beyond(TESTED_SHARE) else None
        certainty = self._certainty_metrics()
        self.metrics = {**overall, **per_class, **certainty, **of_baseline, "loss": LOSS}
        main = options.main if options.main in overall else next(iter(overall))
        self.headline = [*overall, *list(certainty)[:1], f"baseline.{main}"]

        if options.rival:
            compared = list(overall)
            if options.main in per_class or options.main == "loss":
                compared.append(options.main)
            self.rival = TableRival(facts, threshold_rule, self.rows_of_unit, compared)

    def _certainty_metrics(self) -> dict[str, Ratio | Formula]:
        """Define the metrics of how well the model knows its own errors."""
        if isinstance(self.objective, Classes):
            return {"calibration_error": Formula(calibration_error, "lower")}
        if not self.bounds:
            return {}
        return {
            "interval.coverage": mean_of("covered", "higher"),
            "interval.width": mean_of("width_sum", "lower"),
        }

    def _count_certainty(self, rows: Sequence[int]) -> Counts:
        outputs, answers = self.scorer.outputs_and_answers(rows)
        if isinstance(self.objective, Classes):
            return {"calibration": count_calibration(outputs, answers, self.objective.positive)}
        if not self.bounds:
            return {}
        lower, upper = interval(self.bounds, self.target, outputs[:, 0].numpy(), TESTED_SHARE)
        true = answers.double().numpy() * self.target["scale"] + self.target["mean"]
        rounding = 1e-6 * (self.target["scale"] + np.abs(true - self.target["mean"]))  # of float32
        is_covered = (lower <= true + rounding) & (true - rounding <= upper)
        return {"covered": int(is_covered.sum()), "width_sum": float((upper - lower).sum())}

    def _constant(self, inputs: Tensor) -> Tensor:
        return self.objective.constant.expand(len(inputs), -1)

    def score(self, unit: str) -> Counts:
        rows = self.rows_of_unit[unit]
        counts, constant = self.scorer.score(rows), self.baseline.score(rows)
        certainty = add_up(list(map(self._count_certainty, in_batches(rows))))
        of_baseline = {f"baseline_{name}": count for name, count in constant.items()}
        return {**counts, **certainty, **of_baseline}

    def terms(self) -> dict[str, Any]:
        return {key: self.target[key] for key in ("mean", "scale") if key in self.target}

    def pooled(self, folds: Sequence[FoldCounts]) -> list[Counts]:
        return (
            pooled_ranks(folds) if "classes" in self.target else pooled_errors(folds, self.target)
        )

    def sample_rows(self, unit: str) -> Iterator[SampleRow]:
        for rows in in_batches(self.rows_of_unit[unit]):
            outputs, answers = self.scorer.outputs_and_answers(rows)
            if isinstance(self.objective, Classes):
                outcomes = _class_outcomes(self.objective, self.target["classes"], outputs, answers)
            else:
                outcomes = _number_outcomes(self.target, outputs, answers)
            for (name, group), outcome in zip(self._names[rows].tolist(), outcomes, strict=True):
                yield SampleRow(name, *outcome, group)

    @cached_property
    def _names(self) -> NDArray[Any]:
        """Read each test row's name and group, as [row, 2]."""
        names = np.empty((self.samples, 2), np.dtypes.StringDType())
        for row, place in enumerate(places_in_test(ROWS)):
            names[row] = row_name(place), place.get("group", "")
        return names

    def draw_charts(self, totals: Counts, folder: Path) -> None:
        name = shortened(self.target["name"])
        if classes := self.target.get("classes"):
            save_confusion(folder, f"{name} in the test rows", totals["confusion"], classes)
            about = f"the likeliest {name}"
            if self.objective.positive is not None:
                positive = shortened(classes[self.objective.positive])
                finding = f"Finding {name} = {positive} in the test rows"
                save_curves(folder, finding, totals, self.threshold)
                about = f"{name} = {positive}"
            save_calibration(folder, f"Probability of {about}", totals)
        places = input_places(self.facts["columns"])
        rises = importances(self.forward, self.objective, Batches(ROWS, "valid"), places)
        save_importances(folder, rises, len(places))

    def draw(self, totals: Counts, folder: Path) -> None:
        """Draw each row's true number against its prediction. Classes have only charts."""
        if "classes" not in self.target:
            inputs, answers = self.test.sampled(BATCH)
            scale, mean = self.target["scale"], self.target["mean"]
            true = answers.double().numpy() * scale + mean
            predicted = self.forward(inputs)[:, 0].numpy() * scale + mean
            title = f"{shortened(self.target['name'])} in the test rows"
            save_predictions(folder, title, true, predicted)


Outcome = tuple[object, object, float, str, float | None]  # a `SampleRow` without id and group


def _class_outcomes(
    objective: Classes, classes: Sequence[str], outputs: Tensor, answers: Tensor
) -> Iterator[Outcome]:
    """Yield each row's classes, with the cross-entropy as its loss."""
    codes = torch.stack([answers.long(), objective.decide(outputs)], dim=1)
    surprises = outputs.log_softmax(dim=1).gather(1, codes).abs()
    for (true, said), (loss, doubt) in zip(codes.tolist(), surprises.tolist(), strict=True):
        yield classes[true], classes[said], loss, "class", math.exp(-doubt)


def _number_outcomes(
    target: Mapping[str, Any], outputs: Tensor, answers: Tensor
) -> Iterator[Outcome]:
    """Yield each row's numbers in the target's own units, with the squared error as its loss."""
    scale, mean = target["scale"], target["mean"]
    decimals = 5 - math.floor(math.log10(scale))  # further ones are the rounding of float32
    for answer, output in zip(answers.tolist(), outputs[:, 0].tolist(), strict=True):
        true, error = round(answer * scale + mean, decimals) or 0, (output - answer) * scale
        yield true, output * scale + mean, error * error, "number", None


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

"""The model on whole test pictures, beside the baseline and the rival."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.core import params
from stagewise.core.scores import Counts, Evaluation, Formula, Ratio, Rivalled, add_up
from stagewise.core.splits import Twins
from stagewise.io.images.stacks import Pixels
from stagewise.tasks.masks.inference import Segmenter
from stagewise.tasks.masks.metrics import METRICS, class_metric, count_outcomes, foreground_metric
from stagewise.tasks.masks.plots import CASES_IN_A_ROW, Case, draw_cases
from stagewise.tasks.masks.rival import TreeRival
from stagewise.tasks.masks.store import (
    IGNORED,
    PATCHES,
    PATCHES_FORMAT,
    PICTURES,
    Classes,
    Labels,
    members,
)


class MaskEvaluation(Evaluation):
    headline = (*METRICS, "baseline.dice")

    def __init__(self, segmenter: Segmenter, facts: Mapping[str, Any]) -> None:
        self.segmenter, self.classes = segmenter, len(facts["classes"])
        self.chosen = {"threshold": facts["threshold"]}
        self.test = members("test")
        self.pictures_of_unit: dict[str, list[int]] = {}
        for picture, row in self.test.items():
            self.pictures_of_unit.setdefault(row["unit"], []).append(picture)
        self.units, self.samples = list(self.pictures_of_unit), len(self.test)
        self.fingerprint = _hash_pictures(self.test)
        self.twins = Twins(*PATCHES_FORMAT.read_json(PATCHES)["twins"])
        self._counts = cache(self._count)  # as `draw` needs them again

        # The baseline gives every pixel the commonest foreground class of train.
        train_pixels = PICTURES.foreground_counts()[list(members("train"))].sum(axis=0)
        self.baseline_label = 1 + train_pixels.argmax()
        model_metrics = _model_metrics(facts["classes"])
        self.metrics = model_metrics | _baseline_metrics(self.classes)
        settings = params.load("evaluate", Rivalled)
        if settings.rival:
            shared = [name for name in model_metrics if name in METRICS or name == settings.main]
            self.rival = TreeRival(segmenter.scaling, self.classes, self.pictures_of_unit, shared)

    def score(self, unit: str) -> Counts:
        return add_up([self._counts(picture) for picture in self.pictures_of_unit[unit]])

    def draw(self, totals: Counts, folder: Path) -> None:
        dice = {}
        for picture in self.test:
            counts = self._counts(picture)
            # A picture in which there is nothing, and nothing was found, has no Dice.
            if counts["hits_0"] < counts["loss_count"]:
                dice[picture] = self.metrics["dice"].of(counts) or 0.0

        def cases(pictures: list[int]) -> Iterator[Case]:
            for picture in pictures[:CASES_IN_A_ROW]:
                yield Case(self.test[picture]["name"], dice[picture], *self._segment(picture))

        ranked = sorted(dice, key=lambda picture: dice[picture])
        rows = {"Best test pictures": cases(ranked[::-1]), "Worst test pictures": cases(ranked)}
        draw_cases(rows, folder / "cases.png")

    def _count(self, picture: int) -> Counts:
        _, found, true = self._segment(picture)
        constant = np.full_like(true, self.baseline_label)
        return {
            **count_outcomes(found, true, self.classes),
            **count_outcomes(constant, true, self.classes, "baseline_"),
            "loss_count": np.sum(true != IGNORED),
        }

    def _segment(self, picture: int) -> tuple[Pixels, Labels, Labels]:
        """Give a picture, the labels that the model finds, and the true ones."""
        ((pixels, true),) = PICTURES.read([picture])
        return pixels, self.segmenter.labels(pixels, self.chosen["threshold"]), true


def _hash_pictures(pictures: Iterable[int]) -> str:
    digest = hashlib.sha256()
    for pixels, labels in PICTURES.read(pictures):
        digest.update(pixels.tobytes() + labels.tobytes())
    return digest.hexdigest()


def _model_metrics(classes: Classes) -> dict[str, Ratio | Formula]:
    metrics = {name: foreground_metric(name, len(classes)) for name in METRICS}
    for label, entry in enumerate(classes):
        for name in METRICS:
            metrics[f"class.{entry['name']}.{name}"] = class_metric(name, label)
    return metrics


def _baseline_metrics(classes: int) -> dict[str, Ratio | Formula]:
    """Make all the metrics but recall, which marking everything cannot but win."""
    names = [name for name in METRICS if name != "recall"]
    return {f"baseline.{name}": foreground_metric(name, classes, "baseline_") for name in names}

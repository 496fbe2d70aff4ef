"""The model on whole test pictures, beside the baseline and the rival."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from stagewise.core import params
from stagewise.core.console import listed
from stagewise.core.scores import Counts, Evaluation, Formula, Ratio, Rivalled, SampleRow, add_up
from stagewise.core.splits import Twins
from stagewise.io.images.stacks import Pixels
from stagewise.nn.tiling import TILE, tiles
from stagewise.tasks.masks.inference import Inputs, Segmenter
from stagewise.tasks.masks.metrics import METRICS, class_metric, count_outcomes, foreground_metric
from stagewise.tasks.masks.plots import CASES_IN_A_ROW, Case, draw_cases
from stagewise.tasks.masks.store import (
    IGNORED,
    PATCHES,
    PATCHES_FORMAT,
    PICTURES,
    Classes,
    Labels,
    Scaling,
    members,
)

SIGMAS = 1, 2, 4, 8, 16  # of the rival's filters
REACH = 4 * max(SIGMAS)  # where scipy cuts a Gaussian off
ORDERS = (0, 0), (1, 0), (0, 1), (2, 0), (0, 2)  # of the derivatives along y and x
MOST_PIXELS = 8_000_000  # of train, and of valid, that the rival filters
WORK, FEWEST = 1_000_000, 10_000  # a class gives WORK / (classes² × channels) pixels to fit on


class MaskEvaluation(Evaluation):
    headline = (*METRICS, "baseline.dice")

    def __init__(self, segmenter: Segmenter, facts: Mapping[str, Any]) -> None:
        self.segmenter, self.classes = segmenter, len(facts["classes"])
        self.class_names = [entry["name"] for entry in facts["classes"]]
        self.chosen = {"threshold": facts["threshold"]}
        self.test = members("test")
        self.pictures_of_unit: dict[str, list[int]] = {}
        for picture, row in self.test.items():
            self.pictures_of_unit.setdefault(row["unit"], []).append(picture)
        self.units, self.samples = list(self.pictures_of_unit), len(self.test)
        digest = hashlib.sha256()
        for pixels, labels in PICTURES.read(self.test):
            digest.update(pixels.tobytes() + labels.tobytes())
        self.fingerprint = digest.hexdigest()
        split = PATCHES_FORMAT.read_json(PATCHES)
        self.twins, self.consecutive = Twins(*split["twins"]), split.get("consecutive", False)
        self._counts = cache(self._count)  # as `sample_rows` and `draw` need them again

        self.metrics = _metrics(facts["classes"])
        settings = params.load("evaluate", Rivalled)
        if settings.rival:
            shared = [name for name in self.metrics if name in METRICS or name == settings.main]
            self.rival = TreeRival(segmenter.scaling, self.classes, self.pictures_of_unit, shared)

        # The baseline gives every pixel the commonest foreground class of train.
        train_pixels = PICTURES.foreground_counts()[list(members("train"))].sum(axis=0)
        self.baseline_label = 1 + train_pixels.argmax()
        for name in ("dice", "iou", "precision"):  # marking everything cannot but win on recall
            self.metrics[f"baseline.{name}"] = foreground_metric(name, self.classes, "baseline_")

    def score(self, unit: str) -> Counts:
        return add_up([self._counts(picture) for picture in self.pictures_of_unit[unit]])

    def sample_rows(self, unit: str) -> Iterator[SampleRow]:
        """Yield each picture's areas, with 1 − Dice as its loss."""
        for picture in self.pictures_of_unit[unit]:
            name, dice = self.test[picture]["name"], self._dice(picture)
            true, found = self._areas(picture, "misses"), self._areas(picture, "false_alarms")
            loss = 0 if dice is None else 1 - dice
            yield SampleRow(name, true, found, loss, "mask", group="" if unit == name else unit)

    def _areas(self, picture: int, errors: str) -> str:
        """Sum up a mask by its largest foreground classes: their hits and these errors."""
        counts, areas = self._counts(picture), {}
        for label in range(1, self.classes):
            if pixels := counts[f"hits_{label}"] + counts[f"{errors}_{label}"]:
                areas[self.class_names[label]] = pixels
        largest = sorted(areas, key=lambda name: -areas[name])
        return listed((f"{areas[name]} px of {name}" for name in largest), 2) or "empty"

    def _dice(self, picture: int) -> float | None:
        """Give a picture's Dice. It has none if there is nothing in it, and nothing was found."""
        counts = self._counts(picture)
        if counts["hits_0"] == counts["loss_count"]:
            return None
        return self.metrics["dice"].of(counts) or 0.0

    def draw(self, totals: Counts, folder: Path) -> None:
        dice = {number: score for number in self.test if (score := self._dice(number)) is not None}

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


def _metrics(classes: Classes) -> dict[str, Ratio | Formula]:
    metrics = {name: foreground_metric(name, len(classes)) for name in METRICS}
    for label, entry in enumerate(classes):
        for name in METRICS:
            metrics[f"class.{entry['name']}.{name}"] = class_metric(name, label)
    return metrics


@dataclass
class TreeRival:
    """Boosted trees on each pixel's Gaussian, gradient and Laplacian responses."""

    scaling: Scaling
    classes: int
    pictures_of_unit: Mapping[str, list[int]]
    metrics: Sequence[str]
    name: str = "boosted trees on filter responses"
    settings: Mapping[str, Any] = field(default_factory=dict)

    def fit(self) -> dict[str, Any]:
        from sklearn.ensemble import HistGradientBoostingClassifier  # which takes a second

        tile_side = TILE if self.scaling.channels <= 4 else TILE // 4
        train = _sample_pictures("train")
        features, labels = self._sample_pixels(train, tile_side)
        self.trees = HistGradientBoostingClassifier(
            l2_regularization=1, early_stopping=False, random_state=0
        )
        self.trees.fit(features, labels)

        self.segmenter = Segmenter(self._logits, self.scaling, 1, REACH, tile_side)
        valid = PICTURES.read(_sample_pictures("valid"))
        self.threshold = self.segmenter.choose_threshold(valid, self.classes)
        sample = f"{len(labels):,} pixels of {len(train):,} of {len(members('train')):,} pictures"
        return {"threshold": self.threshold, "fitted_on": sample}

    def score(self, unit: str) -> Counts:
        counts = []
        for pixels, true in PICTURES.read(self.pictures_of_unit[unit]):
            found = self.segmenter.labels(pixels, self.threshold)
            counts.append(count_outcomes(found, true, self.classes))
        return add_up(counts)

    def _sample_pixels(self, pictures: list[int], tile_side: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw about as many pixels of each class, as features [pixel, feature] and labels."""
        quota = max(WORK / self.classes**2 / self.scaling.channels, FEWEST)
        available = PICTURES["counts"][pictures, : self.classes].sum(axis=0)
        chance_of_label = np.zeros(256)
        chance_of_label[: self.classes] = quota / available.clip(1)

        rng = np.random.default_rng(0)
        features, answers = [], []
        for pixels, labels in PICTURES.read(pictures):
            for tile in tiles(labels.shape, 1, REACH, tile=tile_side):
                true = labels[tile.core]
                drawn = rng.random(true.shape) < chance_of_label[true]
                responses = _filter_responses(self.scaling(tile.cut(pixels)))
                features.append(responses[tile.inner][drawn])
                answers.append(true[drawn])
        return np.concatenate(features), np.concatenate(answers)

    def _logits(self, inputs: Inputs) -> torch.Tensor:
        features = _filter_responses(inputs).reshape(inputs[0].size, -1)
        probabilities = np.zeros((self.classes, len(features)))  # 0 for a class that train lacks
        probabilities[self.trees.classes_] = self.trees.predict_proba(features).T
        return torch.from_numpy(probabilities).clamp(1e-12).log().unflatten(1, inputs.shape[1:])


def _sample_pictures(split: str) -> list[int]:
    """Take pictures of about MOST_PIXELS together, from the most foreground to the least."""
    foreground = PICTURES.foreground_counts().sum(axis=1)
    pictures = sorted(members(split), key=lambda picture: -foreground[picture])
    step = math.ceil(PICTURES["counts"][pictures].sum() / MOST_PIXELS)
    return pictures[::step]


def _filter_responses(inputs: Inputs) -> np.ndarray:
    """Compute (height, width, features). The Laplacian's two parts tell a spot from a stripe."""
    features = list(inputs)
    for channel, sigma in product(inputs, SIGMAS):
        smooth, y, x, yy, xx = (gaussian_filter(channel, sigma, order) for order in ORDERS)
        features += [smooth, np.hypot(y, x), yy + xx, yy, xx]
    return np.stack(features, axis=-1)

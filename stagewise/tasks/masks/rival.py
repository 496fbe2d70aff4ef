"""The rival: boosted trees on each pixel's Gaussian, gradient and Laplacian responses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from stagewise.core.scores import Counts, add_up
from stagewise.nn.tiling import TILE, tiles
from stagewise.tasks.masks.inference import Inputs, Segmenter
from stagewise.tasks.masks.metrics import count_outcomes
from stagewise.tasks.masks.scaling import Scaling
from stagewise.tasks.masks.store import PICTURES, members

SIGMAS = 1, 2, 4, 8, 16
REACH = 4 * max(SIGMAS)  # where scipy cuts a Gaussian off
ORDERS = (0, 0), (1, 0), (0, 1), (2, 0), (0, 2)  # of the derivatives along y and x
MOST_PIXELS = 8_000_000  # of train, and of valid, that are filtered
WORK, FEWEST = 1_000_000, 10_000  # a class gives WORK / (classes² × channels) pixels to fit on


@dataclass
class TreeRival:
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

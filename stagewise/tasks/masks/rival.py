"""The rival: boosted trees on each pixel's Gaussian, gradient and Laplacian responses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from stagewise.core.scores import Counts, add_up
from stagewise.nn.tiling import TILE, tiles
from stagewise.tasks.masks.inference import Segmenter
from stagewise.tasks.masks.metrics import outcomes
from stagewise.tasks.masks.scaling import Scaling
from stagewise.tasks.masks.store import PICTURES, members

SIGMAS, REACH = (1, 2, 4, 8, 16), 64
ORDERS = (0, 0), (1, 0), (0, 1), (2, 0), (0, 2)  # of the derivatives along y and x
MOST_PIXELS = 8_000_000  # of train, and of valid, that are filtered
WORK, FEWEST = 1_000_000, 10_000  # a class gives WORK / (classes² × channels) pixels to fit on


def responses(inputs: np.ndarray) -> np.ndarray:
    """Compute (height, width, features). The Laplacian's two parts tell a spot from a stripe."""
    features = list(inputs)
    for channel, sigma in product(inputs, SIGMAS):
        smooth, y, x, yy, xx = (gaussian_filter(channel, sigma, it) for it in ORDERS)
        features += [smooth, np.hypot(y, x), yy + xx, yy, xx]
    return np.stack(features, axis=-1)


def some_of(split: str) -> list[int]:
    """Take pictures of about MOST_PIXELS together, from the most foreground to the least."""
    counts, numbers = PICTURES["counts"], list(members(split))
    numbers.sort(key=lambda it: -counts[it, 1:-1].sum())
    return numbers[:: -(-counts[numbers].sum() // MOST_PIXELS)]


@dataclass
class TreeRival:
    scaling: Scaling
    classes: int
    units: Mapping[str, list[int]]
    metrics: Sequence[str]
    name: str = "boosted trees on filter responses"
    settings: Mapping[str, Any] = field(default_factory=dict)

    def fit(self) -> dict[str, Any]:
        from sklearn.ensemble import HistGradientBoostingClassifier as Trees  # which takes a second

        train, channels, rng = some_of("train"), len(self.scaling.mean), np.random.default_rng(0)
        side, chances, rows, answers = TILE if channels <= 4 else TILE // 4, np.zeros(256), [], []
        quota = max(WORK / self.classes**2 / channels, FEWEST)
        chances[: self.classes] = quota / PICTURES["counts"][train, :-1].sum(axis=0).clip(1)
        for pixels, labels in PICTURES.read(train):
            for tile in tiles(labels.shape, 1, REACH, tile=side):
                kept = rng.random((own := labels[tile.core]).shape) < chances[own]
                rows.append(responses(self.scaling(tile.cut(pixels)))[tile.inner][kept])
                answers.append(own[kept])
        self.trees = Trees(l2_regularization=1, early_stopping=False, random_state=0)
        self.trees.fit(np.concatenate(rows), known := np.concatenate(answers))
        self.model = Segmenter(self._logits, self.scaling, 1, REACH, side)
        self.threshold = self.model.best_threshold(PICTURES.read(some_of("valid")), self.classes)
        sample = f"{len(known):,} pixels of {len(train):,} of {len(members('train')):,} pictures"
        return {"threshold": self.threshold, "fitted_on": sample}

    def score(self, unit: str) -> Counts:
        pictures = PICTURES.read(self.units[unit])
        cases = ((self.model.labels(it, self.threshold), true) for it, true in pictures)
        return add_up([outcomes(*it, self.classes) for it in cases])

    def _logits(self, inputs: np.ndarray) -> torch.Tensor:
        rows, chances = responses(inputs), np.zeros((self.classes, inputs[0].size))
        chances[self.trees.classes_] = self.trees.predict_proba(rows.reshape(inputs[0].size, -1)).T
        return torch.from_numpy(chances).clamp(1e-12).log().unflatten(1, inputs.shape[1:])

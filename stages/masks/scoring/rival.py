"""The rival: boosted trees on each pixel's Gaussian, gradient and Laplacian responses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy import ndimage

from stages.engine.scores import Counts, add_up
from stages.formats.images.pixels.scaling import Scaling
from stages.grids.network.tiling import tiles
from stages.masks.dataset.files import PICTURES, members
from stages.masks.model.overlap import outcomes
from stages.masks.model.verdicts import Segmenter

SIGMAS, REACH = (1, 2, 4, 8), 32
FILTERS = ndimage.gaussian_filter, ndimage.gaussian_gradient_magnitude, ndimage.gaussian_laplace
MOST_NUMBERS = 1_000_000  # that it is fitted on: pixels times classes times channels


def responses(inputs: np.ndarray) -> np.ndarray:
    """Compute (height, width, features) from (channels, height, width)."""
    filtered = [each(it, sigma) for it in inputs for each in FILTERS for sigma in SIGMAS]
    return np.stack([*inputs, *filtered], axis=-1)


@dataclass
class TreeRival:
    scaling: Scaling
    classes: int
    units: Mapping[str, list[int]]
    metrics: Sequence[str]
    name: str = "boosted trees on filter responses"
    settings: Mapping[str, Any] = field(default_factory=dict)

    def fit(self) -> dict[str, Any]:
        from sklearn.ensemble import HistGradientBoostingClassifier  # which takes a second

        train, rng, taken = list(members("train")), np.random.default_rng(0), []
        totals, chances = PICTURES["counts"][train, :-1].sum(axis=0), np.zeros(256)
        chances[: self.classes] = (
            MOST_NUMBERS / self.classes**2 / len(self.scaling.mean) / totals.clip(1)
        )
        for pixels, labels in PICTURES.read(train):
            for tile in tiles(labels.shape, 1, REACH):
                kept = rng.random((own := labels[tile.core]).shape) < chances[own]
                taken.append(
                    (responses(self.scaling(tile.cut(pixels)))[tile.inner][kept], own[kept])
                )
        features, answers = map(np.concatenate, zip(*taken, strict=True))
        self.trees = HistGradientBoostingClassifier(
            l2_regularization=1, early_stopping=False, random_state=0
        ).fit(features, answers)
        self.model = Segmenter(self._logits, self.scaling, 1, REACH)
        self.threshold = self.model.best_threshold(PICTURES.read(members("valid")), self.classes)
        return {
            "threshold": self.threshold,
            "fitted_on": f"{len(answers):,} of {totals.sum():,} pixels",
        }

    def score(self, unit: str) -> Counts:
        cases = (
            (self.model.labels(it, self.threshold), true)
            for it, true in PICTURES.read(self.units[unit])
        )
        return add_up([outcomes(*it, self.classes) for it in cases])

    def _logits(self, inputs: np.ndarray) -> torch.Tensor:
        features, chances = responses(inputs), np.zeros((self.classes, inputs[0].size))
        chances[self.trees.classes_] = self.trees.predict_proba(
            features.reshape(inputs[0].size, -1)
        ).T
        return torch.from_numpy(chances).clamp(1e-12).log().unflatten(1, inputs.shape[1:])

"""The points that a heatmap or mask model marks in a whole frame."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import pad

from stagewise.core.scores import Counts
from stagewise.core.splits import Split
from stagewise.nn.tiling import TILE, tiled, tiles
from stagewise.tasks.xpoint.dataset.augmentation import (
    NOISE_LENGTHS,
    SYMMETRIES,
    WEAKEST_NOISE,
    noisy_field,
    transformed,
    with_noise,
)
from stagewise.tasks.xpoint.dataset.patches import PatchStore, features
from stagewise.tasks.xpoint.dataset.split import LabelledSplit
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid
from stagewise.tasks.xpoint.field.paths import PATCHES
from stagewise.tasks.xpoint.model import matching
from stagewise.tasks.xpoint.model.matching import RADIUS, THRESHOLDS, named
from stagewise.tasks.xpoint.model.method import Model
from stagewise.tasks.xpoint.model.unet import LOSSES, UNet, peaks, target


@dataclass(frozen=True)
class Detection:
    picture: Array  # that the points were read from: logits (nx, ny), or a restored B
    candidates: Array  # (n, 2)
    scores: Array  # (n,)

    def points(self, threshold: float) -> Array:
        return self.candidates[self.scores >= threshold]


def detect(model: UNet, bx: Array, by: Array, grid: Grid) -> Detection:
    logits = tiled_logits(model, features(bx, by, grid), grid)
    return Detection(logits, *peaks(expit(logits), grid, model.settings))


def tiled_logits(model: UNet, inputs: Array, grid: Grid, tile: int = TILE) -> Array:
    cover = tiles(grid.shape, model.stride, model.reach, grid.periodic, tile)
    return tiled(model, inputs, cover, next(model.parameters()).device)


MOST_LINES = 128  # along each axis, that the correlation is taken on
BOX_SIGMA = 12**-0.5  # of a box of width 1


def correlation_length(bx: Array, by: Array, grid: Grid) -> float:
    """Measure the cells over which B's correlation falls to half; NaN for a uniform field.

    Unlike a ratio of derivatives, it barely moves with noise.
    """
    field = features(bx, by, grid)[:2]
    step_x, step_y = (-(-size // MOST_LINES) for size in grid.shape)
    lines = field[:, :, ::step_y], field[:, ::step_x].swapaxes(1, 2)
    if not (variance := lines[0].var(axis=(1, 2), dtype=float).mean()):
        return np.nan
    lags = np.unique(np.geomspace(1, min(grid.shape) // 2, 24).round().astype(int))
    lost = [
        np.mean([np.square(part[:, lag:] - part[:, :-lag]).mean() for part in lines]) / variance / 2
        for lag in lags
    ]
    return float(np.interp(0.5, np.maximum.accumulate(lost), lags))


def drawn_noise(settings: Model, rng: np.random.Generator) -> tuple[float, float]:
    """Draw the strength and the length of one sample's noise."""
    strength = settings.noise * rng.uniform(WEAKEST_NOISE, 1)
    if rng.random() >= settings.correlated_share:
        return strength, 0
    return strength, settings.noise_length * (1 + int(rng.integers(NOISE_LENGTHS))) / NOISE_LENGTHS


VALID_THRESHOLD = 0.5
GUTTER = 16  # cells between patches, so that no peak or match spans two


@dataclass(frozen=True)
class PatchSamples:
    patches: PatchStore
    settings: Model

    def __len__(self) -> int:
        return len(self.patches)

    def sample(self, index: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return features (3, size, size), and the target from the clean field's X-points."""
        patch, settings = self.patches[index], self.settings
        if rng.random() < settings.noisy_share:
            patch = with_noise(patch, *drawn_noise(settings, rng), rng)
        symmetry = int(rng.integers(SYMMETRIES)) if settings.symmetries else 0
        features, points = transformed(patch.features, patch.points, symmetry)
        return features, target(points, Grid(features[0].shape), settings)


def dataset(split: Split, settings: Model) -> PatchSamples:
    return PatchSamples(PatchStore(PATCHES, split), settings)


def build_model(settings: Model) -> UNet:
    return UNet(settings)


def loss(model: UNet, batch: list[Tensor], settings: Model) -> tuple[Tensor, float]:
    features, targets = batch
    return LOSSES[settings.target](model(features), targets)


def validate(model: UNet, batch: list[Tensor], settings: Model) -> Counts:
    features, targets = batch
    logits = model(features)
    total, count = LOSSES[settings.target](logits, targets)
    points = []
    for pictures in (logits.sigmoid(), targets):  # each as one strip of patches
        strip = pad(pictures, (0, 0, 0, GUTTER)).flatten(0, 1).cpu().numpy()
        candidates, scores = peaks(strip, Grid(strip.shape), settings)
        points.append(candidates[scores >= VALID_THRESHOLD])
    outcomes = named("", matching.tally(points[0], points[1], Grid(strip.shape), RADIUS))
    return {"loss_sum": total.item(), "loss_count": count, **outcomes}


def example_output(model: UNet, _facts: Mapping[str, Any], frame: Frame) -> Array:
    return detect(model, frame.bx, frame.by, frame.grid).picture


def calibrate(model: UNet, settings: Model) -> dict[str, Any]:
    """Choose one threshold for clean and noisy fields, which `predict` cannot tell apart."""
    tallies, lengths = np.zeros((2, len(THRESHOLDS), 3), dtype=int), []
    for case in LabelledSplit("valid").frames():
        frame, rng = case.frame, case.rng()
        lengths.append(correlation_length(frame.bx, frame.by, frame.grid))
        level, length = drawn_noise(settings, rng)
        fields = [noisy_field(frame.bx, frame.by, it, rng, length) for it in (0, level)]
        for row, (bx, by) in zip(tallies, fields, strict=True):
            found = detect(model, bx, by, frame.grid)
            scored = found.candidates, found.scores
            row += matching.tally_by_threshold(*scored, case.points, frame.grid, RADIUS)
    quality = np.dot([1 - settings.noisy_share, settings.noisy_share], matching.f1(tallies))
    best = THRESHOLDS[quality == quality.max()]
    length = round(float(np.nanmedian(lengths)), 2)
    return {"threshold": float(best[len(best) // 2]), "correlation_length": length}

"""`model.target: heatmap` and `mask`: the network marks the labelled X-points."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn
from torch.nn.functional import pad

from stagewise.core.scores import Counts
from stagewise.core.splits import Split
from stagewise.core.thresholds import best_threshold
from stagewise.nn.tiling import TILE, device_of, reach_of, stride_of, tiled, tiles
from stagewise.tasks.xpoint.dataset.augmentation import (
    SYMMETRIES,
    noisy_field,
    noisy_patch,
    transformed,
)
from stagewise.tasks.xpoint.dataset.patches import PatchStore, features
from stagewise.tasks.xpoint.dataset.split import Labelled, LabelledSplit
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid
from stagewise.tasks.xpoint.field.paths import PATCHES
from stagewise.tasks.xpoint.model.matching import (
    RADIUS,
    THRESHOLDS,
    as_counts,
    f1,
    tally,
    tally_by_threshold,
)
from stagewise.tasks.xpoint.model.method import Detection, Method, Model
from stagewise.tasks.xpoint.model.unet import LOSSES, UNet, peaks, target

VALID_THRESHOLD = 0.5
GUTTER = 16  # cells between patches, so that no peak or match spans two
WEAKEST_NOISE = 0.2  # as a share of the strongest
NOISE_LENGTHS = 4  # evenly spaced, up to the longest
MOST_LINES = 128  # along each axis, that a correlation is taken on


class Marking(Method):
    def dataset(self, split: Split) -> "PatchSamples":
        return PatchSamples(PatchStore(PATCHES, split), self.settings)

    def build_model(self) -> nn.Module:
        return UNet(self.settings)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, float]:
        inputs, targets = batch
        return LOSSES[self.settings.target](model(inputs), targets)

    def validate(self, model: nn.Module, batch: list[Tensor]) -> Counts:
        inputs, targets = batch
        logits = model(inputs)
        total, count = LOSSES[self.settings.target](logits, targets)
        predicted, wanted = _as_strip(logits.sigmoid()), _as_strip(targets)
        grid = Grid(wanted.shape)

        def points_in(strip: Array) -> Array:
            candidates, scores = peaks(strip, grid, self.settings)
            return candidates[scores >= VALID_THRESHOLD]

        outcomes = tally(points_in(predicted), points_in(wanted), grid, RADIUS)
        return {"loss_sum": total.item(), "loss_count": count, **as_counts("", outcomes)}

    def calibrate(self, model: nn.Module) -> None:
        """Choose one threshold for clean and noisy fields, which `predict` cannot tell apart."""
        clean, noisy = np.zeros((2, len(THRESHOLDS), 3), dtype=int)
        lengths = []
        for case in LabelledSplit("valid").frames():
            frame, rng = case.frame, case.rng()
            lengths.append(correlation_length(frame.bx, frame.by, frame.grid))
            strength, noise_length = _drawn_noise(self.settings, rng)
            for tallies, share in (clean, 0), (noisy, strength):
                bx, by = noisy_field(frame.bx, frame.by, share, rng, noise_length)
                found = self.mark(model, bx, by, frame.grid)
                tallies += tally_by_threshold(
                    found.candidates, found.scores, case.points, frame.grid, RADIUS
                )
        noisy_share = self.settings.noisy_share
        quality = np.dot([1 - noisy_share, noisy_share], [f1(clean), f1(noisy)])
        self.facts["threshold"] = best_threshold(THRESHOLDS, quality)
        self.facts["correlation_length"] = round(float(np.nanmedian(lengths)), 2)

    def example_output(self, model: nn.Module, frame: Frame) -> Array:
        return self.detect(model, frame).picture

    def detect(self, model: nn.Module, frame: Frame) -> Detection:
        found = self.mark(model, frame.bx, frame.by, frame.grid)
        rows = frame.unmasked(np.column_stack([found.candidates, found.scores]))
        return Detection(found.picture, rows[:, :2], rows[:, 2])

    def test_loss(self, case: Labelled, clean: Detection, noisy: Detection) -> tuple[float, float]:
        """Take the training loss, on the clean frame."""
        logits = torch.from_numpy(clean.picture)
        wanted = torch.from_numpy(target(case.points, case.frame.grid, self.settings))
        total, count = LOSSES[self.settings.target](logits[None], wanted[None])
        return float(total), count

    def mark(self, model: nn.Module, bx: Array, by: Array, grid: Grid) -> Detection:
        """Find the peaks of the network's picture for a whole field, masked parts included."""
        logits = tiled_logits(model, features(bx, by, grid), grid)
        return Detection(logits, *peaks(expit(logits), grid, self.settings))


def tiled_logits(model: nn.Module, inputs: Array, grid: Grid, tile: int = TILE) -> Array:
    cover = tiles(grid.shape, stride_of(model), reach_of(model), grid.periodic, tile)
    return tiled(model, inputs, cover, device_of(model))


def _as_strip(pictures: Tensor) -> Array:
    """Lay pictures (batch, nx, ny) end to end, to find the peaks of all at once."""
    return pad(pictures, (0, 0, 0, GUTTER)).flatten(0, 1).cpu().numpy()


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
            strength, length = _drawn_noise(settings, rng)
            patch = noisy_patch(patch, strength, length, rng)
        symmetry = int(rng.integers(SYMMETRIES)) if settings.symmetries else 0
        inputs, points = transformed(patch.features, patch.points, symmetry)
        return inputs, target(points, Grid(inputs[0].shape), settings)


def _drawn_noise(settings: Model, rng: np.random.Generator) -> tuple[float, float]:
    """Draw the strength and the length of one sample's noise."""
    strength = settings.noise * rng.uniform(WEAKEST_NOISE, 1)
    if rng.random() >= settings.correlated_share:
        return strength, 0
    return strength, settings.noise_length * (1 + int(rng.integers(NOISE_LENGTHS))) / NOISE_LENGTHS


def correlation_length(bx: Array, by: Array, grid: Grid) -> float:
    """Measure the cells over which B's correlation falls to half; NaN for a uniform field.

    Unlike a ratio of derivatives, it barely moves with noise.
    """
    field = features(bx, by, grid)[:2]
    step_x, step_y = (math.ceil(size / MOST_LINES) for size in grid.shape)
    along_x, along_y = field[:, :, ::step_y], field[:, ::step_x].swapaxes(1, 2)
    variance = along_x.var(axis=(1, 2), dtype=float).mean()
    if not variance:
        return np.nan
    lags = np.unique(np.geomspace(1, min(grid.shape) // 2, 24).round().astype(int))
    lost = []  # of the correlation, at each lag
    for lag in lags:
        changes = [lines[:, lag:] - lines[:, :-lag] for lines in (along_x, along_y)]
        lost.append(np.mean([np.square(change).mean() for change in changes]) / variance / 2)
    return float(np.interp(0.5, np.maximum.accumulate(lost), lags))

"""The points that a heatmap or mask model marks in a whole frame."""

from dataclasses import dataclass

from scipy.special import expit

from stagewise.nn.tiling import TILE, tiled, tiles
from stagewise.tasks.xpoint.dataset.features import features
from stagewise.tasks.xpoint.field.frame import Array, Grid
from stagewise.tasks.xpoint.model.targets import peaks
from stagewise.tasks.xpoint.model.unet import UNet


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

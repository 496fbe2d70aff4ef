"""Applying the network to whole frames of any size."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit

from stages.xpoint.dataset.features import features
from stages.xpoint.field.frame import Array, Grid
from stages.xpoint.model.targets import peaks
from stages.xpoint.model.unet import UNet

TILE = 512


@dataclass(frozen=True)
class Detection:
    logits: Array  # (nx, ny)
    candidates: Array  # (n, 2)
    scores: Array  # (n,)

    def points(self, threshold: float) -> Array:
        return self.candidates[self.scores >= threshold]


def detect(model: UNet, bx: Array, by: Array, grid: Grid) -> Detection:
    logits = tiled_logits(model, features(bx, by, grid), grid)
    return Detection(logits, *peaks(expit(logits), grid, model.settings))


def tiled_logits(model: UNet, inputs: Array, grid: Grid, tile: int = TILE) -> Array:
    """Compute the network's output for (3, nx, ny), in bounded memory.

    Each tile gets all the surroundings that the network can see and starts on its coarsest grid,
    so the result is that of one pass over the frame: there are no seams to blend.
    """
    halo, tile = (-(-cells // model.stride) * model.stride for cells in (model.reach, tile))
    device = next(model.parameters()).device
    logits = np.empty(grid.shape, dtype=np.float32)
    for (i, core_x, inner_x), (j, core_y, inner_y) in product(
        *(_spans(grid, axis, tile, halo) for axis in (0, 1))
    ):
        batch = torch.from_numpy(inputs.take(i, axis=1).take(j, axis=2))[None].to(device)
        logits[core_x, core_y] = model(batch)[0, inner_x, inner_y].cpu().numpy()
    return logits


def _spans(
    grid: Grid, axis: int, tile: int, halo: int
) -> list[tuple[NDArray[np.intp], slice, slice]]:
    """List for each tile the rows to read, those it decides, and where they lie among the first."""
    size, spans = grid.shape[axis], []
    for start in range(0, size, tile):
        stop = min(start + tile, size)
        first, last = start - halo, stop + halo
        if not grid.periodic[axis]:
            first, last = max(first, 0), min(last, size)
        inner = slice(start - first, stop - first)
        spans.append((np.arange(first, last) % size, slice(start, stop), inner))
    return spans

"""Restoring whole frames of any size."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.fft import next_fast_len
from scipy.ndimage import map_coordinates
from torch import Tensor

from stagewise.nn.tiling import tiled, tiles
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid
from stagewise.tasks.xpoint.field.physics import with_field
from stagewise.tasks.xpoint.field.spectrum import (
    Solenoidal,
    analyse,
    divergent_part,
    resampled,
    resized,
)
from stagewise.tasks.xpoint.labels.denoising import excess_divergence, lost_modes, noise_of
from stagewise.tasks.xpoint.restoring.inputs import coarsening, inputs, square_cell_weights
from stagewise.tasks.xpoint.restoring.network import Restorer

HALO = 16  # cells around a tile; about as far as a training sample lets the network look
FEWEST_CELLS = 16
# The axes to mirror, and the signs that Bx and By then get.
MIRRORS = ((), (1, 1)), ((2, 3), (1, 1)), ((2,), (1, -1)), ((3,), (1, -1))


@dataclass(frozen=True)
class Restored:
    frame: Frame
    grid: Grid  # the network's
    error: Array  # of B on that grid, in the file's units, as the network estimates it

    def error_at(self, indices: Array) -> Array:
        own = self.grid.indices(self.frame.grid.coordinates(indices))
        return map_coordinates(self.error, own.T, order=1, mode="nearest")


def restore(model: Restorer, frame: Frame, network_alone: bool = False) -> Restored | None:
    """Take the noise off the frame, or return None if it shows none.

    Strong modes that the network loses are put back, unless it is to be checked alone.
    """
    curled, spectrum = analyse(frame.bx, frame.by, frame.grid)
    if not (floor := noise_of(frame, spectrum)):
        return None
    stretch, curled = curled.stretch, _coarsened(curled, coarsening(floor))
    grid, scale = curled.grid, np.float32(curled.unit)
    seen = inputs(curled, floor)
    device = next(model.parameters()).device
    conditions, error = (
        torch.tensor(it, device=device)[None] for it in (seen.conditions, seen.error)
    )

    def averaged(bands: Tensor) -> Tensor:
        """Average over mirrorings and the sign of B, which the physics does not depend on."""
        total = torch.zeros(())
        for axes, signs in MIRRORS:
            factors = bands.new_tensor([*signs * 3, 1])[:, None, None]
            output = model(bands.flip(axes) * factors[:-1], conditions, error)
            total = total + output.flip(axes) * factors[-3:]
        return total / len(MIRRORS)

    cover = tiles(grid.shape, model.stride, HALO, grid.periodic)
    output = tiled(averaged, seen.bands, cover, device)
    del seen, curled
    field = resampled(output[:2] / square_cell_weights(grid), grid, frame.grid)
    doubt = np.exp(output[2]) * scale
    del output
    field -= divergent_part(field, frame.grid)
    field *= scale
    field += excess_divergence(frame, stretch, spectrum, floor.power)
    if not network_alone:
        field += lost_modes(frame, field, stretch, floor.power)
    return Restored(with_field(frame, field), grid, doubt)


def _coarsened(curled: Solenoidal, zoom: float) -> Solenoidal:
    nx, ny = (
        min(size, max(FEWEST_CELLS, next_fast_len(round(0.97 * size / zoom / stretch), True)))
        for size, stretch in zip(curled.grid.shape, curled.stretch, strict=True)
    )
    grid = resized(curled.grid, (nx, ny))
    field = resampled(curled.field, curled.grid, grid) * square_cell_weights(grid)
    along_x, along_y = np.multiply(curled.stretch, grid.shape) / curled.grid.shape
    return Solenoidal(field, curled.unit, grid, (along_x, along_y))

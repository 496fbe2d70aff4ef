"""What the network sees of a noisy field: the classical filter's result, and what it took off.

It works on a grid of its own, on which the filter's cut-off is always about the same number of
cells. So every resolution and every level of noise look alike to it.
"""

from dataclasses import dataclass

import numpy as np

from stagewise.tasks.xpoint.dataset.features import component_weights
from stagewise.tasks.xpoint.field.frame import Array, Grid
from stagewise.tasks.xpoint.field.spectrum import RINGS, Solenoidal, filtered
from stagewise.tasks.xpoint.labels.denoising import NoiseFloor, gain, octaves_beyond

CUTOFF = 1.4  # radians per cell of the network's grid
BAND = 0.7  # octaves below the cut-off
CHANNELS, CONDITIONS = 6, 6


@dataclass(frozen=True)
class Inputs:
    """`bands` is (6, nx, ny): B after the filter, its shortest waves, and what was taken off."""

    bands: Array
    conditions: Array  # (6,), on the noise and the cut-offs
    error: np.float32  # about that of the filtered B


def coarsening(floor: NoiseFloor) -> float:
    """Choose how many of the frame's cells make one of the network's."""
    return max(1.0, CUTOFF / float(floor.cutoffs.max()))


def square_cell_weights(grid: Grid) -> Array:
    """Return the factors (2, 1, 1) that give B as it would be if the cells were square."""
    weights = component_weights(grid)
    return (weights / np.sqrt(np.abs(weights.prod()))).astype(np.float32)[:, None, None]


def inputs(curled: Solenoidal, floor: NoiseFloor) -> Inputs:
    """Take the field on the network's grid. Its `stretch` leads to the wavenumbers of `floor`."""
    beyond = octaves_beyond(curled, floor.cutoffs)
    kept = gain(beyond)
    gains = np.stack([kept, kept - gain(beyond + BAND)])
    bands = np.empty((CHANNELS, *curled.grid.shape), dtype=np.float32)
    for axis, part in enumerate(curled.field):  # one at a time, to spare memory
        bands[axis:4:2] = filtered(part, curled.grid, gains)
        bands[4 + axis] = part - bands[axis]

    cutoff = np.log(floor.cutoffs).mean()
    noise = np.interp(cutoff + np.array([-0.5, 0, 0.5]), np.log(RINGS), np.log(floor.power))
    error = np.float32(np.exp(noise[1] / 2 + cutoff) / 5)
    own_cutoffs = 2 * np.log(floor.cutoffs / np.mean(curled.stretch) / CUTOFF)
    conditions = np.array([np.log(error) / 2 + 1.5, *(noise[::2] - noise[1]), *own_cutoffs], "f4")
    return Inputs(bands, conditions.clip(-4, 4), error)

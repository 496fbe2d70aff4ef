"""What the network sees of a field: Bx, By and Jz, without units.

ψ is left out. Its value at a place depends on the whole frame and on a gauge, and its slopes are B.
"""

import numpy as np

from stages.xpoint.frame import Array, Grid
from stages.xpoint.physics import current, rms


def component_weights(grid: Grid) -> Array:
    """What Bx and By are multiplied by to become the slopes of ψ per cell, up to one factor.

    The weighted field is the one that the same ψ has on square cells.
    """
    return np.array(grid.spacing[::-1]) / np.abs(grid.spacing).max()


def features(bx: Array, by: Array, grid: Grid) -> Array:
    """(3, nx, ny) float32: B on square cells of side 1, scaled to an rms of 1, and its Jz."""
    field = np.stack([bx, by]) * component_weights(grid)[:, None, None]
    field = (field / (rms(field) or 1)).astype(np.float32)
    return with_current(field, Grid(grid.shape, periodic=grid.periodic))


def with_current(field: Array, cells: Grid) -> Array:
    return np.concatenate([field, current(field[0], field[1], cells)[None]])


def noise_scales(bx: Array, by: Array, grid: Grid) -> Array:
    """The size in `features` of noise on Bx and on By that is as strong as B."""
    weights = component_weights(grid)
    return np.abs(weights) * rms(bx, by) / (rms(bx * weights[0], by * weights[1]) or 1)


def noisy_field(bx: Array, by: Array, share: float, rng: np.random.Generator) -> Array:
    """B as (2, nx, ny) with white noise whose rms is `share` of its own."""
    noise = rng.standard_normal((2, *bx.shape), dtype=np.float32)
    return np.stack([bx, by]) + np.float32(share * rms(bx, by)) * noise

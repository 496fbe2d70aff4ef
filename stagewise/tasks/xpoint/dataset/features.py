"""What the network sees of a field: Bx, By and Jz, without units.

ψ is left out. Its value at a place depends on the whole frame and on a gauge, and its slopes are B.
"""

import numpy as np
from scipy.ndimage import gaussian_filter

from stagewise.tasks.xpoint.field.frame import Array, Grid
from stagewise.tasks.xpoint.field.physics import current, rms


def component_weights(grid: Grid) -> Array:
    """Return the factors that make Bx and By the slopes of ψ per cell, up to a common one.

    The weighted field is the one that the same ψ has on square cells.
    """
    return np.array(grid.spacing[::-1]) / np.abs(grid.spacing).max()


def features(bx: Array, by: Array, grid: Grid) -> Array:
    """Return B on square cells of side 1 with an rms of 1, and its Jz, as (3, nx, ny) float32."""
    weights = component_weights(grid)
    strength = np.hypot(*(weights * (rms(bx), rms(by)))) / np.sqrt(2)
    field = np.stack([bx, by], dtype=np.float32)
    field *= (weights / (strength or 1))[:, None, None]
    return with_current(field, Grid(grid.shape, periodic=grid.periodic))


def with_current(field: Array, cells: Grid) -> Array:
    return np.concatenate([field, current(field[0], field[1], cells)[None]])


def noise_scales(bx: Array, by: Array, grid: Grid) -> Array:
    """Return the size in `features` of noise on Bx and on By that is as strong as B."""
    weights, sizes = component_weights(grid), (rms(bx), rms(by))
    return np.abs(weights) * np.hypot(*sizes) / (np.hypot(*(weights * sizes)) or 1)


def noisy_field(
    bx: Array, by: Array, share: float, rng: np.random.Generator, length: float = 0
) -> Array:
    """Return B as (2, nx, ny) with noise whose rms is `share` of its own."""
    return np.stack([bx, by]) + np.float32(share * rms(bx, by)) * unit_noise(bx.shape, length, rng)


def unit_noise(shape: tuple[int, ...], length: float, rng: np.random.Generator) -> Array:
    """Draw (2, *shape) of rms 1: white, or smoothed by a Gaussian whose sigma is `length` cells."""
    noise = rng.standard_normal((2, *shape), dtype=np.float32)
    if length:
        noise = gaussian_filter(noise, length, mode="wrap", axes=(1, 2))
        noise /= noise.std()
    return noise

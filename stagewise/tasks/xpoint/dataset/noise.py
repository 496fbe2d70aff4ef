"""Synthetic noise on B, from white to that of particle-in-cell codes."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import fft

from stagewise.tasks.xpoint.field.frame import Array, Grid
from stagewise.tasks.xpoint.field.spectrum import wavenumbers


@dataclass(frozen=True)
class Noise:
    """A kind of noise, by its spectrum. The default is white. Wavenumbers are per cell."""

    blur: float = 0.0  # the sigma of a Gaussian that smooths it, in cells
    slope: float = 0.0  # its power falls as k to minus this, above the knee
    knee: float = 0.3
    rise: float = 0.0  # its power grows as k to this, below the knee
    divergence: float = 1.0  # the power of its part with divergence, over that of the other

    def power(self, k: Array) -> Array:
        """Compute the power of the part without divergence, for an rms of 1 on the whole grid."""
        return self._shape(k) / _mean_power(self)

    def _shape(self, k: Array) -> Array:
        ratio = (k / self.knee) ** 2
        bent = ratio ** (self.rise / 2) / (1 + ratio) ** ((self.rise + self.slope) / 2)
        return bent * np.exp(-((self.blur * k) ** 2))

    def draw(self, grid: Grid, rng: np.random.Generator, coarsening: float = 1.0) -> Array:
        """Draw (2, nx, ny), or what remains of it in cells that are `coarsening` times as wide."""
        shape, aspect = grid.shape, grid.spacing[0] / grid.spacing[1]
        kx, ky = wavenumbers(Grid(shape, periodic=(True, True)))
        modes = fft.rfft2(rng.standard_normal((2, *shape), dtype=np.float32))
        normal = np.stack(np.broadcast_arrays(np.sin(kx), np.float32(aspect) * np.sin(ky)))
        normal /= np.maximum(np.hypot(*normal), 1e-6)
        modes -= (1 - self.divergence**0.5) * normal * (normal * modes).sum(axis=0)
        modes *= np.sqrt(self.power(np.hypot(kx, ky) / coarsening)) / coarsening
        return fft.irfft2(modes, shape)


@lru_cache(maxsize=16)
def _mean_power(noise: Noise) -> float:
    axis = np.pi * (np.arange(48) + 0.5) / 48
    return float(noise._shape(np.hypot(axis[:, None], axis)).mean()) * (1 + noise.divergence) / 2


# The particles' current is white, and the plasma screens its field beyond a skin depth, here about
# three cells. That gives k² / (k² + 1 / depth²)², and no divergence.
PARTICLE_IN_CELL = Noise(slope=2, knee=0.3, rise=2, divergence=0)

"""Changes to a field that leave its X-points X-points: the symmetries of ψ, and synthetic noise."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import fft
from scipy.ndimage import gaussian_filter

from stagewise.tasks.xpoint.dataset import with_current
from stagewise.tasks.xpoint.field.frame import Array, Grid, rms
from stagewise.tasks.xpoint.field.spectrum import wavenumbers
from stagewise.tasks.xpoint.patches import Patch

SYMMETRIES = 16  # each is a set of these bits
MIRROR_X, MIRROR_Y, SWAP_AXES, NEGATE = 1, 2, 4, 8
NOISE_PLACES = 384  # along each axis of a sheet of noise


def transformed(features: Array, points: Array, symmetry: int) -> tuple[Array, Array]:
    """Apply one of ψ's symmetries to (Bx, By, Jz) and the X-points; 0 changes nothing."""
    jz = _moved(features[2:], symmetry)
    mirrored = [symmetry & MIRROR_X, symmetry & MIRROR_Y]
    points = np.where(mirrored, np.array(features.shape[1:], points.dtype) - 1 - points, points)
    parts = transformed_field(features[:2], symmetry), -jz if symmetry & NEGATE else jz
    return np.concatenate(parts), points[:, ::-1] if symmetry & SWAP_AXES else points


def transformed_field(field: Array, symmetry: int) -> Array:
    """Apply a symmetry to B (2, nx, ny) alone."""
    # B is ψ's gradient turned by a right angle, so mirroring x keeps Bx and negates By.
    signs = np.array([-1 if symmetry & bit else 1 for bit in (MIRROR_Y, MIRROR_X)], field.dtype)
    if symmetry & SWAP_AXES:
        field, signs = field[::-1], -signs[::-1]
    return _moved(field, symmetry) * (-signs if symmetry & NEGATE else signs)[:, None, None]


def _moved(values: Array, symmetry: int) -> Array:
    """Mirror and swap the last two axes."""
    values = values[:, :: -1 if symmetry & MIRROR_X else 1, :: -1 if symmetry & MIRROR_Y else 1]
    return values.swapaxes(1, 2) if symmetry & SWAP_AXES else values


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

    def draw(self, grid: Grid, rng: np.random.Generator) -> Array:
        """Draw (2, nx, ny)."""
        shape, normal = grid.shape, _divergent_directions(grid)
        kx, ky = wavenumbers(Grid(shape, periodic=(True, True)))
        modes = fft.rfft2(rng.standard_normal((2, *shape), dtype=np.float32))
        modes -= (1 - self.divergence**0.5) * normal * (normal * modes).sum(axis=0)
        modes *= np.sqrt(self.power(np.hypot(kx, ky)))
        return fft.irfft2(modes, shape)


def _divergent_directions(grid: Grid) -> Array:
    """Give the direction (2, …) in which each Fourier mode of the grid has divergence."""
    kx, ky = wavenumbers(Grid(grid.shape, periodic=(True, True)))
    aspect = np.float32(grid.spacing[0] / grid.spacing[1])
    normal = np.stack(np.broadcast_arrays(np.sin(kx), aspect * np.sin(ky)))
    return normal / np.maximum(np.hypot(*normal), 1e-6)


@lru_cache(maxsize=2**13)
def _mean_power(noise: Noise) -> float:
    axis = np.pi * (np.arange(48) + 0.5) / 48
    return float(noise._shape(np.hypot(axis[:, None], axis)).mean()) * (1 + noise.divergence) / 2


# The particles' current is white, and the plasma screens its field beyond a skin depth, here about
# three cells. That gives k² / (k² + 1 / depth²)², and no divergence.
PARTICLE_IN_CELL = Noise(slope=2, knee=0.3, rise=2, divergence=0)


def unit_noise(shape: tuple[int, ...], length: float, rng: np.random.Generator) -> Array:
    """Draw (2, *shape) of rms 1: white, or smoothed by a Gaussian whose sigma is `length` cells."""
    noise = rng.standard_normal((2, *shape), dtype=np.float32)
    if length:
        noise = gaussian_filter(noise, length, mode="wrap", axes=(1, 2))
        noise /= noise.std()
    return noise


def noisy_field(
    bx: Array, by: Array, share: float, rng: np.random.Generator, length: float = 0
) -> Array:
    """Return B as (2, nx, ny) with `unit_noise` whose rms is `share` of its own."""
    return np.stack([bx, by]) + np.float32(share * rms(bx, by)) * unit_noise(bx.shape, length, rng)


def noisy_patch(patch: Patch, share: float, length: float, rng: np.random.Generator) -> Patch:
    """Add the same kind of noise to a patch's B, and to its Jz the noise that goes with it."""
    size = patch.features.shape[1]
    i, j = rng.integers(NOISE_PLACES, size=2).tolist()
    on_bx, on_by = _noise_sheet(size, length)[..., i : i + size, j : j + size]
    scales = share * patch.noise_scales
    features = patch.features + np.float32(scales[0]) * on_bx + np.float32(scales[1]) * on_by
    return Patch(features, patch.points, patch.noise_scales)


@lru_cache(maxsize=8)
def _noise_sheet(size: int, length: float) -> Array:
    """Make the features of noise on Bx alone and on By alone, as (2, 3, side, side).

    Cutting from it at a random place takes a tenth of the time of drawing new noise.
    """
    grid = Grid((size + NOISE_PLACES,) * 2, periodic=(True, True))
    noise = unit_noise(grid.shape, length, np.random.default_rng(0))
    component_masks = np.eye(2, dtype="f4")[..., None, None]
    return np.stack([with_current(noise * mask, grid) for mask in component_masks])

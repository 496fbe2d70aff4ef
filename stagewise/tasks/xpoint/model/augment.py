"""Changes to a patch that leave its X-points X-points: symmetries and noise."""

from functools import lru_cache

import numpy as np

from stagewise.tasks.xpoint.dataset.features import unit_noise, with_current
from stagewise.tasks.xpoint.dataset.patches import Patch
from stagewise.tasks.xpoint.field.frame import Array, Grid
from stagewise.tasks.xpoint.model.settings import Model

SYMMETRIES = 16
WEAKEST_NOISE = 0.2  # as a share of the strongest
NOISE_LENGTHS = 4  # evenly spaced, up to the longest
NOISE_PLACES = 384  # along each axis of a sheet of noise


def transformed(features: Array, points: Array, symmetry: int) -> tuple[Array, Array]:
    """Apply one of ψ's symmetries to (Bx, By, Jz) and the X-points; 0 changes nothing."""
    mirror_x, mirror_y, swap, negate = (symmetry >> bit & 1 for bit in range(4))
    (bx, by, jz), points = features, points.copy()
    # B is ψ's gradient turned by a right angle, so mirroring x keeps Bx and negates By.
    if mirror_x:
        bx, by, jz, points[:, 0] = bx[::-1], -by[::-1], jz[::-1], len(bx) - 1 - points[:, 0]
    if mirror_y:
        bx, by, jz = -bx[:, ::-1], by[:, ::-1], jz[:, ::-1]
        points[:, 1] = bx.shape[1] - 1 - points[:, 1]
    if swap:
        bx, by, jz, points = -by.T, -bx.T, jz.T, points[:, ::-1]
    stacked = np.array([bx, by, jz])
    return -stacked if negate else stacked, points


def transformed_field(field: Array, symmetry: int) -> tuple[Array, bool]:
    """Apply a symmetry to B alone, and tell whether it swapped the axes."""
    return transformed(field[[0, 1, 1]], np.empty((0, 2)), symmetry)[0][:2], bool(symmetry & 4)


def with_noise(patch: Patch, share: float, length: float, rng: np.random.Generator) -> Patch:
    """Add noise to B, and to Jz the noise that goes with it."""
    size = patch.features.shape[1]
    i, j = rng.integers(NOISE_PLACES, size=2).tolist()
    on_bx, on_by = _noise_sheet(size, length)[..., i : i + size, j : j + size]
    scales = share * patch.noise_scales
    features = patch.features + np.float32(scales[0]) * on_bx + np.float32(scales[1]) * on_by
    return Patch(features, patch.points, patch.noise_scales)


@lru_cache(maxsize=2 * NOISE_LENGTHS)
def _noise_sheet(size: int, length: float) -> Array:
    """Make the features of noise on Bx alone and on By alone, as (2, 3, side, side).

    Cutting from it at a random place takes a tenth of the time of drawing new noise.
    """
    grid = Grid((size + NOISE_PLACES,) * 2, periodic=(True, True))
    noise = unit_noise(grid.shape, length, np.random.default_rng(0))
    one_component = np.eye(2, dtype="f4")[..., None, None]
    return np.stack([with_current(noise * it, grid) for it in one_component])


def drawn_noise(settings: Model, rng: np.random.Generator) -> tuple[float, float]:
    """Draw the strength and the length of one sample's noise."""
    strength = settings.noise * rng.uniform(WEAKEST_NOISE, 1)
    if rng.random() >= settings.correlated_share:
        return strength, 0
    return strength, settings.noise_length * (1 + int(rng.integers(NOISE_LENGTHS))) / NOISE_LENGTHS

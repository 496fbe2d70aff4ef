"""Changes to a patch that leave its X-points X-points: symmetries and noise."""

from dataclasses import replace

import numpy as np

from stages.xpoint.features import with_current
from stages.xpoint.frame import Array, Grid
from stages.xpoint.patches import Patch

SYMMETRIES = 16
WEAKEST_NOISE = 0.2  # as a share of the strongest


def transformed(features: Array, points: Array, symmetry: int) -> tuple[Array, Array]:
    """The (Bx, By, Jz) and X-points that ψ has after one of the symmetries; 0 changes nothing."""
    bx, by, jz = features
    mirror_x, mirror_y, swap, negate = (symmetry >> bit & 1 for bit in range(4))
    last = np.subtract(bx.shape, 1)
    # B is ψ's gradient turned by a right angle, so mirroring x keeps Bx and negates By.
    if mirror_x:
        bx, by, jz = bx[::-1], -by[::-1], jz[::-1]
    if mirror_y:
        bx, by, jz = -bx[:, ::-1], by[:, ::-1], jz[:, ::-1]
    points = np.where([mirror_x, mirror_y], last - points, points)
    if swap:
        bx, by, jz, points = -by.T, -bx.T, jz.T, points[:, ::-1]
    return np.stack([bx, by, jz]) * (-1 if negate else 1), points


def with_noise(patch: Patch, share: float, rng: np.random.Generator) -> Patch:
    """White noise on B, and the Jz that goes with it."""
    # A rim of one cell gives the patch's edge the same central differences as a whole frame has.
    _, nx, ny = patch.features.shape
    noise = rng.standard_normal((2, nx + 2, ny + 2), dtype=np.float32)
    noise *= (share * patch.noise_scales)[:, None, None]
    added = with_current(noise, Grid((nx + 2, ny + 2), periodic=(True, True)))
    return replace(patch, features=patch.features + added[:, 1:-1, 1:-1])


def noise_level(strongest: float, rng: np.random.Generator) -> float:
    return strongest * rng.uniform(WEAKEST_NOISE, 1)

"""Synthetic pictures of round cells among rods that are just as bright."""

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.ndimage import gaussian_filter

from stagewise.core.params import Section

Grey = NDArray[np.uint8]  # (size, size)


class Simulate(Section):
    pictures: int = Field(200, ge=3, description="Synthetic pictures to draw.")
    size: int = Field(40, ge=24, description="Their side, in pixels.")
    seed: int = Field(0, ge=0, description="Seed of the pictures.")


def draw_cells(size: int, rng: np.random.Generator) -> tuple[Grey, Grey]:
    """Draw a noisy picture, and the mask of its cells. Two pictures in five have none."""

    def ellipse(length: float, width: float) -> NDArray[np.bool_]:
        centre = complex(*rng.uniform(0, size, 2))
        offsets = np.arange(size) + 1j * np.arange(size)[:, None] - centre
        offsets *= np.exp(1j * rng.uniform(0, np.pi))
        return np.hypot(offsets.real / length, offsets.imag / width) < 1

    cells = np.any([ellipse(*rng.uniform(3.5, 6, 2)) for _ in range(2)], axis=0)
    cells &= rng.random() < 0.6
    rods = np.any([ellipse(rng.uniform(10, 20), rng.uniform(1.5, 3.5)) for _ in range(2)], axis=0)
    shading = 500 * gaussian_filter(rng.normal(size=cells.shape), 10, mode="wrap")
    clean = 90 + shading + gaussian_filter(50.0 * (cells | rods), 1)
    picture = rng.normal(clean, 20).clip(0, 255).astype(np.uint8)
    return picture, cells * np.uint8(255)

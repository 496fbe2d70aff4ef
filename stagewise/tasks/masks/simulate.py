"""Draw small synthetic pictures of round cells among rods that are just as bright."""

import numpy as np
from pydantic import Field
from scipy.ndimage import gaussian_filter

from stagewise.core import params


class Simulate(params.Section):
    pictures: int = Field(200, ge=3, description="Synthetic pictures to draw.")
    size: int = Field(40, ge=24, description="Their side, in pixels.")
    seed: int = Field(0, ge=0, description="Seed of the pictures.")


def drawn(size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    def blob(length: float, width: float) -> np.ndarray:
        place = np.arange(size) + 1j * np.arange(size)[:, None] - complex(*rng.uniform(0, size, 2))
        place *= np.exp(1j * rng.uniform(0, np.pi))
        return np.hypot(place.real / length, place.imag / width) < 1

    cells = np.any([blob(*rng.uniform(3.5, 6, 2)) for _ in range(2)], axis=0) & (rng.random() < 0.6)
    rods = np.any([blob(rng.uniform(10, 20), rng.uniform(1.5, 3.5)) for _ in range(2)], axis=0)
    shading = 500 * gaussian_filter(rng.normal(size=cells.shape), 10, mode="wrap")
    picture = 90 + shading + gaussian_filter(50.0 * (cells | rods), 1)
    return rng.normal(picture, 20).clip(0, 255).astype(np.uint8), cells * np.uint8(255)

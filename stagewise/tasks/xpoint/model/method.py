"""The `model` section: the network, its targets and its augmentation."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator
from torch import Tensor

from stagewise.core.params import Section
from stagewise.tasks.xpoint.dataset.augmentation import noisy_field
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid

LEAST_NOISE = 0.01


class Model(Section):
    target: Literal["field", "heatmap", "mask"] = Field(
        "field",
        description="Restore B for the finder; or learn the labels, as Gaussians by cross-entropy "
        "or as squares by Dice loss.",
    )
    width: int = Field(8, ge=1, description="Channels for each cell at the finest level.")
    depth: int = Field(3, ge=1, le=6, description="Levels of the U-Net, the coarsest included.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Share of the coarsest channels dropped.")
    symmetries: bool = Field(
        True, description="Augment with the eight flips and turns, and with the sign of ψ."
    )
    noise: float = Field(
        0.4, ge=0, description="Strongest noise on B in training, as a share of B's rms."
    )
    correlated_share: float = Field(
        0.75, ge=0, le=1, description="Share of the noisy samples whose noise is not white."
    )
    noise_length: float = Field(
        1.5,
        gt=0,
        le=8,
        description="The widest Gaussian that smooths the noise of those samples, in cells.",
    )
    noisy_share: float = Field(
        0.7, ge=0, le=1, description="For heatmap and mask: share of the samples that get noise."
    )
    denoising: float = Field(
        4.0,
        ge=0,
        le=32,
        description="For heatmap and mask: width in cells of the filter ahead of the network; 0 is "
        "a plain Gaussian of 1.5 cells.",
    )
    winding: bool = Field(
        True, description="For heatmap and mask: show the network the cells that B winds around."
    )
    heatmap_sigma: float = Field(1.0, ge=0.5, le=4, description="Sigma of a heatmap, in cells.")
    mask_size: int = Field(9, ge=1, le=23, description="Side of a mask's square, in cells.")

    @model_validator(mode="after")
    def _has_noise_to_take_off(self) -> Self:
        if self.target == "field" and self.noise < LEAST_NOISE:
            raise ValueError(
                f"target field learns to take noise off, so noise must be at least {LEAST_NOISE}"
            )
        return self


SIDE, NOISE = 64, 0.2


def made_up_field() -> Array:
    """Return B as (2, nx, ny), of a periodic lattice of islands."""
    x, y = 2 * np.pi / SIDE * np.indices((SIDE, SIDE))
    bx, by = np.sin(2 * y) + np.sin(x + y) / 2, -np.sin(2 * x) - np.sin(x + y) / 2
    return noisy_field(bx, by, NOISE, np.random.default_rng(0)).astype(np.float32)


def frame_of(field: Tensor) -> Frame:
    bx, by = field.numpy()
    grid, unused = Grid(bx.shape, periodic=(True, True)), np.zeros_like(bx)
    return Frame("example", 0, 0, grid, unused, bx, by, unused)

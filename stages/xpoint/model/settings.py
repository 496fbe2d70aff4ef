"""The `model` section: the network, its targets and its augmentation."""

from typing import Literal

from pydantic import Field

from stages.params import Section


class Model(Section):
    width: int = Field(8, ge=1, description="Channels at full resolution; each level doubles them.")
    depth: int = Field(3, ge=1, le=6, description="Levels of the U-Net, the coarsest included.")
    dropout: float = Field(0.05, ge=0, lt=1, description="Share of the coarsest channels dropped.")
    denoising: float = Field(
        4.0,
        ge=0,
        le=32,
        description="Width in cells of the filter that takes noise off B ahead of the network; "
        "0 is a plain Gaussian of 1.5 cells.",
    )
    winding: bool = Field(
        True, description="Show the network the cells that B winds around, where it is quiet."
    )
    target: Literal["heatmap", "mask"] = Field(
        "heatmap",
        description="Learn Gaussians by cross-entropy, or squares by per-sample Dice loss.",
    )
    heatmap_sigma: float = Field(1.0, ge=0.5, le=4, description="Sigma of a target, in cells.")
    mask_size: int = Field(9, ge=1, le=23, description="Side of a square target, in cells.")
    symmetries: bool = Field(
        True, description="Augment with the eight flips and turns, and with the sign of ψ."
    )
    noise: float = Field(
        0.4, ge=0, description="Strongest noise on B in training, as a share of B's rms."
    )
    noisy_share: float = Field(0.7, ge=0, le=1, description="Share of the samples that get noise.")
    correlated_share: float = Field(
        0.25, ge=0, le=1, description="Share of the noisy samples whose noise is not white."
    )
    noise_length: float = Field(
        1.5,
        gt=0,
        le=8,
        description="The widest Gaussian that smooths the noise of those samples, in cells.",
    )

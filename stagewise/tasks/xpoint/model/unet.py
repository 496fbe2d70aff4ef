"""The U-Net that marks X-points, and its targets: from points to them, their loss, and back."""

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from stagewise.nn.unet import ResidualUNet
from stagewise.tasks.xpoint.field.frame import Array, Grid, Indices
from stagewise.tasks.xpoint.model.features import (
    feature_channels,
    feature_reach,
    with_derived_features,
)
from stagewise.tasks.xpoint.model.method import Model

RARE = -5.0  # the logit that the output starts at, as few cells are near an X-point
FAINTEST = 0.01  # weaker peaks are no candidates at all
MASK_BLUR = 1.0  # cells; rounds off a mask's pyramid, so that a parabola fits its top


class UNet(ResidualUNet):
    """Maps Bx, By and Jz (batch, 3, nx, ny), with features derived from them, to logits."""

    def __init__(self, settings: Model) -> None:
        inputs = feature_channels(settings)
        super().__init__(inputs, 1, settings.width, settings.depth, settings.dropout)
        nn.init.constant_(self.get_parameter("head.bias"), RARE)
        self.settings = settings
        self.reach += feature_reach(settings)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # the features divide by small numbers
            x = with_derived_features(x, self.settings)
        return super().forward(x)[:, 0]


def target(points: Array, grid: Grid, settings: Model) -> Array:
    """Draw the picture (nx, ny) that the network is to give for these points."""
    if settings.target == "mask":
        return masks(points, grid, settings.mask_size)
    sigma = settings.heatmap_sigma
    return _stamp(points, grid, 2 * round(4 * sigma) + 1, sigma)


def masks(points: Array, grid: Grid, size: int) -> Array:
    """Draw 1 in a square of `size` cells around each point, and 0 elsewhere."""
    return _stamp(points, grid, size, sigma=np.inf)


def _stamp(points: Array, grid: Grid, size: int, sigma: float) -> Array:
    """Draw the highest of Gaussians around the points, each cut off to a square of `size` cells."""
    picture = np.zeros(grid.shape, dtype=np.float32)
    cells = np.floor(points[..., None] + 1 - size / 2).astype(int) + np.arange(size)
    heights = np.exp(-(((cells - points[..., None]) / sigma) ** 2) / 2)
    shape = np.array(grid.shape)[:, None]
    heights *= np.array(grid.periodic)[:, None] | ((cells >= 0) & (cells < shape))
    cells %= shape
    stamps = (heights[:, 0, :, None] * heights[:, 1, None, :]).astype(np.float32)
    flat = cells[:, 0, :, None] * grid.shape[1] + cells[:, 1, None, :]
    np.maximum.at(picture.reshape(-1), flat.ravel(), stamps.ravel())
    return picture


def peaks(picture: Array, grid: Grid, settings: Model) -> tuple[Array, Array]:
    """Find the points (n, 2) in a predicted picture, and their scores between 0 and 1.

    The picture is first matched with one point's target. Where noise leaves the network unsure of
    a point's place it spreads the same heat wider, and the match gathers that up again.
    """
    modes = grid.filter_modes
    if settings.target == "mask":
        boxed = ndimage.uniform_filter(picture, settings.mask_size, mode=modes)
        matched = ndimage.gaussian_filter(boxed, MASK_BLUR, mode=modes)
    else:  # blurring a Gaussian by itself halves its height
        matched = 2 * ndimage.gaussian_filter(picture, settings.heatmap_sigma, mode=modes)
    highest = ndimage.maximum_filter(matched, 3, mode=modes)
    cells = np.argwhere((matched == highest) & (matched >= FAINTEST))
    ties = KDTree(cells, boxsize=grid.boxsize).query_pairs(1.5, output_type="ndarray")
    cells = np.delete(cells, ties[:, 1], axis=0)
    shifts = np.column_stack([_top_of_parabola(matched, cells, grid, axis) for axis in (0, 1)])
    return grid.wrap(cells + shifts), np.minimum(matched[tuple(cells.T)], 1, dtype=float)


def _top_of_parabola(picture: Array, cells: Indices, grid: Grid, axis: int) -> Array:
    """Find how far along `axis` each peak lies from its cell; exact for a Gaussian."""
    size, heights = grid.shape[axis], []
    for step in (-1, 0, 1):
        beside = cells.copy()
        beside[:, axis] = (beside[:, axis] + step) % size
        heights.append(np.log(np.maximum(picture[tuple(beside.T)], 1e-12, dtype=float)))
    before, here, after = heights
    at_wall = np.isin(cells[:, axis], () if grid.periodic[axis] else (0, size - 1))
    shift = (after - before) / np.maximum(2 * (2 * here - before - after), 1e-12)
    return np.where(at_wall, 0, shift)


def heatmap_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, float]:
    """Sum the cross-entropy per hundred cells, less the targets' own so that the best is 0."""
    entropy = (torch.special.entr(targets) + torch.special.entr(1 - targets)).sum()
    total = binary_cross_entropy_with_logits(logits, targets, reduction="sum") - entropy
    return total, targets.numel() / 100


def dice_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, float]:
    """Sum each sample's Dice loss. The added ones make an empty answer to an empty sample right."""
    predicted = logits.sigmoid()
    overlap, sizes = (predicted * targets).sum((1, 2)), (predicted + targets).sum((1, 2))
    return (1 - (2 * overlap + 1) / (sizes + 1)).sum(), len(targets)


LOSSES = {"heatmap": heatmap_loss, "mask": dice_loss}

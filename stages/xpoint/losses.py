"""The loss for each kind of target, from logits and targets (batch, nx, ny), as (sum, count)."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def heatmap_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, float]:
    """Cross-entropy per hundred cells, less the targets' own entropy so that the best is 0."""
    entropy = (torch.special.entr(targets) + torch.special.entr(1 - targets)).sum()
    total = binary_cross_entropy_with_logits(logits, targets, reduction="sum") - entropy
    return total, targets.numel() / 100


def dice_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, float]:
    """Each sample counts alike; the ones added make an empty answer to an empty sample right."""
    predicted = logits.sigmoid()
    overlap, sizes = (predicted * targets).sum((1, 2)), (predicted + targets).sum((1, 2))
    return (1 - (2 * overlap + 1) / (sizes + 1)).sum(), len(targets)


LOSSES = {"heatmap": heatmap_loss, "mask": dice_loss}

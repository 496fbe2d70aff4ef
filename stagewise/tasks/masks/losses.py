"""The loss of a segmentation: cross-entropy and soft Dice, without the ignored pixels."""

import torch
from torch import Tensor

from stagewise.tasks.masks.store import IGNORED

SMOOTH = 20  # pixels, so that a patch without a class has a Dice that can be raised


def dice_and_entropy_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Sum over the patches their mean cross-entropy, and 1 less the foreground's soft Dice.

    `logits` is (patches, classes, height, width), and `labels` (patches, height, width).
    """
    classes = torch.arange(logits.shape[1], device=labels.device)
    one_hot = labels[:, None] == classes[:, None, None]
    labelled = (labels != IGNORED)[:, None]
    log_probabilities = logits.contiguous().log_softmax(1)
    entropy = -(log_probabilities * one_hot).sum((1, 2, 3)) / labelled.sum((1, 2, 3)).clamp(min=1)

    found, true = (log_probabilities.exp() * labelled)[:, 1:], one_hot[:, 1:]
    dice = (2 * (found * true).sum((2, 3)) + SMOOTH) / ((found + true).sum((2, 3)) + SMOOTH)
    return (entropy + 1 - dice.mean(1)).sum()

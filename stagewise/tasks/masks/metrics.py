"""How well two masks overlap: the loss, and Dice and its kin from each class's counts."""

import numpy as np
import torch
from torch import Tensor

from stagewise.core.scores import Counts, Formula, Ratio
from stagewise.io.images.stacks import IGNORED, Labels

SMOOTH = 20  # pixels, so that a patch without a class has a Dice that can be raised
OUTCOMES = "hits", "false_alarms", "misses"
WEIGHTS = {"dice": (2, 1, 1), "iou": (1, 1, 1), "precision": (1, 1, 0), "recall": (1, 0, 1)}


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    """Sum over the patches their mean cross-entropy, and 1 less the foreground's soft Dice."""
    true = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)[:, None, None]
    known, logs = (labels != IGNORED)[:, None], logits.contiguous().log_softmax(1)
    entropy = -(logs * true).sum((1, 2, 3)) / known.sum((1, 2, 3)).clamp(min=1)
    found, true = (logs.exp() * known)[:, 1:], true[:, 1:]
    dice = (2 * (found * true).sum((2, 3)) + SMOOTH) / ((found + true).sum((2, 3)) + SMOOTH)
    return (entropy + 1 - dice.mean(1)).sum()


def outcomes(found: Labels, true: Labels, classes: int, prefix: str = "") -> dict[str, int]:
    parts = found[found == true], found[(found != true) & (true != IGNORED)], true[found != true]
    counts = zip(OUTCOMES, (np.bincount(it, minlength=classes) for it in parts), strict=True)
    return {f"{prefix}{name}_{n}": int(it[n]) for name, it in counts for n in range(classes)}


def of_class(metric: str, number: int, prefix: str = "") -> Ratio:
    below = {f"{prefix}{n}_{number}": it for n, it in zip(OUTCOMES, WEIGHTS[metric], strict=True)}
    return Ratio({f"{prefix}hits_{number}": WEIGHTS[metric][0]}, below, "higher")


def overall(metric: str, classes: int, prefix: str = "") -> Ratio | Formula:
    """Make the foreground's metric: the mean over those of its classes that are there or found."""
    parts = {n: of_class(metric, n, prefix) for n in range(1, classes)}

    def mean(counts: Counts) -> float:
        seen = [n for n in parts if of_class("dice", n, prefix).of(counts) is not None]
        return sum(parts[n].of(counts) or 0 for n in seen) / max(len(seen), 1)

    return parts[1] if classes == 2 else Formula(mean, "higher")

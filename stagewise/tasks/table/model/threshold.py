"""Choosing on validation how sure a model must be to say the positive one of two classes."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from torch import Tensor

from stagewise.tasks.table.dataset.rows import has_rare_class
from stagewise.tasks.table.model.objectives import Classes

Rule = Literal["auto", "accuracy", "f1"]
CANDIDATES = np.round(1 / (1 + np.exp(np.linspace(-9, 9, 361))), 5)  # evenly spaced in log odds


def choose_threshold(
    rule: Rule | float, target: Mapping[str, Any], outputs: Tensor, answers: Tensor
) -> float:
    """Pick the best threshold, and of equally good ones the nearest to one half."""
    if not isinstance(rule, str):
        return rule
    positive = Classes(target).positive
    chances = outputs.double().softmax(dim=1)[:, positive].numpy()
    candidates = CANDIDATES[np.argsort(abs(CANDIDATES - 0.5), kind="stable")]
    is_positive = answers.numpy() == positive
    hits, false_alarms = (
        len(own) - np.sort(own).searchsorted(candidates)
        for own in (chances[is_positive], chances[~is_positive])
    )
    if rule == "f1" or (rule == "auto" and has_rare_class(target["shares"])):
        quality = hits / np.maximum(hits + false_alarms + is_positive.sum(), 1)
    else:
        quality = hits - false_alarms
    return float(candidates[quality.argmax()])

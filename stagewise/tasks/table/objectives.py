"""The loss and the metrics of classes and of numbers, from counts that add up."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from stagewise.core.scores import Counts, Formula, Ratio, mean_of
from stagewise.tasks.table.rows import has_rare_class


class Classes:
    """The objective of a classification. `threshold` is on the positive one of two classes."""

    def __init__(self, target: Mapping[str, Any], threshold: float = 0.5) -> None:
        self.outputs, self.constant = len(target["classes"]), torch.tensor(target["shares"]).log()
        self.threshold, self.positive = threshold, None
        if self.outputs == 2:
            self.positive = target.get("positive", int(self.constant[1] <= self.constant[0]))

    def decide(self, outputs: Tensor) -> Tensor:
        if self.positive is None or self.threshold == 0.5:  # where a tie goes to the first class
            return outputs.argmax(dim=1)
        is_positive = outputs.softmax(dim=1)[:, self.positive] >= self.threshold
        return torch.where(is_positive, self.positive, 1 - self.positive)

    def loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        """Sum the cross-entropy. torch's own is not promised to be repeatable on a GPU."""
        return -outputs.log_softmax(dim=1).gather(1, answers.long()[:, None]).sum()

    def count(self, outputs: Tensor, answers: Tensor) -> Counts:
        pairs = answers.long() * self.outputs + self.decide(outputs)
        confusion = np.bincount(pairs.numpy(), minlength=self.outputs**2).reshape(self.outputs, -1)
        return {"right": int(confusion.trace()), "confusion": confusion}  # [true, predicted]

    def metrics(self, prefix: str) -> dict[str, Ratio | Formula]:
        return {
            "accuracy": mean_of(f"{prefix}right", "higher"),
            "macro_f1": Formula(partial(_macro_f1, f"{prefix}confusion"), "higher"),
            "log_loss": mean_of(f"{prefix}loss_sum", "lower"),
        }


def _macro_f1(key: str, counts: Counts) -> float:
    """Average F1 over the classes that occur or are predicted, as scikit-learn does."""
    confusion = counts[key]
    sizes = confusion.sum(axis=0) + confusion.sum(axis=1)
    per_class = 2 * confusion.diagonal() / np.maximum(sizes, 1)
    return float(per_class.sum() / max((sizes > 0).sum(), 1))


class Numbers:
    """The objective of a regression. Outputs and answers are scaled, so train's mean is 0."""

    def __init__(self, target: Mapping[str, Any]) -> None:
        self.outputs, self.constant, self.scale = 1, torch.zeros(1), target["scale"]

    def loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        return (outputs[:, 0] - answers).square().sum()

    def count(self, outputs: Tensor, answers: Tensor) -> Counts:
        errors = (outputs[:, 0] - answers).double()
        moments = np.array([answers.sum().item(), answers.square().sum().item()])
        return {"absolute": errors.abs().sum().item() * self.scale, "moments": moments}

    def metrics(self, prefix: str) -> dict[str, Ratio | Formula]:
        return {
            "rmse": Formula(partial(self._rmse, prefix), "lower"),
            "mae": mean_of(f"{prefix}absolute", "lower"),
            "r2": Formula(partial(_r2, prefix), "higher"),
        }

    def _rmse(self, prefix: str, counts: Counts) -> float:
        mean = max(counts[f"{prefix}loss_sum"], 0) / max(counts["loss_count"], 1)
        return math.sqrt(mean) * self.scale


def _r2(prefix: str, counts: Counts) -> float:
    total, squares = counts[f"{prefix}moments"]
    spread = squares - total**2 / max(counts["loss_count"], 1)
    return float(1 - counts[f"{prefix}loss_sum"] / spread) if spread > 1e-9 else 0.0


Objective = Classes | Numbers


def objective_of(target: Mapping[str, Any], threshold: float = 0.5) -> Objective:
    return Classes(target, threshold) if "classes" in target else Numbers(target)


def counts_of(objective: Objective, outputs: Tensor, answers: Tensor) -> Counts:
    """Count all that the objective's metrics need, in float64 on the CPU."""
    outputs, answers = outputs.cpu().double(), answers.cpu().double()
    loss = {"loss_sum": objective.loss(outputs, answers).item(), "loss_count": len(answers)}
    return {**loss, **objective.count(outputs, answers)}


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

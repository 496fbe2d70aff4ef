"""What has happened in a run so far. With the weights and the optimizer, it is a checkpoint."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from stagewise.core.console import UserError

Row = dict[str, Any]


class DivergedError(UserError):
    """The loss is not finite, which other parameters may mend."""


@dataclass
class TrainState:
    """A run's history, in plain values and tensors. Only `seconds` differs between the ranks."""

    lr: float
    step: int = 0
    seconds: float = 0.0
    out_of_time: bool = False  # by train.max_time, or because a callback says so
    last_count: float = 0.0  # what the last step's loss was divided by
    bad_steps: int = 0  # in a row, with a loss that was not finite
    # The loss and its count since the last row of each curve.
    sums: dict[str, list[float]] = field(default_factory=dict)
    epochs: list[Row] = field(default_factory=list)  # a row per validation
    steps: list[Row] = field(default_factory=list)  # a row every few steps
    best: list[tuple[Row, dict[str, Tensor]]] = field(default_factory=list)  # the best first

    def add_loss(self, total: float, count: float) -> None:
        for curve in ("epochs", "steps"):
            before = self.sums.get(curve, [0.0, 0.0])
            self.sums[curve] = [before[0] + total, before[1] + count]

    def take_mean_loss(self, curve: str) -> float:
        total, count = self.sums.pop(curve, [0.0, 0.0])
        return total / count if count else math.nan

    @property
    def validated(self) -> bool:
        return bool(self.epochs) and self.epochs[-1]["step"] == self.step


@dataclass(frozen=True)
class Monitor:
    """A validation metric, and which way is better."""

    name: str
    maximise: bool

    def cost(self, row: Row) -> float:
        """Score a validation so that lower is better, and undefined is worst."""
        value = row[self.name]
        return (-value if self.maximise else value) if math.isfinite(value) else math.inf

    def validations_without_gain(self, rows: list[Row], least_gain: float) -> int:
        best, waited = math.inf, 0
        for cost in map(self.cost, rows):
            best, waited = (cost, 0) if cost < best - least_gain else (best, waited + 1)
        return waited

    def rank(self, record: TrainState, model: nn.Module, keep: int) -> None:
        """Put the weights of the latest validation among the best, if they belong there."""
        row = record.epochs[-1]
        place = sum(self.cost(other) <= self.cost(row) for other, _ in record.best)
        if place < keep and self.cost(row) < math.inf:
            weights = {name: it.to("cpu", copy=True) for name, it in model.state_dict().items()}
            record.best.insert(place, (row, weights))
            del record.best[keep:]

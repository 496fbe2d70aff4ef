"""A task's model and loss as a LightningModule."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from stages.engine.options import Train
from stages.engine.sampling import dropout_seed
from stages.engine.task import Task


@dataclass(frozen=True)
class Epoch:
    """A row of the loss curves."""

    epoch: int
    step: int
    train_loss: float
    valid_loss: float
    lr: float


class _Mean:
    def __init__(self) -> None:
        self.total: Tensor | float = 0.0
        self.count = 0.0

    def add(self, total: Tensor, count: float) -> None:
        self.total, self.count = self.total + total.detach().double(), self.count + count

    def value(self) -> float:
        return float(self.total) / self.count if self.count else math.nan


def learning_rate(step: int, steps: int, options: Train) -> float:
    """The rate at `step`, counted from 0, of `steps`."""
    rising = math.floor(options.warmup * steps)
    if step < rising:
        return options.lr * (step + 1) / (rising + 1)
    if options.schedule == "constant":
        return options.lr
    return options.lr * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


class Training(LightningModule):
    def __init__(self, task: Task, model: nn.Module, options: Train, seed: int, steps: int) -> None:
        super().__init__()
        self.task, self.model, self.options, self.seed, self.steps = (
            task,
            model,
            options,
            seed,
            steps,
        )
        self.history: list[Epoch] = []
        self.train_loss, self.valid_loss = _Mean(), _Mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        weights = list(self.model.parameters())
        groups: list[dict[str, Any]] = [
            {"params": [w for w in weights if w.ndim > 1]},
            {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
        ]
        # Not fused: Lightning refuses to clip a fused optimizer's gradients in 16 bits.
        return torch.optim.AdamW(
            groups, self.options.lr, weight_decay=self.options.weight_decay, foreach=True
        )

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Both follow from the step, so neither has state that a checkpoint would have to hold.
        torch.manual_seed(dropout_seed(self.seed, self.global_step, self.global_rank))
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = learning_rate(self.global_step, self.steps, self.options)

    def training_step(self, batch: Any) -> Tensor:
        total, count = self.task.loss(self.model, batch)
        self.train_loss.add(total, count)
        return total / count

    def on_train_batch_end(self, outputs: object, batch: Any, batch_idx: int) -> None:
        # Unlike Lightning's max_steps, this validates the last weights too.
        if self.global_step >= self.steps:
            self.trainer.should_stop = True

    def validation_step(self, batch: Any) -> None:
        self.valid_loss.add(*self.task.loss(self.model, batch))

    def on_validation_epoch_end(self) -> None:
        losses = self.train_loss.value(), self.valid_loss.value()
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.history.append(Epoch(len(self.history) + 1, self.global_step, *losses, rate))
        self.log("valid_loss", self.history[-1].valid_loss)
        self.train_loss, self.valid_loss = _Mean(), _Mean()

"""What watches training: the keeper of the best weights, and the progress bar."""

import copy
import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stages.console import progress_bar
from stages.engine.module import Epoch, Training

STEPS_BETWEEN_UPDATES = 10  # reading the loss makes a GPU wait


class KeepBest(Callback):
    def __init__(self, training: Training) -> None:
        self.training = training
        self.epoch: Epoch | None = None
        self.weights: dict[str, Any] = {}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        latest = self.training.history[-1]
        if latest.valid_loss < (self.epoch.valid_loss if self.epoch else math.inf):
            self.epoch, self.weights = latest, copy.deepcopy(self.training.model.state_dict())


class Progress(Callback):
    def __init__(self, training: Training) -> None:
        self.training = training
        self.bar = progress_bar("train", training.steps, "step")

    def on_train_batch_end(self, trainer: Trainer, *_args: Any) -> None:
        if trainer.global_step % STEPS_BETWEEN_UPDATES == 0:
            shown = {"loss": self.training.train_loss.value()}
            if self.training.history:
                shown["valid_loss"] = self.training.history[-1].valid_loss
            self.bar.set_postfix(shown, refresh=False)
        self.bar.update()

    def on_fit_end(self, *_args: Any) -> None:
        self.bar.close()

    def on_exception(self, *_args: Any) -> None:
        self.bar.close()

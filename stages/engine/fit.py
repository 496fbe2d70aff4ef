"""Training a task's model with Lightning."""

import logging
import math
import signal
import time
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn

from stages.console import UserError, warn
from stages.engine.callbacks import KeepBest, Progress
from stages.engine.module import Epoch, Training
from stages.engine.options import Train
from stages.engine.precision import choose_device, computing
from stages.engine.runtime import Runtime
from stages.engine.sampling import loader
from stages.engine.task import Task


@dataclass(frozen=True)
class Fitted:
    model: nn.Module
    history: list[Epoch]
    kept: Epoch  # whose weights the model has
    samples_per_second: float


class _SixteenBits(MixedPrecision):
    """Lightning's own `16-mixed` turns into bfloat16 on a CPU."""

    def __init__(self, dtype: str, device: torch.device) -> None:
        if dtype == "float16":
            super().__init__("16-mixed", device.type, torch.amp.GradScaler(device.type))
        else:
            super().__init__("bf16-mixed", device.type)
        self._computing = dtype, device

    def forward_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return computing(*self._computing)


def fit(task: Task, options: Train, dtype: str, runtime: Runtime, seed: int) -> Fitted:
    samples = task.dataset("train")
    train = loader(samples, task.collate, options.batch_size, seed, runtime.workers)
    valid = loader(task.dataset("valid"), task.collate, options.batch_size, None, runtime.workers)
    steps = options.max_epochs * len(train)
    torch.manual_seed(seed)
    model = task.build_model()
    training = Training(task, model, options, seed, min(steps, options.max_steps or steps))
    best = KeepBest(training)

    started = time.perf_counter()
    with warnings.catch_warnings():
        _quieten_lightning()
        trainer = _trainer(training, best, dtype, runtime)
        try:
            trainer.fit(training, train, valid)
        except SIGTERMException:  # which would exit 0, and DVC would record the stage as done
            raise SystemExit(128 + signal.SIGTERM) from None
    seconds = time.perf_counter() - started

    kept = last = training.history[-1]
    if options.load_best and best.epoch:
        kept = best.epoch
        model.load_state_dict(best.weights)
    if not math.isfinite(last.valid_loss):
        trouble = f"valid_loss was {last.valid_loss} after step {last.step}; try a lower train.lr"
        if kept is last:
            raise UserError(f"training diverged: {trouble}")
        warn(trouble)
    epochs, rest = divmod(last.step, len(train))
    seen = epochs * len(samples) + rest * options.batch_size
    return Fitted(model, training.history, kept, seen / seconds)


def _trainer(training: Training, best: KeepBest, dtype: str, runtime: Runtime) -> Trainer:
    options, device = training.options, choose_device(runtime.accelerator)
    callbacks: list[Callback] = [best]
    if options.early_stopping:
        patience, min_delta = options.early_stopping_patience, options.early_stopping_min_delta
        callbacks.append(EarlyStopping(options.early_stopping, min_delta, patience))
    if runtime.progress:
        callbacks.append(Progress(training))
    precision = [] if dtype == "float32" else [_SixteenBits(dtype, device)]
    return Trainer(
        accelerator=device.type,
        devices=1,
        # One process, even inside a SLURM job that has more tasks.
        plugins=[LightningEnvironment(), *precision],
        max_epochs=options.max_epochs,
        gradient_clip_val=options.gradient_clip_val,
        callbacks=callbacks,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )


def _quieten_lightning() -> None:
    """Its tips are about Trainer arguments, which are not what our users set."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")

"""The rate of the project's model with no trainer, and with Lightning alone. Run it in a project.

The bare loop stays on one batch that is on the device already. Lightning adds only the clipping.
Both have the stage's optimizer, precision and allocator, and the faster of one thread and all.
"""

import json
import logging
import time
import warnings
from collections.abc import Callable
from typing import Any

import stagewise  # noqa: F401  # isort: skip  # which must come before torch

import numpy as np
import torch
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from stagewise.training.devices import choose_devices, keep_freed_memory, peak_memory_mb
from stagewise.training.job import Job, load_job
from stagewise.training.optimizers import build_optimizer
from stagewise.training.precision import computing, using
from stagewise.training.sampling import Batches, Draw

LOOP_SECONDS = 4
BATCHES = 16  # a task's batches may differ in size, so a loop stays on each in turn


class Bare(LightningModule):
    def __init__(self, job: Job, device: torch.device) -> None:
        super().__init__()
        self.job, self.model, self.place = job, job.new_model().to(device), device

    def configure_optimizers(self) -> torch.optim.AdamW:
        return build_optimizer(self.model, self.job.options, self.place)

    def training_step(self, batch: Any) -> Tensor:
        with computing(self.job.dtype, self.place):
            total, count = self.job.task.loss(self.model, batch)
        return total / count

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.clip_gradients(optimizer, self.job.options.gradient_clip_val)

    def in_torch(self, batches: list[Any]) -> None:
        optimizer = self.configure_optimizers()
        optimizer._step_supports_amp_scaling = self.job.options.optimizer == "adamw"
        scaler = torch.amp.GradScaler(self.place.type, enabled=self.job.dtype == "float16")
        for batch in batches:
            optimizer.zero_grad()
            scaler.scale(self.training_step(batch)).backward()
            scaler.step(optimizer)
            scaler.update()
        next(self.parameters()).cpu()  # waits for a GPU

    def in_lightning(self, batches: list[Any]) -> None:
        trainer = Trainer(accelerator=self.place.type, devices=1, max_epochs=1, barebones=True)
        trainer.fit(self, iter(batches))


def rates(job: Job, device: torch.device) -> dict[str, float]:
    """Measure samples per second, and the bare loop's peak memory."""
    samples, size = Batches.of(job.task, "train"), job.options.batch_size
    rng = np.random.default_rng(0)
    draws = (Draw((0,), rng.choice(len(samples), size).tolist()) for _ in range(BATCHES))
    batches = move_data_to_device([*map(samples.batch, draws)], device)
    bare = Bare(job, device)

    def seconds(loop: Callable[[list[Any]], None], steps_each: int, threads: int) -> float:
        torch.set_num_threads(threads)
        started = time.perf_counter()
        loop([batch for batch in batches for _ in range(steps_each)])
        return time.perf_counter() - started

    choices = [torch.get_num_threads(), 1]
    once, threads = min((seconds(bare.in_torch, 1, count), count) for count in 3 * choices)
    steps_each = 1 + int(LOOP_SECONDS / once)
    total = BATCHES * size * steps_each
    return {
        "bare": total / seconds(bare.in_torch, steps_each, threads),
        "memory": peak_memory_mb(device),
        "lightning": total / seconds(bare.in_lightning, steps_each, threads),
    }


def main() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    keep_freed_memory()
    job = load_job()
    device = choose_devices(job.runtime)[0]
    with using(job.kernels, job.dtype, device):
        print(json.dumps(rates(job, device)))


if __name__ == "__main__":
    main()

"""Each task's train stage, against a bare torch loop on the same model with one batch in memory.

The stage also reads, augments, clips, logs, validates and saves. Its limit is Lightning with
nothing of that but the clipping. All three use the fused AdamW, and keep freed memory.
"""

import contextlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from benchmarks.measuring import ROUNDS, change, default_project, middle, scratch, trained
from stages.engine.distributed.memory import keep_freed_memory
from stages.engine.distributed.world import World
from stages.engine.training.job import Job, load_job
from stages.engine.training.optimizers import build_optimizer
from stages.engine.training.sampling import Batches, Draw
from stages.engine.training.trainer import build_trainer, run_trainer

# The share of one epoch, for training and validation alike. Null is the whole default training.
SHARES = {"xpoint": 0.5, "tags": None, "particles": 0.3, "table": None}
LOOP_SECONDS = 4
BATCHES = 16  # a task's batches may differ in size, so a loop stays on each in turn


class Bare(LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.model = job, job.new_model()

    def configure_optimizers(self) -> torch.optim.AdamW:
        return build_optimizer(self.model, self.job.options, torch.device("cpu"))

    def training_step(self, batch: Any) -> Tensor:
        total, count = self.job.task.loss(self.model, batch)
        return total / count

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.clip_gradients(optimizer, self.job.options.gradient_clip_val)

    def in_torch(self, batches: list[Any]) -> None:
        optimizer = self.configure_optimizers()
        for batch in batches:
            optimizer.zero_grad()
            self.training_step(batch).backward()
            optimizer.step()

    def in_lightning(self, batches: list[Any]) -> None:
        trainer = build_trainer(self.job.options, World([torch.device("cpu")]), [])
        run_trainer(trainer, self, iter(batches))


def loop_rates(root: Path) -> list[float]:
    """Samples per second, in torch alone and in Lightning."""
    with contextlib.chdir(root):
        job = load_job()
        bare, samples = Bare(job), job.task.dataset("train")
        order = torch.randperm(len(samples))[: BATCHES * job.options.batch_size].view(BATCHES, -1)
        batches = [
            Batches(samples, job.task.collate).batch(Draw((0,), it)) for it in order.tolist()
        ]

    def seconds(loop: Callable[[list[Any]], None], steps_each: int) -> float:
        started = time.perf_counter()
        loop([batch for batch in batches for _ in range(steps_each)])
        return time.perf_counter() - started

    steps_each = 1 + int(LOOP_SECONDS / min(seconds(bare.in_torch, 1) for _ in range(2)))
    loops = bare.in_torch, bare.in_lightning
    return [order.numel() * steps_each / seconds(loop, steps_each) for loop in loops]


def main() -> None:
    keep_freed_memory()
    with scratch() as folder:
        for task in sys.argv[1:] or SHARES:
            root = default_project(folder / task, task)
            change(root, {"runtime.accelerator": "cpu"})
            if share := SHARES[task]:
                limits = {"limit_train_batches": share, "limit_val_batches": share}
                change(root, {"train.max_epochs": 1, "train.trainer_kwargs": limits})
            rates = [
                (trained(root)["samples_per_second"], *loop_rates(root)) for _ in range(ROUNDS)
            ]
            ours = middle([stage / bare for stage, bare, _ in rates], ".0%")
            limit = middle([lightning / bare for _, bare, lightning in rates], ".0%")
            print(
                f"{task}: {rates[-1][0]:,.0f}/s, {ours} of a bare loop; limit {limit}", flush=True
            )


if __name__ == "__main__":
    main()

"""Each task's train stage, against a bare torch loop on the same model with one batch in memory.

The stage also reads, augments, clips, logs and validates. Both use the fused AdamW.
"""

import contextlib
import sys
import time
from pathlib import Path

import torch

from benchmarks.measuring import (
    ROUNDS,
    change,
    default_project,
    middle,
    scratch,
    trained,
)
from stages.engine.run import load_run
from stages.engine.sampling import Batches, Draw

# Epochs, and the share of training and of validation in each: validation keeps its usual weight.
LENGTHS = {"xpoint": (1, 0.4), "tags": (2, 1.0), "particles": (1, 0.2), "table": (20, 1.0)}
BARE_SECONDS = 8
BATCHES = 16  # a task's batches may differ in size, so the loop stays on each in turn


def bare_rate(root: Path) -> float:
    with contextlib.chdir(root):
        job = load_run()
        model, samples = job.new_model(), job.task.dataset("train")
        order = torch.randperm(len(samples))[: BATCHES * job.options.batch_size].view(BATCHES, -1)
        batches = [Batches(samples, job.task.collate)[Draw((0,), it)][0] for it in order.tolist()]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def seconds(steps_each: int) -> float:
        started = time.perf_counter()
        for batch in batches:
            for _ in range(steps_each):
                total, count = job.task.loss(model, batch)
                optimizer.zero_grad()
                (total / count).backward()
                optimizer.step()
        return time.perf_counter() - started

    steps_each = 1 + int(BARE_SECONDS / seconds(1))
    return order.numel() * steps_each / seconds(steps_each)


def main() -> None:
    with scratch() as folder:
        for task in sys.argv[1:] or LENGTHS:
            root = default_project(folder / task, task)
            epochs, share = LENGTHS[task]
            limits = {"limit_train_batches": share, "limit_val_batches": share}
            change(root, {"train.max_epochs": epochs, "train.trainer_kwargs": limits})
            rates = [(trained(root)["samples_per_second"], bare_rate(root)) for _ in range(ROUNDS)]
            shares = middle([ours / bare for ours, bare in rates], ".0%")
            print(f"{task}: {rates[-1][0]:,.0f} samples/s, {shares} of a bare loop", flush=True)


if __name__ == "__main__":
    main()

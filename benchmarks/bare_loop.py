"""The rate of the project's model with no trainer, and that of its loader. Run it in a project.

The bare loop stays on batches that are on the device already. It has the stage's optimizer,
precision and allocator, and on a CPU is timed on one thread and on all.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import stagewise  # noqa: F401  # isort: skip  # which must come before torch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stagewise.core.memory import keep_freed_memory
from stagewise.training.devices import choose_devices, peak_memory_mb
from stagewise.training.job import Job, load_job
from stagewise.training.muon import build_optimizer
from stagewise.training.precision import computing, using
from stagewise.training.sampling import Batches, Draw, to_device

LOOP_SECONDS = 3
BATCHES = 16  # a task's batches may differ in size, so a loop takes these in turn


class Bare:
    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device, self.model = job, device, job.new_model().to(device)
        self.optimizer = build_optimizer(self.model, job.options, device, job.dtype)
        self.scaler = torch.amp.GradScaler(device.type, enabled=job.dtype == "float16")
        self.forward: Any = torch.compile(self.model) if job.options.compile else self.model

    def passes(self, batch: Any) -> None:
        self.optimizer.zero_grad()
        with computing(self.job.dtype, self.device):
            total, count = self.job.task.loss(self.forward, batch)
        self.scaler.scale(total / count).backward()

    def update(self) -> None:
        self.scaler.unscale_(self.optimizer)
        self.optimizer.step()
        self.scaler.update()

    def loop(self, batches: list[Any]) -> None:
        for place, batch in enumerate(batches):
            self.job.task.trained_share = place / len(batches)  # on which a loss may depend
            self.passes(batch)
            self.update()
        next(self.model.parameters()).cpu()  # waits for a GPU


class Operations(TorchDispatchMode):
    """Counts the operations that compute, and so not those that only make a view."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = Counter[str]()

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func.namespace == "aten":
            self.counts[func.name()] += 1
        return func(*args, **(kwargs or {}))


def operations(work: Callable[[], None]) -> int:
    with Operations() as mode:
        work()
    return mode.counts.total()


def per_second(work: Callable[[], object]) -> float:
    work()  # to warm up
    started, rounds = time.perf_counter(), 0
    while time.perf_counter() - started < LOOP_SECONDS:
        work()
        rounds += 1
    return rounds / (time.perf_counter() - started)


def figures(job: Job, device: torch.device) -> dict[str, float]:
    """Measure samples per second, peak memory, and the operations in a step."""
    samples, size = Batches.of(job.task, "train"), job.options.batch_size
    rng, threads = np.random.default_rng(0), torch.get_num_threads()

    def made(source: Batches) -> list[Any]:
        draws = (Draw((0,), rng.choice(len(samples), size).tolist()) for _ in range(BATCHES))
        return [*map(source.batch, draws)]

    batches, bare = to_device(made(samples), device), Bare(job, device)
    on_all = BATCHES * size * per_second(lambda: bare.loop(batches))
    torch.set_num_threads(1)
    on_one = on_all
    if threads > 1 and device.type == "cpu":
        on_one = BATCHES * size * per_second(lambda: bare.loop(batches))
    bare.forward, job.task.trained_share = bare.model, 0
    return {
        "bare": max(on_all, on_one),
        "one_thread": on_one,
        "memory": peak_memory_mb(device),
        "worker": BATCHES * size * per_second(lambda: made(replace(samples, defers=True))),
        "passes": operations(lambda: bare.passes(batches[0])),
        "optimizer": operations(bare.update),
    }


def main() -> None:
    keep_freed_memory()
    job = load_job()
    device = choose_devices(job.runtime)[0]
    with using(job.kernels, job.dtype, device):
        print(json.dumps(figures(job, device)))


if __name__ == "__main__":
    main()

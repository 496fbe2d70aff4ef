"""A task that trains in a moment, copied into projects as stages/toy/task.py.

Variables of the environment make it report what it sees and bring signals down on itself, without
changing the parameters, data or code by which a run finds its checkpoints.
"""

import json
import os
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from stagewise.core.params import Section
from stagewise.core.scores import LOSS, Evaluation, Ratio
from stagewise.core.task import Task

RANK = os.environ.get("RANK") or os.environ.get("SLURM_PROCID", "0")  # read before it is a rank
CALLS = Counter()


def trip(moment):
    """TOY_TRIP is MOMENT:COUNT:SIGNAL:RANK. The moment `clock` counts milliseconds of training."""
    CALLS[moment] += 1
    when, count, name, rank = os.environ.get("TOY_TRIP", ":::").split(":")
    if rank == RANK and when == "clock" and moment == "train" and CALLS[moment] == 1:
        timer = threading.Timer(int(count) / 1000, os.kill, (os.getpid(), signal.Signals[name]))
        timer.daemon = True
        timer.start()
    elif rank == RANK and when == moment and CALLS[moment] == int(count):
        if name == "RAISE":
            raise ValueError("tripped")
        os.kill(os.getpid(), signal.Signals[name])
    elif "TOY_STUCK" in os.environ and when == moment and CALLS[moment] == int(count):
        time.sleep(3600)  # deaf to the other rank and to signals, as NCCL is


def tripping_fsync(descriptor, fsync=os.fsync):
    trip("save")
    fsync(descriptor)


def report(name, value):
    if folder := os.environ.get("TOY_REPORTS"):
        with Path(folder, f"{name}.{RANK}").open("a") as stream:
            print(json.dumps(value), file=stream)


def report_gradient(optimizer, *_):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    gradients = [weight.grad.ravel() for weight in weights if weight.grad is not None]
    report("gradients", torch.cat(gradients).tolist())


os.fsync = tripping_fsync
register_optimizer_step_post_hook(report_gradient)


class Curve:
    """Samples weigh 1, 2 or 3, so that a mean of means would show."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def sample(self, index, rng):
        x = rng.standard_normal(3, dtype=np.float32)
        return x, np.sin(x).sum(), np.float32(1 + index % 3), index


class Shape(Section):
    stochastic: bool = True
    test_units: int = 5
    own_optimizer: bool = False


class Toy(Task):
    Settings = Shape
    sources = ("toy/task.py",)

    def dataset(self, split):
        return Curve(int(Path("samples.txt").read_text()) if split == "train" else 31)

    def build_model(self):
        # Normalising over (batch, 4 channels, 4 places) works for a batch of one too.
        noise = [nn.Unflatten(1, (4, 4)), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Flatten()]
        middle = noise if self.settings.stochastic else []
        model = nn.Sequential(nn.Linear(3, 16), *middle, nn.Tanh(), nn.Linear(16, 1))
        model.spare = nn.Parameter(torch.ones(1, 1))  # which no loss uses
        return model

    def optimizer(self, model):
        if self.settings.own_optimizer:
            return torch.optim.RMSprop(model.parameters(), self.train_settings.lr, momentum=0.5)
        return None

    def scheduler(self, optimizer, steps):
        if self.settings.own_optimizer:  # its threshold makes it halve the rate every second epoch
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 1, 0.99)
        return None

    def loss(self, model, batch):
        x, y, weights, indices = batch
        trip("train" if model.training else "valid")
        if model.training:
            report("samples", dict(zip(indices.tolist(), x[:, 0].tolist(), strict=True)))
            report("pids", [os.getpid(), torch.get_num_threads()])
            time.sleep(float(os.environ.get("TOY_PAUSE", 0)))
        return (weights * (model(x)[:, 0].float() - y).square()).sum(), weights.sum().item()

    def calibrate(self, model):
        self.facts["calibrated"] = True

    def evaluation(self, model):
        return ToyEvaluation(self, model)


class ToyEvaluation(Evaluation):
    def __init__(self, task, model):
        self.task, self.model = task, model
        self.metrics = {"loss": LOSS, "units": Ratio({"units": 1}, {"first": 1}, "higher")}
        self.headline, self.fingerprint, self.chosen = ["loss"], "toy", {}
        self.units = [str(unit) for unit in range(task.settings.test_units)]
        self.samples = len(self.units)

    def score(self, unit):
        rng = np.random.default_rng(int(unit))
        batch = self.task.collate([Curve(9).sample(n, rng) for n in range(int(unit) + 1)])
        return {**self.task.validate(self.model, batch), "units": 1, "first": int(unit == "0")}

    def draw(self, totals, folder):
        (folder / "total.txt").write_text(str(totals["loss_count"]))


TASK = Toy

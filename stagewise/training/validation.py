"""Validation: scoring its samples across the ranks, each once, and ranking its results."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

from torch import nn

from stagewise.core.console import UserError
from stagewise.core.scores import LOSS, Formula, Ratio
from stagewise.core.task import Task
from stagewise.training.checkpoints import Row, TrainState
from stagewise.training.job import Job
from stagewise.training.options import Train
from stagewise.training.precision import inferring
from stagewise.training.ranks import World
from stagewise.training.sampling import Drawn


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
            if cost < best - least_gain:
                best, waited = cost, 0
            else:
                waited += 1
        return waited

    def rank(self, state: TrainState, model: nn.Module, keep: int) -> None:
        """Put the weights of the latest validation among the best, if they belong there."""
        row = state.epochs[-1]
        place = sum(self.cost(other) <= self.cost(row) for other, _ in state.best)
        if place < keep and self.cost(row) < math.inf:
            weights = model.state_dict()
            copies = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}
            state.best.insert(place, (row, copies))
            del state.best[keep:]


def valid_metrics(task: Task) -> Mapping[str, Ratio | Formula]:
    return {"valid_loss": LOSS, **task.valid_metrics}


def monitor(task: Task, options: Train, key: str) -> Monitor | None:
    """Find what `train.early_stopping` or `train.checkpoints` watches."""
    name, mode = getattr(options, key), getattr(options, f"{key}_mode")
    known = valid_metrics(task)
    if name is None:
        return None
    if name not in known:
        choices = ", ".join(known)
        raise UserError(f"params.yaml: train.{key} cannot be {name!r}: choose from {choices}")
    return Monitor(name, known[name].better == "higher" if mode == "auto" else mode == "max")


def validate(
    job: Job,
    model: nn.Module,
    batches: Iterable[list[Drawn]],
    world: World,
    interrupted: Callable[[], object],
) -> dict[str, float] | None:
    """Compute the metrics of batches on the device, or return None if any rank was interrupted."""
    world.share_buffers(model)
    counted_here: Counter[str] = Counter()
    with inferring(model, job.dtype, world.device):
        for batch, _ in chain.from_iterable(batches):
            if interrupted():
                break
            counted_here.update(job.task.validate(model, batch))
    model.train()
    totals: Counter[str] = Counter()
    for counts in world.gather(None if interrupted() else counted_here):
        if counts is None:
            return None
        totals.update(counts)
    values = {name: metric.of(totals) for name, metric in valid_metrics(job.task).items()}
    return {name: math.nan if value is None else value for name, value in values.items()}

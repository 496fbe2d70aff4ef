"""Scoring the validation samples across the ranks, each once."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

from lightning.fabric.utilities.apply_func import move_data_to_device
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


def valid_metrics(task: Task) -> Mapping[str, Ratio | Formula]:
    return {"valid_loss": LOSS, **task.valid_metrics}


def monitor(task: Task, options: Train, key: str) -> Monitor | None:
    """Find what `train.early_stopping` or `train.checkpoints` watches."""
    name, mode, known = getattr(options, key), getattr(options, f"{key}_mode"), valid_metrics(task)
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
    """Compute the validation metrics, or return None if any rank was interrupted."""
    world.share_buffers(model)
    own: Counter[str] = Counter()
    with inferring(model, job.dtype, world.device):
        for batch, _ in chain.from_iterable(batches):
            if interrupted():
                break
            own.update(job.task.validate(model, move_data_to_device(batch, world.device)))
    model.train()
    totals: Counter[str] = Counter()
    for counts in world.gather(None if interrupted() else own):
        if counts is None:
            return None
        totals.update(counts)
    values = {name: metric.of(totals) for name, metric in valid_metrics(job.task).items()}
    return {name: math.nan if value is None else value for name, value in values.items()}

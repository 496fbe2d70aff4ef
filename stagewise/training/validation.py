"""Scoring the validation samples across the ranks, each once."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import chain

from lightning.fabric.utilities.apply_func import move_data_to_device
from torch import nn

from stagewise.core.console import UserError
from stagewise.core.scores import LOSS, Formula, Ratio
from stagewise.core.task import Task
from stagewise.training.distributed.precision import inferring
from stagewise.training.distributed.world import World
from stagewise.training.job import Job
from stagewise.training.options import Train
from stagewise.training.sampling import Drawn
from stagewise.training.state import Monitor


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

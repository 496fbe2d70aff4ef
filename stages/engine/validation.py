"""Scoring the validation samples across the ranks, each once."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from lightning.fabric.utilities.apply_func import move_data_to_device
from torch import nn

from stages.console import UserError
from stages.engine.options import Train
from stages.engine.precision import inferring
from stages.engine.record import Monitor
from stages.engine.sampling import Drawn
from stages.engine.scores import LOSS, Formula, Ratio
from stages.engine.task import Task
from stages.engine.world import World


def valid_metrics(task: Task) -> Mapping[str, Ratio | Formula]:
    return {"valid_loss": LOSS, **task.valid_metrics}


def monitor(task: Task, options: Train, key: str) -> Monitor | None:
    """What `train.early_stopping` or `train.checkpoints` watches."""
    name, mode, known = getattr(options, key), getattr(options, f"{key}_mode"), valid_metrics(task)
    if name is None:
        return None
    if name not in known:
        raise UserError(
            f"params.yaml: train.{key} cannot be {name!r}: choose from {', '.join(known)}"
        )
    return Monitor(name, known[name].better == "higher" if mode == "auto" else mode == "max")


def validate(
    task: Task,
    model: nn.Module,
    batches: Iterable[Drawn],
    dtype: str,
    world: World,
    interrupted: Callable[[], object],
) -> dict[str, float] | None:
    """The metrics, or None if any rank was interrupted."""
    world.share_buffers(model)
    own: Counter[str] = Counter()
    with inferring(model, dtype, world.device):
        for batch, _ in batches:
            if interrupted():
                break
            own.update(task.validate(model, move_data_to_device(batch, world.device)))
    model.train()
    totals: Counter[str] = Counter()
    for counts in world.gather(None if interrupted() else own):
        if counts is None:
            return None
        totals.update(counts)
    values = {name: metric.of(totals) for name, metric in valid_metrics(task).items()}
    return {name: math.nan if value is None else value for name, value in values.items()}

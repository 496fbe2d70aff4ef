"""The trials of a search, one after another in this process."""

import math
import shutil
from collections.abc import Callable, Mapping
from typing import Any

import torch

from stagewise.core.console import UserError, note, say
from stagewise.core.dvc_yaml import flat
from stagewise.training.checkpoints import Checkpoints, DivergedError, Row, TrainState
from stagewise.training.job import Job, plain_values
from stagewise.training.loop import fit
from stagewise.training.precision import using
from stagewise.training.ranks import World
from stagewise.training.validation import Monitor
from stagewise.tuning.history import History, Trial
from stagewise.tuning.proposals import Proposal
from stagewise.tuning.space import Space

IsPoor = Callable[[int, float], bool]  # takes an epoch, and the best score until then


class _PrunedError(Exception):
    pass


def search(job: Job, world: World, space: Space, history: History, count: int) -> None:
    """Add trials to the history until it has `count`. The first has the job's own values."""
    threads, own = torch.get_num_threads(), flat(plain_values(job.sections()), depth=2)
    while (number := len(history.trials)) < count:
        proposal = Proposal(history, space, job.seed)
        if not (values := proposal.values() if number else {key: own[key] for key in space}):
            note("the search ends here, as its trials have covered the space")
            return
        trial, folder = Trial(number, values), history.path.with_name(f"trial_{number}")
        is_poor = proposal.is_poor if number else lambda _epoch, _best: False
        outcome = _train(job, world, trial, history.metric, is_poor, Checkpoints(folder))
        history.add(trial)
        shutil.rmtree(folder, ignore_errors=True)
        torch.set_num_threads(threads)
        say(f"tune: trial {number} ({spelled(values)}): {outcome}")


def spelled(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {it}" for key, it in values.items())


def _train(
    job: Job, world: World, trial: Trial, metric: Monitor, is_poor: IsPoor, saved: Checkpoints
) -> str:
    """Fill in the trial, and return how it ended, in words."""
    seen: list[Row] = []

    def watch(record: TrainState, is_last: bool) -> None:
        trial.seconds = record.seconds
        for row in record.epochs[len(seen) :]:  # several, after a resume
            seen.append(row)
            if math.isfinite(best := min(seen, key=metric.cost)[metric.name]):
                trial.curve.append((row["epoch"], best))
                if is_poor(row["epoch"], best) and not (is_last and row is record.epochs[-1]):
                    raise _PrunedError

    try:
        job = job.varied(trial.values)
    except UserError as error:  # of values that do not go together
        trial.state = "failed"
        return f"failed: {error}"
    try:
        with using(job.kernels, job.dtype, world.device):
            kept = fit(job.with_useful_threads(world), world, saved, watch).kept
        if not math.isfinite(kept[metric.name]):
            raise DivergedError(f"{metric.name} has no value")
    except _PrunedError:
        trial.state, (epoch, trial.score) = "pruned", trial.curve[-1]
        return f"pruned at epoch {epoch}, with {metric.name} {trial.score:.5g}"
    except DivergedError as error:
        trial.state = "failed"
        return f"failed: {str(error).partition('. ')[0]}"
    trial.score = kept[metric.name]
    return f"{metric.name} {trial.score:.5g}"

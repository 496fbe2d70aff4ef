"""The learning-rate finder: raise the rate step by step, and see where the loss falls."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, progress_bar, say
from stagewise.training.adapter import build_trainer, run_trainer
from stagewise.training.checkpoints import TrainState
from stagewise.training.job import Job
from stagewise.training.options import plan_training
from stagewise.training.ranks import World
from stagewise.training.sampling import Batches, TrainingDraws, loader
from stagewise.training.step import Training

LOWEST, HIGHEST, STEPS = 1e-6, 10.0, 140
WINDOW = 9  # steps that the loss is averaged over
BLOWN_UP = 4  # times the loss at the start
MARGIN = 10  # the rate of the lowest loss is already on the edge


@dataclass(frozen=True)
class LRFinder:
    rates: NDArray[np.floating]
    losses: NDArray[np.floating]

    @property
    def smoothed(self) -> NDArray[np.floating]:
        padded = np.pad(self.losses, WINDOW // 2, mode="edge")
        return np.convolve(padded, np.ones(WINDOW) / WINDOW, mode="valid")

    @property
    def suggestion(self) -> float:
        return float(f"{self.rates[self.smoothed.argmin()] / MARGIN:.2g}")


def find_rate(job: Job, world: World) -> LRFinder:
    """Sweep the rate on a model of its own, so that training starts as it would without."""
    unlimited = {"max_epochs": STEPS, "max_steps": STEPS, "fast_dev_run": False, "profiler": None}
    job = replace(job, options=job.options.model_copy(update=unlimited))
    samples, rates = Batches.of(job.task, "train"), np.geomspace(LOWEST, HIGHEST, STEPS)
    losses: list[float] = []
    plan = plan_training(job.options, len(samples))
    draws = TrainingDraws(plan, len(samples), job.seed, world, 0)

    def blew_up(training: Training) -> bool:
        limit = BLOWN_UP * max(losses[:WINDOW]) if len(losses) >= WINDOW else math.inf
        if not math.isfinite(training.loss) or training.loss > limit:
            return True
        losses.append(training.loss)
        bar.update()
        return False

    training = Training(job, job.new_model(), world, TrainState(1.0), rates.item, blew_up)
    with (
        progress_bar("lr-find", STEPS, "step", job.runtime.progress) as bar,
        loader(samples, draws, job.runtime, world) as steps,
    ):
        run_trainer(build_trainer(job.options, world), training, steps)
    if len(losses) < 2 * WINDOW:
        raise UserError("lr-find: the loss blows up at the very lowest rates; look at the data")
    sweep = LRFinder(rates[: len(losses)], np.array(losses))
    say(f"lr-find: the loss is lowest near {sweep.suggestion * MARGIN:g}; use {sweep.suggestion:g}")
    return sweep

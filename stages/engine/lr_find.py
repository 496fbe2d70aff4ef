"""The learning-rate finder: raise the rate step by step, and see where the loss falls."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer
from numpy.typing import NDArray

from stages.console import UserError, progress_bar, say
from stages.engine.module import Training
from stages.engine.plan import plan_training
from stages.engine.record import Record
from stages.engine.run import Run
from stages.engine.sampling import TrainingDraws, loader
from stages.engine.trainer import build_trainer, run_trainer
from stages.engine.world import World
from stages.formats.pictures import save_figure

LOWEST, HIGHEST, STEPS = 1e-6, 10.0, 140
WINDOW = 9  # steps that the loss is averaged over
BLOWN_UP = 4  # times the loss at the start
MARGIN = 10  # the rate of the lowest loss is already on the edge


@dataclass(frozen=True)
class Sweep:
    rates: NDArray[np.floating]
    losses: NDArray[np.floating]

    @property
    def smoothed(self) -> NDArray[np.floating]:
        padded = np.pad(self.losses, WINDOW // 2, mode="edge")
        return np.convolve(padded, np.ones(WINDOW) / WINDOW, mode="valid")

    @property
    def suggestion(self) -> float:
        return float(f"{self.rates[self.smoothed.argmin()] / MARGIN:.2g}")


class _Watch(Callback):
    def __init__(self, training: Training, shown: bool) -> None:
        self.training, self.bar = training, progress_bar("lr-find", STEPS, "step", shown)
        self.losses: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, *_args: Any) -> None:
        if self.training.record.step > len(self.losses) and not trainer.should_stop:
            loss = self.training.loss
            early = self.losses[:WINDOW]
            if not math.isfinite(loss) or (len(early) == WINDOW and loss > BLOWN_UP * max(early)):
                trainer.should_stop = True
            else:
                self.losses.append(loss)
                self.bar.update()


def find_rate(run: Run, world: World) -> Sweep:
    """On a model of its own, so that training starts as it would without."""
    unlimited = {"max_epochs": STEPS, "max_steps": STEPS, "fast_dev_run": False, "profiler": None}
    options = run.options.model_copy(update=unlimited)
    samples = run.task.dataset("train")
    draws = TrainingDraws(plan_training(options, len(samples)), len(samples), run.seed, world, 0)
    rates = np.geomspace(LOWEST, HIGHEST, STEPS)
    training = Training(
        run.task, run.new_model(), options, run.seed, world, Record(1.0), rates.tolist().__getitem__
    )
    watch = _Watch(training, run.runtime.progress)
    with watch.bar:
        batches = loader(samples, run.task.collate, draws, run.runtime.workers)
        run_trainer(build_trainer(options, run.dtype, world, [watch]), training, batches)
    if len(watch.losses) < 2 * WINDOW:
        raise UserError("lr-find: the loss blows up at the very lowest rates; look at the data")
    sweep = Sweep(rates[: len(watch.losses)], np.array(watch.losses))
    say(f"lr-find: the loss is lowest near {sweep.suggestion * MARGIN:g}; use {sweep.suggestion:g}")
    return sweep


def draw_sweep(sweep: Sweep, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and training does not draw

    figure = Figure((6.4, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(sweep.rates, sweep.losses, color="0.75", label="each step")
    axes.semilogx(sweep.rates, sweep.smoothed, label=f"mean of {WINDOW} steps")
    axes.axvline(
        sweep.suggestion, color="C3", linestyle="--", label=f"suggested: {sweep.suggestion:g}"
    )
    axes.set(xlabel="learning rate", ylabel="training loss", title="Learning-rate finder")
    axes.legend()
    save_figure(figure, path)

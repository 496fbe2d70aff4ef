"""What ends each step: logging, validation, a checkpoint, and the decision to stop."""

import math
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import psutil
from lightning.pytorch import Callback
from torch import nn

from stagewise.core.console import progress_bar, say
from stagewise.training.distributed.signals import STOPS, handling_stops
from stagewise.training.distributed.world import World
from stagewise.training.job import Job
from stagewise.training.logging.callbacks import Hooks
from stagewise.training.plan import Plan
from stagewise.training.sampling import Drawn
from stagewise.training.state import DivergedError, TrainState
from stagewise.training.step import Training
from stagewise.training.validation import monitor, validate

MOST_BAD_STEPS = 20
STEP_ROWS = 200
WALLTIME = 75  # the exit status: a temporary failure

Watch = Callable[[TrainState, bool], None]  # gets each step's record, and whether it is the last


@dataclass(eq=False)
class Controller(Callback):
    """The decisions between steps. Every rank takes each alike, from values that they summed."""

    job: Job
    plan: Plan
    world: World
    model: nn.Module
    record: TrainState
    valid: Iterable[list[Drawn]]
    save: Callable[[Training], None]
    watch: Watch
    hooks: Hooks | None  # if the task has callbacks
    exit_status: int = 0  # not 0 once the run is interrupted
    _signal: int = 0
    _saved: float = 0  # when, by the monotonic clock
    _while_training: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        self.stopper, self.ranker = (
            monitor(self.job.task, self.job.options, it) for it in ("early_stopping", "checkpoints")
        )

    def rate(self, step: int) -> float:
        return self.record.lr * self.plan.rate_factor(step)

    def ballot(self) -> list[bool]:
        """Say whether, for this rank, time is up or a signal has come."""
        self._tick()
        limit, walltime = self.job.options.max_time, self.job.runtime.walltime
        is_asked = self.hooks and self.hooks.asks_to_stop
        return [
            bool(is_asked or (limit and self.record.seconds >= limit)),
            bool(walltime and time.time() - self._born >= walltime),
            *(self._signal == stop for stop in STOPS),
        ]

    def after_step(self, training: Training) -> bool:
        """Log, validate and save, as far as each is due. Return whether to stop."""
        record = self.record
        self._log(training)
        self._count_votes(training.votes)
        if self.hooks:
            self._end_step_with_hooks(self.hooks, training.loss)
        elif not self.exit_status and not self.validate_if_due():
            self._vote()
        if record.bad_steps >= (2 if self.finished() else MOST_BAD_STEPS):
            raise DivergedError(
                f"training diverged: the loss has not been finite since step "
                f"{record.step - record.bad_steps + 1}. Lower train.lr, leave float16, or look for "
                "NaN in the data. The last good checkpoint, if there is one, is kept"
            )
        stop = bool(self.exit_status) or self.finished()
        due = time.monotonic() - self._saved >= self.job.runtime.checkpoint_seconds
        # From the last step's checkpoint, Lightning would not start, and the last hooks be lost.
        if (due or stop) and not record.bad_steps and not (self.hooks and self.finished()):
            self._tick()
            self.save(training)
            self._saved = time.monotonic()
        self.watch(record, stop)
        if stop:
            self._vote()  # for a signal that came during the last save
            if self.exit_status:
                cause = f"{_cause(self.exit_status)} at step {record.step:,}"
                say(f"train: stopped by {cause}; run the same command to resume")
            self.world.sum(0)  # a launcher may kill every rank once one has left
        return stop

    def finished(self) -> bool:
        over = self.record.out_of_time or self.record.step == self.plan.steps
        return self.record.validated and (over or self._stalled())

    def validate_if_due(self) -> bool:
        """Validate, if that is due at this step and not done. Return False if interrupted."""
        job, record = self.job, self.record
        if record.validated or not (record.out_of_time or self.plan.validates_after(record.step)):
            return True
        with self.hooks.validating() if self.hooks else nullcontext():
            metrics = validate(job, self.model, self.valid, self.world, self._is_interrupted)
            if metrics is None:
                return False
            place = {"epoch": self.plan.epoch(record.step), "step": record.step}
            loss, rate = record.take_mean_loss("epochs"), self.rate(record.step - 1)
            record.epochs.append({**place, "train_loss": loss, **metrics, "lr": rate})
            if self.ranker:
                self.ranker.rank(record, self.model, job.options.checkpoints_save_top_k)
        return True

    def add_step_row(self, grad_norm: float = math.nan) -> None:
        """Put the mean loss since the last row into the curve by steps."""
        record = self.record
        loss, rate = record.take_mean_loss("steps"), self.rate(record.step - 1)
        record.steps.append({"step": record.step, "loss": loss, "lr": rate, "grad_norm": grad_norm})

    def on_train_start(self, *_args: Any) -> None:
        # Only now, so as to replace Lightning's handler, which would exit 0.
        self._while_training.enter_context(handling_stops(lambda n: setattr(self, "_signal", n)))
        shown, step = self.job.runtime.progress, self.record.step
        bar = progress_bar("train", self.plan.steps, "step", shown, initial=step)
        self._bar = self._while_training.enter_context(bar)
        self._clock = self._saved = time.monotonic()
        self._born = psutil.Process().create_time()

    def on_train_end(self, *_args: Any) -> None:
        self._while_training.close()
        if self.hooks and not self.exit_status:
            self.hooks.fire("on_train_end")
            self.hooks.fire("on_fit_end")

    def on_exception(self, *_args: Any) -> None:
        self._while_training.close()

    def _end_step_with_hooks(self, hooks: Hooks, loss: float) -> None:
        """Fire all that is due, whatever signal has come, so no checkpoint falls between hooks."""
        hooks.end_step(loss)
        self._vote()
        self.validate_if_due()
        if self.record.step % self.plan.steps_per_epoch == 0 or self.finished():
            hooks.fire("on_train_epoch_end")
            self._vote()
            self.validate_if_due()

    def _is_interrupted(self) -> bool:
        return bool(self._signal) and not self.hooks

    def _stalled(self) -> bool:
        record, options = self.record, self.job.options
        if not self.stopper or record.step < options.min_epochs * self.plan.steps_per_epoch:
            return False
        least_gain = options.early_stopping_min_delta
        waited = self.stopper.validations_without_gain(record.epochs, least_gain)
        return waited >= options.early_stopping_patience

    def _log(self, training: Training) -> None:
        record = self.record
        if record.step % math.ceil(self.plan.steps / STEP_ROWS) == 0:
            self.add_step_row(training.grad_norm)
        shown = {"loss": record.steps[-1]["loss"] if record.steps else training.loss}
        if record.epochs:
            shown["valid_loss"] = record.epochs[-1]["valid_loss"]
        self._bar.set_postfix(shown, refresh=False)
        self._bar.update()

    def _tick(self) -> None:
        now = time.monotonic()
        self.record.seconds += now - self._clock
        self._clock = now

    def _vote(self) -> None:
        self._count_votes(self.world.sum(*self.ballot()))

    def _count_votes(self, votes: Sequence[float]) -> None:
        """Take from the sum of the ranks' ballots what holds for all: whatever one of them saw."""
        out_of_time, expired, *signals = votes
        self.record.out_of_time = bool(out_of_time)
        received = [128 + stop for stop, count in zip(STOPS, signals, strict=True) if count]
        self.exit_status = received[0] if received else WALLTIME if expired else 0


def _cause(exit_status: int) -> str:
    return "runtime.walltime" if exit_status == WALLTIME else signal.Signals(exit_status - 128).name

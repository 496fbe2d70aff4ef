"""What happens between two steps: logging, validation, checkpoints, and deciding to stop."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import psutil
from lightning.pytorch import Callback, Trainer

from stages.console import UserError, progress_bar, say
from stages.engine.module import Training
from stages.engine.plan import Plan
from stages.engine.record import Monitor
from stages.engine.runtime import Runtime
from stages.engine.signals import STOPS, handling_stops

MOST_BAD_STEPS = 20
STEP_ROWS = 200
WALLTIME = 75  # the exit status: a temporary failure


@dataclass(eq=False)
class Steering(Callback):
    """Every rank takes each decision alike, from values that they have summed."""

    training: Training
    plan: Plan
    runtime: Runtime
    stopper: Monitor | None
    ranker: Monitor | None
    validate: Callable[[Callable[[], object]], dict[str, float] | None]
    save: Callable[[Trainer], None]

    exit_status: int = 0  # not 0 once the run is interrupted
    _signal: int = 0
    _while_training: ExitStack = field(default_factory=ExitStack)

    def finished(self) -> bool:
        record = self.training.record
        over = record.out_of_time or record.step == self.plan.steps
        return record.validated and (over or self._stalled())

    def _stalled(self) -> bool:
        record, options = self.training.record, self.plan.options
        if not self.stopper or record.step < options.min_epochs * self.plan.steps_per_epoch:
            return False
        least_gain = options.early_stopping_min_delta
        waited = self.stopper.validations_without_gain(record.epochs, least_gain)
        return waited >= options.early_stopping_patience

    def on_train_start(self, *_args: Any) -> None:
        # Only now, so as to replace Lightning's handler, which would exit 0.
        self._while_training.enter_context(handling_stops(lambda n: setattr(self, "_signal", n)))
        shown, step = self.runtime.progress, self.training.record.step
        bar = progress_bar("train", self.plan.steps, "step", shown, initial=step)
        self._bar = self._while_training.enter_context(bar)
        self._clock = self._saved = time.monotonic()
        self._born = psutil.Process().create_time()

    def on_train_end(self, *_args: Any) -> None:
        self._while_training.close()

    def on_exception(self, *_args: Any) -> None:
        self._while_training.close()

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        if (arguments[-1] + 1) % self.plan.options.accumulate_grad_batches:
            return
        record = self.training.record
        self._log_step()
        self._vote()
        if not self.exit_status and not self.catch_up():
            self._vote()
        if record.bad_steps >= (2 if self.finished() else MOST_BAD_STEPS):
            raise UserError(
                f"training diverged: the loss has not been finite since step "
                f"{record.step - record.bad_steps + 1}. Lower train.lr, leave float16, or look for "
                "NaN in the data. The last good checkpoint, if there is one, is kept"
            )
        trainer.should_stop = bool(self.exit_status) or self.finished()
        due = time.monotonic() - self._saved >= self.runtime.checkpoint_seconds
        if (due or trainer.should_stop) and not record.bad_steps:
            self._tick()
            self.save(trainer)
            self._saved = time.monotonic()
        if trainer.should_stop:
            self._vote()  # for a signal that came during the last save
            if self.exit_status:
                cause = _cause(self.exit_status)
                place = f"at step {record.step:,}"
                say(f"train: stopped by {cause} {place}; run the same command to resume")
            self.training.world.sum(0)  # a launcher may kill every rank once one has left

    def catch_up(self) -> bool:
        """Validate, if that is due at this step and not done. False if it was interrupted."""
        record = self.training.record
        if record.validated or not (record.out_of_time or self.plan.validates_after(record.step)):
            return True
        if (metrics := self.validate(lambda: self._signal)) is None:
            return False
        place = {"epoch": self.plan.epoch(record.step), "step": record.step}
        loss, rate = record.take_mean_loss("epochs"), self.training.rate(record.step - 1)
        record.epochs.append({**place, "train_loss": loss, **metrics, "lr": rate})
        if self.ranker:
            self.ranker.rank(record, self.training.model, self.plan.options.checkpoints_save_top_k)
        return True

    def _log_step(self) -> None:
        training, record = self.training, self.training.record
        if record.step % -(-self.plan.steps // STEP_ROWS) == 0:
            loss, rate = record.take_mean_loss("steps"), training.rate(record.step - 1)
            row = {"step": record.step, "loss": loss, "lr": rate, "grad_norm": training.grad_norm}
            record.steps.append(row)
            for logger in training.loggers:
                logger.log_metrics(row, record.step)
        shown = {"loss": record.steps[-1]["loss"] if record.steps else training.loss}
        if record.epochs:
            shown["valid_loss"] = record.epochs[-1]["valid_loss"]
        self._bar.set_postfix(shown, refresh=False)
        self._bar.update()

    def _tick(self) -> None:
        now = time.monotonic()
        self.training.record.seconds += now - self._clock
        self._clock = now

    def _vote(self) -> None:
        """What any rank has seen holds for all."""
        self._tick()
        record = self.training.record
        limit, walltime = self.plan.options.max_time, self.runtime.walltime
        out_of_time, expired, *signals = self.training.world.sum(
            bool(limit and record.seconds >= limit),
            bool(walltime and time.time() - self._born >= walltime),
            *(self._signal == stop for stop in STOPS),
        )
        record.out_of_time = bool(out_of_time)
        received = [128 + stop for stop, votes in zip(STOPS, signals, strict=True) if votes]
        self.exit_status = received[0] if received else WALLTIME if expired else 0


def _cause(exit_status: int) -> str:
    return "runtime.walltime" if exit_status == WALLTIME else signal.Signals(exit_status - 128).name

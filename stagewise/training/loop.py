"""What ends each step: logging, validation, a checkpoint, and the decision to stop."""

import copy
import json
import math
import platform
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers.logger import DummyLogger, Logger
from torch import nn

from stagewise.core.console import UserError, counted, note, progress_bar, say, warn
from stagewise.core.files import transaction, write_text
from stagewise.core.metric_files import TRAINING
from stagewise.training.adapter import (
    PROFILES,
    Hooks,
    build_trainer,
    check_trainer_kwargs,
    run_trainer,
)
from stagewise.training.checkpoints import Checkpoints, DivergedError, Row, TrainState
from stagewise.training.devices import peak_memory_mb
from stagewise.training.job import Job
from stagewise.training.lr_finder import find_rate
from stagewise.training.model_file import MODEL, Trained, save_model, weights_sha256
from stagewise.training.options import Plan, plan_training, validation_samples
from stagewise.training.precision import inferring
from stagewise.training.ranks import STOPS, World, handling_stops
from stagewise.training.sampling import Batches, Drawn, TrainingDraws, fixed_draws, loader
from stagewise.training.step import Training
from stagewise.training.validation import monitor, valid_metrics, validate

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


BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
LEAST_SHARE = 3  # of a batch, in samples, for their statistics


@dataclass(frozen=True)
class Fitted:
    model: nn.Module
    record: TrainState
    kept: Row  # of the epoch whose weights the model has
    samples_per_second: float
    resumed_from_step: int


def fit(
    job: Job,
    world: World,
    checkpoints: Checkpoints | None = None,
    watch: Watch = lambda _record, _is_last: None,
    logger: Logger | None = None,
) -> Fitted:
    """Train to the end, or save a checkpoint and exit.

    Only rank 0 gets the last three arguments. `logger` is for the task's callbacks.
    """
    task, options = job.task, job.options
    check_trainer_kwargs(options)
    samples = Batches.of(task, "train")
    plan, model = plan_training(options, len(samples)), job.new_model()
    state = world.from_first(checkpoints.latest() if checkpoints else None)
    record = TrainState(**state["record"]) if state else TrainState(options.lr)
    start = record.step
    _warn_of_small_batches(model, plan, world)
    hooks = None
    if callbacks := task.callbacks():
        hooks = Hooks(callbacks, plan, record, (state or {}).get("callbacks", {}))
    with _valid_batches(job, plan, samples, world) as valid:
        save = partial(_save, checkpoints, hooks)
        controller = Controller(job, plan, world, model, record, valid, save, watch, hooks)
        between_steps = controller.rate, controller.after_step, controller.ballot
        training = Training(job, model, world, record, *between_steps)
        if state:
            model.load_state_dict(state["weights"])
            training.scaler.load_state_dict(state["scaler"])
            training.optimizer_state = state["optimizer"]
            _announce_resume(start, state["hardware"], job, world)
        elif options.auto_lr_find:
            record.lr = find_rate(job, world).suggestion

        controller.validate_if_due()
        watch(record, controller.finished())
        if not controller.finished():
            draws = TrainingDraws(plan, len(samples), job.seed, world, start)
            trainer = build_trainer(options, world, [controller, *filter(None, [hooks])])
            if hooks:  # some callbacks insist on a logger
                trainer.loggers = [logger or DummyLogger()]
            with loader(samples, draws, job.runtime, world) as steps:
                run_trainer(trainer, training, steps)
    if controller.exit_status:
        raise SystemExit(controller.exit_status)
    if not record.steps or record.steps[-1]["step"] < record.step:  # it ended between two rows
        controller.add_step_row()
    if record.step <= plan.warmup_steps:
        warn(
            f"training ended at step {record.step:,}, within the warm-up of {plan.warmup_steps:,} "
            "steps, so the rate never reached train.lr; lower train.max_epochs, or set "
            "train.max_steps, to what the run has time for"
        )
    kept = _keep(model, record, options.load_best)
    return Fitted(model, record, kept, plan.samples_seen(record.step) / record.seconds, start)


def _warn_of_small_batches(model: nn.Module, plan: Plan, world: World) -> None:
    options, last = plan.options, plan.samples % plan.step_size
    share, synced = options.batch_size // world.size, options.trainer_kwargs.get("sync_batchnorm")
    norms = [it for it in model.modules() if isinstance(it, BATCH_NORMS) and not synced]
    if norms and share < LEAST_SHARE:
        or_sync = ", or set train.trainer_kwargs.sync_batchnorm" * (world.device.type == "cuda")
        warn(
            f"batch normalisation gets only {counted(max(share, 1), 'sample')} on each device, "
            f"which makes it noisy; raise train.batch_size{or_sync if world.size > 1 else ''}"
        )
    elif any(isinstance(it, nn.BatchNorm1d) for it in norms) and (
        0 < last < 2 * world.size * options.accumulate_grad_batches
    ):
        warn(
            f"each epoch's last step has {counted(last, 'sample')}, and BatchNorm1d may refuse a "
            "batch of one; set train.drop_last"
        )


def _valid_batches(
    job: Job, plan: Plan, train: Batches, world: World
) -> AbstractContextManager[Iterable[list[Drawn]]]:
    options = job.options
    samples = train if options.overfit_batches else Batches.of(job.task, "valid")
    if samples is not train and samples.starts_like(train):
        raise UserError(
            "train and valid start with the same samples, so the scores would reward remembering "
            "them. Random numbers that `dataset` itself draws are the same for every split; give "
            "each its own data"
        )
    count = plan.samples if options.overfit_batches else validation_samples(options, len(samples))
    draws = fixed_draws(len(samples), count, options.batch_size, world)
    return loader(samples, draws, job.runtime, world)


def _keep(model: nn.Module, record: TrainState, load_best: bool) -> Row:
    kept = record.epochs[-1]
    if load_best and record.best:
        kept, weights = record.best[0]
        model.load_state_dict(weights)
    if not math.isfinite(kept["valid_loss"]):
        raise DivergedError(
            f"training diverged: valid_loss is not finite at step {kept['step']}; lower train.lr"
        )
    return kept


def _save(checkpoints: Checkpoints | None, hooks: Hooks | None, training: Training) -> None:
    if checkpoints and all(weight.isfinite().all() for weight in training.model.parameters()):
        state = {
            "record": vars(training.record),
            "weights": training.model.state_dict(),
            "optimizer": training.trainer.optimizers[0].state_dict(),
            "scaler": training.scaler.state_dict(),
            "callbacks": hooks.state_dict() if hooks else {},
            "hardware": _hardware(training.world),
        }
        checkpoints.save(training.record.step, state)


def _hardware(world: World) -> str:
    """Describe what rounding depends on."""
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{world}, {processor}, torch {torch.__version__}"


def _announce_resume(step: int, before: str, job: Job, world: World) -> None:
    say(f"train: resuming from step {step:,}")
    if before != _hardware(world):
        note(f"the resume cannot be exact: it ran on {before}, and now on {_hardware(world)}")
    elif world.device.type != "cpu" and not job.options.deterministic:
        note("the resume cannot be exact on this device without train.deterministic")


@transaction()
def save_results(job: Job, world: World, fitted: Fitted, top_k_folder: Path) -> None:
    def save(path: Path, model: nn.Module) -> None:
        with inferring(model, job.dtype, world.device):
            job.task.calibrate(model)
        debug = job.options.debug
        save_model(path, Trained(job.task_name, job.task, model, job.dtype, debug, job.kernels))

    record, kept, last = fitted.record, fitted.kept, fitted.record.epochs[-1]
    if job.options.checkpoints_save_top_k > 1:
        other = copy.deepcopy(fitted.model)
        for row, weights in record.best:
            other.load_state_dict(weights)
            save(top_k_folder / f"epoch_{row['epoch']}.pt", other)
        say(f"train: the best {counted(len(record.best), 'epoch')} → {top_k_folder}")
    save(MODEL, fitted.model)

    names = valid_metrics(job.task)
    scores = {name: round(kept[name], 6) if math.isfinite(kept[name]) else None for name in names}
    metrics = {
        "steps": last["step"],
        "epochs": last["epoch"],
        **scores,
        "lr": record.lr,
        "samples_per_second": round(fitted.samples_per_second, 1),
        "peak_memory_mb": peak_memory_mb(world.device),
        "precision": job.dtype,
        "torch": torch.__version__,  # which may be a site's own, and not the pinned one
        "world_size": world.size,
        "weights_sha256": weights_sha256(fitted.model),
        "resumed_from_step": fitted.resumed_from_step,
        **({"debug": job.options.debug} if job.options.debug else {}),
    }
    write_text(TRAINING, json.dumps(metrics, indent=2) + "\n")
    if job.options.profiler:
        say(f"train: profile → {PROFILES}")
    say(
        f"train: {counted(last['step'], 'step')} at {fitted.samples_per_second:,.0f} samples/s; "
        f"kept epoch {kept['epoch']} of {last['epoch']}, "
        f"with valid_loss {kept['valid_loss']:.4g} → {MODEL}"
    )

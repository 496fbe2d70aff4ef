"""Training a task's model, from the start or from where it was interrupted."""

import math
import platform
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from lightning.pytorch.loggers.logger import DummyLogger, Logger
from torch import nn

from stagewise.core.console import UserError, counted, note, say, warn
from stagewise.training.checkpoints import Checkpoints
from stagewise.training.controller import Controller, Watch
from stagewise.training.distributed.world import World
from stagewise.training.job import Job
from stagewise.training.logging.callbacks import Hooks
from stagewise.training.lr_finder import find_rate
from stagewise.training.plan import Plan, plan_training, validation_samples
from stagewise.training.sampling import Batches, Drawn, TrainingDraws, fixed_draws, loader
from stagewise.training.state import DivergedError, Row, TrainState
from stagewise.training.step import Training
from stagewise.training.trainer import build_trainer, check_trainer_kwargs, run_trainer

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

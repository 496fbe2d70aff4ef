"""Training a task's model, from the start or from where it was interrupted."""

import math
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from lightning.pytorch import Trainer
from torch import nn

from stages.console import UserError, note, say
from stages.engine.checkpoints import Checkpoints
from stages.engine.lr_find import find_rate
from stages.engine.module import Training
from stages.engine.plan import Plan, plan_training, validation_samples
from stages.engine.record import Record, Row
from stages.engine.run import Run
from stages.engine.sampling import Drawn, TrainingDraws, fixed_draws, loader
from stages.engine.steering import Steering
from stages.engine.task import Samples
from stages.engine.trainer import build_trainer, check_trainer_kwargs, run_trainer
from stages.engine.validation import monitor, validate
from stages.engine.world import World


@dataclass(frozen=True)
class Fitted:
    model: nn.Module
    record: Record
    kept: Row  # of the epoch whose weights the model has
    samples_per_second: float
    resumed_from_step: int


def fit(run: Run, world: World, checkpoints: Checkpoints | None = None) -> Fitted:
    """Only rank 0 has `checkpoints`. An interrupted run saves one and exits."""
    task, options = run.task, run.options
    check_trainer_kwargs(options)
    stopper, ranker = (monitor(task, options, key) for key in ("early_stopping", "checkpoints"))
    samples = task.dataset("train")
    plan = plan_training(options, len(samples))
    model = run.new_model()

    if state := world.from_first(checkpoints.latest() if checkpoints else None):
        record = Record(**state["record"])
        model.load_state_dict(state["weights"])
        _announce_resume(record.step, state["hardware"], run, world)
    else:
        record = Record(find_rate(run, world).suggestion if options.auto_lr_find else options.lr)
    start = record.step

    training = Training(task, model, options, run.seed, world, record, plan.rate_factor)
    steering = Steering(
        training,
        plan,
        run.runtime,
        stopper,
        ranker,
        validate=partial(
            validate, task, model, _valid_batches(run, plan, samples, world), run.dtype, world
        ),
        save=partial(_save, training, checkpoints),
    )
    steering.catch_up()
    if not steering.finished():
        trainer = build_trainer(options, run.dtype, world, [steering])
        if state:
            training.optimizer_state = state["optimizer"]
            trainer.precision_plugin.load_state_dict(state["scaler"])
        draws = TrainingDraws(plan, len(samples), run.seed, world, start)
        run_trainer(trainer, training, loader(samples, task.collate, draws, run.runtime.workers))
    if steering.exit_status:
        raise SystemExit(steering.exit_status)
    kept = _keep(model, record, options.load_best)
    return Fitted(model, record, kept, plan.samples_seen(record.step) / record.seconds, start)


def _valid_batches(run: Run, plan: Plan, train: Samples, world: World) -> Iterable[Drawn]:
    options = run.options
    samples = train if options.overfit_batches else run.task.dataset("valid")
    count = plan.samples if options.overfit_batches else validation_samples(options, len(samples))
    draws = fixed_draws(len(samples), count, options.batch_size, world)
    return loader(samples, run.task.collate, draws, run.runtime.workers)


def _keep(model: nn.Module, record: Record, load_best: bool) -> Row:
    kept = record.epochs[-1]
    if load_best and record.best:
        kept, weights = record.best[0]
        model.load_state_dict(weights)
    if not math.isfinite(kept["valid_loss"]):
        raise UserError(
            f"training diverged: valid_loss is not finite at step {kept['step']}; lower train.lr"
        )
    return kept


def _save(training: Training, checkpoints: Checkpoints | None, trainer: Trainer) -> None:
    if checkpoints and all(weight.isfinite().all() for weight in training.model.parameters()):
        state = {
            "record": vars(training.record),
            "weights": training.model.state_dict(),
            "optimizer": trainer.optimizers[0].state_dict(),
            "scaler": trainer.precision_plugin.state_dict(),
            "hardware": _hardware(training.world),
        }
        checkpoints.save(training.record.step, state)


def _hardware(world: World) -> str:
    """What rounding depends on."""
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{world}, {processor}, torch {torch.__version__}"


def _announce_resume(step: int, before: str, run: Run, world: World) -> None:
    say(f"train: resuming from step {step:,}")
    if before != _hardware(world):
        note(f"the resume cannot be exact: it ran on {before}, and now on {_hardware(world)}")
    elif world.device.type != "cpu" and not run.options.deterministic:
        note("the resume cannot be exact on this device without train.deterministic")

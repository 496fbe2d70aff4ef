"""Lightning's Trainer, set up for a run.

It sees the run's remaining steps as one long epoch. Epochs, validation and stopping are counted in
the `Record` instead, because Lightning's own counters do not resume to the same weights.
"""

import inspect
import logging
import signal
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks as stock, profilers
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from stagewise.core.console import UserError, listed, warn
from stagewise.core.files import writing
from stagewise.core.params import suggest
from stagewise.training.checkpoints import TrainState
from stagewise.training.model_file import is_plain
from stagewise.training.options import Plan, Train
from stagewise.training.ranks import World

PROFILES = Path("profiles")
PROFILERS = {
    "simple": profilers.SimpleProfiler,
    "advanced": profilers.AdvancedProfiler,
    "pytorch": profilers.PyTorchProfiler,
}
DDP: dict[str, Any] = {
    # Plain DDP regroups its gradients after the first step, which a resume would repeat at another
    # step and so round differently.
    "find_unused_parameters": True,
    # Rank 0's buffers are the model's. The others need them only to validate, and get them then.
    "forward_sync_buffers": False,
}
APPLIED_ELSEWHERE = ("limit_train_batches", "limit_val_batches", "logger")
SET_ELSEWHERE = {
    **{name: f"train.{name}" for name in Train.model_fields},
    **{name: f"runtime.{name}" for name in ("accelerator", "devices", "num_nodes")},
    "strategy": "runtime.devices",
    "use_distributed_sampler": "runtime.devices",
    "precision": "amp.dtype",
    "plugins": "amp.dtype",
    "min_steps": "train.min_epochs",
    "val_check_interval": "train.check_val_every_n_epoch",
    "num_sanity_val_steps": "train.fast_dev_run",
    "callbacks": "the task's `callbacks` method",
    "enable_checkpointing": "train.checkpoints",
    "enable_progress_bar": "runtime.progress",
}


class _AlreadyStarted(LightningEnvironment):
    """Keeps Lightning from starting ranks, or from guessing them from a SLURM job's variables.

    To Lightning each rank is a node with one device, as it needs the same number on every node.
    """

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._world.rank


class _Unlaunched(DDPStrategy):
    """DDP without Lightning's launcher, which would give every rank all the cores."""

    @property
    def launcher(self) -> None:
        return None


class _Uncounted(Trainer):
    """A Trainer whose counters can be set, so that callbacks see those of the whole run."""

    current_epoch = global_step = estimated_stepping_batches = 0
    max_epochs = 1


def check_trainer_kwargs(options: Train) -> None:
    known = inspect.signature(Trainer).parameters
    if not isinstance(options.trainer_kwargs.get("logger") or False, bool):
        raise UserError("params.yaml: train.trainer_kwargs.logger: name it in runtime.logger")
    for name in options.trainer_kwargs:
        where = f"params.yaml: train.trainer_kwargs.{name}"
        if name in SET_ELSEWHERE:
            raise UserError(f"{where} clashes with {SET_ELSEWHERE[name]}; set that instead")
        if name not in known:
            raise UserError(f"{where} is no argument of Lightning's Trainer{suggest(name, known)}")


def build_trainer(options: Train, world: World, callbacks: Sequence[Callback] = ()) -> Trainer:
    for name in ("lightning.pytorch", "lightning.fabric"):  # their tips are not for our users
        logging.getLogger(name).setLevel(logging.WARNING)
    kind = world.device.type
    if options.trainer_kwargs.get("sync_batchnorm") and kind == "cpu":
        raise UserError("params.yaml: train.trainer_kwargs.sync_batchnorm needs GPUs")
    profiler = options.profiler and PROFILERS[options.profiler](PROFILES, options.profiler)
    extra = {k: v for k, v in options.trainer_kwargs.items() if k not in APPLIED_ELSEWHERE}
    quiet: dict[str, Any] = {"enable_model_summary": False}
    try:
        return _Uncounted(
            accelerator="tpu" if kind == "xla" else kind,
            devices=1 if kind == "cpu" else [world.device.index],
            num_nodes=world.size,
            strategy=_Unlaunched(**DDP) if world.size > 1 else "auto",
            plugins=[_AlreadyStarted(world)],
            max_epochs=1,
            profiler=profiler,
            callbacks=list(callbacks),
            logger=False,
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            **quiet | extra,
        )
    except (MisconfigurationException, TypeError, ValueError) as error:
        if not extra:
            raise
        raise UserError(f"params.yaml: train.trainer_kwargs: {error}") from None


def run_trainer(trainer: Trainer, training: LightningModule, steps: Iterable[Any]) -> None:
    # Besides checkpoints and curves, which name themselves, a profiler or a logger writes here.
    folder = vars(trainer)["profiler"].dirpath or trainer.default_root_dir
    with warnings.catch_warnings(), writing(Path(folder)):
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", message=".*LeafSpec.*")
        try:
            trainer.fit(training.train(), steps)
        except SIGTERMException:  # which would exit 0, and DVC would record the stage as done
            raise SystemExit(128 + signal.SIGTERM) from None


NEVER_FIRED = "on_validation_batch_start", "on_validation_batch_end"
REPLACED = {  # callbacks that need Lightning's own loops, and what to use in their place
    stock.BatchSizeFinder: "train.batch_size",
    stock.GradientAccumulationScheduler: "train.accumulate_grad_batches",
    stock.LearningRateFinder: "train.auto_lr_find",
    stock.ModelPruning: "torch.nn.utils.prune on the trained model",
    stock.ProgressBar: "runtime.progress",
    stock.StochasticWeightAveraging: "Lightning's WeightAveraging",
    stock.ThroughputMonitor: "samples_per_second in metrics/train.json",
}


class Hooks(Callback):
    """Passes Lightning's own hooks on, and fires those of steps, epochs and validation."""

    def __init__(
        self, given: Sequence[Callback], plan: Plan, record: TrainState, saved: Mapping[str, Any]
    ) -> None:
        self.callbacks = [given] if isinstance(given, Callback) else list(given)
        self.plan, self.record, self._saved, self.asks_to_stop = plan, record, saved, False
        self.trainer: Any = None
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise UserError(f"the task's callbacks: {callback!r} is no Lightning Callback")
            for other in (it for kind, it in REPLACED.items() if isinstance(callback, kind)):
                raise UserError(f"{type(callback).__name__} does not fit this trainer; use {other}")
            if never := [it for it in NEVER_FIRED if is_overridden(it, callback, Callback)]:
                warn(f"{type(callback).__name__}: the trainer never calls {listed(never, 4)}")

    def fire(self, hook: str, *arguments: Any) -> None:
        before = self.trainer.should_stop
        for callback in self.callbacks:
            getattr(callback, hook)(self.trainer, self.trainer.lightning_module, *arguments)
        # Lightning would stop at once, with no validation and without the other ranks.
        self.asks_to_stop |= bool(self.trainer.should_stop and not before)
        self.trainer.should_stop = before

    def state_dict(self) -> dict[str, Any]:
        states = self._own_states()
        if any(is_overridden("on_save_checkpoint", it, Callback) for it in self.callbacks):
            added = {"epoch": self.trainer.current_epoch, "global_step": self.record.step}
            added["state_dict"] = self.trainer.lightning_module.state_dict()
            self.fire("on_save_checkpoint", added)
            states["checkpoint"] = _plain(added, "the callbacks' on_save_checkpoint may add")
        return states

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer, plan, step = trainer, self.plan, self.record.step
        self.trainer.current_epoch, self.trainer.global_step = step // plan.steps_per_epoch, step
        self.trainer.max_epochs = plan.epoch(plan.steps)
        self.trainer.estimated_stepping_batches = plan.steps
        trainer.fit_loop.epoch_loop._batches_that_stepped = step  # which some callbacks log by
        for holder in (pl_module, *self.callbacks):
            vars(holder).update(log=self._log, log_dict=self._log_dict)
        self.fire("setup", stage)
        if added := self._saved.get("checkpoint"):
            self.fire("on_load_checkpoint", added)
        for place, callback in enumerate(self.callbacks):
            if state := self._saved.get(_key(place, callback)):
                callback.load_state_dict(state)
        self._own_states()  # so that a mistake shows now, and not at the first checkpoint

    def on_fit_start(self, *_args: Any) -> None:
        self.fire("on_fit_start")

    def on_train_start(self, *_args: Any) -> None:
        self.fire("on_train_start")

    def on_train_batch_start(self, _trainer: Any, _module: Any, drawn: Any, *_args: Any) -> None:
        self.trainer.current_epoch, place = divmod(self.record.step, self.plan.steps_per_epoch)
        if not place:
            self.fire("on_train_epoch_start")
        batches = [batch for batch, _ in drawn]
        self._step = batches[0] if len(batches) == 1 else batches, place
        self.fire("on_train_batch_start", *self._step)

    def on_before_zero_grad(self, _trainer: Any, _module: Any, optimizer: Any) -> None:
        self.fire("on_before_zero_grad", optimizer)

    def on_before_backward(self, _trainer: Any, _module: Any, loss: Any) -> None:
        self.fire("on_before_backward", loss)

    def on_after_backward(self, *_args: Any) -> None:
        self.fire("on_after_backward")

    def on_before_optimizer_step(self, _trainer: Any, _module: Any, optimizer: Any) -> None:
        self.fire("on_before_optimizer_step", optimizer)

    def end_step(self, loss: float) -> None:
        self.trainer.global_step = self.record.step
        self.fire("on_train_batch_end", {"loss": torch.tensor(loss)}, *self._step)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Surround a validation, which must add its row to the record."""
        self._in_evaluation_mode("on_validation_start", "on_validation_epoch_start")
        yield
        row = {
            key: it for key, it in self.record.epochs[-1].items() if key not in ("epoch", "step")
        }
        self.trainer.callback_metrics.update({key: torch.tensor(it) for key, it in row.items()})
        self._in_evaluation_mode("on_validation_epoch_end", "on_validation_end")

    def on_exception(self, _trainer: Any, _module: Any, exception: BaseException) -> None:
        self.fire("on_exception", exception)

    def teardown(self, _trainer: Any, _module: Any, stage: str) -> None:
        self.fire("teardown", stage)
        self.trainer.loggers = []  # or Lightning would close the log before its last row

    def _own_states(self) -> dict[str, Any]:
        states = {_key(n, it): it.state_dict() for n, it in enumerate(self.callbacks)}
        return {k: _plain(it, f"callback {k}: its state_dict may hold") for k, it in states.items()}

    def _in_evaluation_mode(self, *hooks: str) -> None:
        self.trainer.lightning_module.eval()
        with torch.no_grad():
            for hook in hooks:
                self.fire(hook)
        self.trainer.lightning_module.train()

    def _log(self, name: str, value: Any, *_args: Any, **_options: Any) -> None:
        self._log_dict({name: value})

    def _log_dict(self, values: Mapping[str, Any], *_args: Any, **_options: Any) -> None:
        numbers = {name: torch.as_tensor(it).item() for name, it in values.items()}
        self.trainer.callback_metrics.update({n: torch.tensor(it) for n, it in numbers.items()})
        for logger in self.trainer.loggers:
            logger.log_metrics(numbers, self.record.step)


def _plain(state: dict[str, Any], who_may: str) -> dict[str, Any]:
    if not is_plain(state):
        raise UserError(
            f"{who_may} only tensors and plain values, as loading a checkpoint runs no code"
        )
    return state


def _key(place: int, callback: Callback) -> str:
    return f"{place} ({type(callback).__name__})"

"""Lightning's Trainer, set up for a run.

It sees the run's remaining steps as one long epoch. Epochs, validation and stopping are counted in
the `Record` instead, because Lightning's own counters do not resume to the same weights.
"""

import inspect
import logging
import signal
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningModule, Trainer, profilers
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from stagewise.core.console import UserError
from stagewise.core.files import writing
from stagewise.core.params import suggest
from stagewise.training.distributed.world import World
from stagewise.training.options import Train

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

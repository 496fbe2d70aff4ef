"""The trainer's parameters, the same for every task, and the plan of steps that they give."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from stagewise.core.console import UserError
from stagewise.core.params import Section
from stagewise.training.devices import Duration

NO_START = Path("data/init_from")  # DVC cannot depend on null, so this folder always exists
PROFILES = Path("profiles")
AUTO_STEPS, AUTO_EPOCHS = 3000, 3

Mode = Literal["auto", "min", "max"]


class Amp(Section):
    dtype: Literal["float32", "bfloat16", "float16"] = Field(
        "float32", description="What the network computes in; its weights stay float32."
    )
    tf32: bool = Field(
        False, description="On a GPU, let float32 products round to TF32's 3 digits, for speed."
    )


class Train(Section):
    batch_size: int = Field(16, ge=1, description="Samples in a batch, over all devices together.")
    accumulate_grad_batches: int = Field(1, ge=1, description="Batches that make one step.")
    drop_last: bool = Field(False, description="Leave out each epoch's last step if it is short.")
    max_epochs: int = Field(5, ge=1, description="The most passes over the training samples.")
    min_epochs: int = Field(1, ge=1, description="Epochs that pass before an early stop.")
    max_steps: Annotated[int, Field(ge=1)] | Literal["auto"] | None = Field(
        None,
        description=f"The most steps. null sets no limit, and auto is {AUTO_STEPS} steps or "
        f"{AUTO_EPOCHS} epochs, whichever is more.",
    )
    max_time: Duration | None = Field(
        None, description="Finish after this much training, resumes included: seconds or HH:MM:SS."
    )
    check_val_every_n_epoch: int = Field(1, ge=1, description="Epochs between validations.")

    optimizer: Literal["adamw", "muon"] = Field(
        "adamw",
        description="With muon, the hidden layers take orthogonal steps, and the rest AdamW's.",
    )
    lr: float = Field(0.006, gt=0, description="The learning rate, at its peak.")
    auto_lr_find: bool = Field(False, description="Replace lr by the learning-rate finder's.")
    weight_decay: float = Field(0.01, ge=0, description="The decay of matrices and kernels.")
    schedule: Literal["cosine", "linear", "constant"] = Field(
        "cosine", description="The rate after warm-up; cosine and linear fall to zero at the end."
    )
    warmup: float = Field(0.05, ge=0, lt=1, description="Share of the steps that warm the rate up.")
    gradient_clip_val: float = Field(
        1.0, ge=0, description="Largest norm of the gradient; 0 does not clip."
    )

    early_stopping: str | None = Field(
        "valid_loss",
        description="Stop when this metric no longer improves; null never stops early.",
    )
    early_stopping_mode: Mode = Field("auto", description="Which way is better: min, max or auto.")
    early_stopping_patience: int = Field(3, ge=1, description="Validations to wait for a gain.")
    early_stopping_min_delta: float = Field(0.0, ge=0, description="The least gain that counts.")
    checkpoints: str | None = Field(
        "valid_loss", description="The metric that ranks the epochs; null ranks none."
    )
    checkpoints_mode: Mode = Field("auto", description="Which way is better: min, max or auto.")
    checkpoints_save_top_k: int = Field(
        1, ge=1, description="If above 1, keep that many of the best epochs as model files."
    )
    load_best: bool = Field(True, description="End with the best epoch's weights, not the last's.")
    init_from: str = Field(
        NO_START.as_posix(),
        min_length=1,
        description="A model file to start from. The default, an empty folder, stands for none.",
    )

    deterministic: bool = Field(
        False, description="Use only repeatable kernels, also to evaluate and predict; for GPUs."
    )
    compile: bool = Field(False, description="Train through torch.compile.")
    track_grad_norm: float = Field(-1, description="Log this norm of the gradient; -1 is off.")
    profiler: Literal["simple", "advanced", "pytorch"] | None = Field(
        None, description="Write a profile to profiles/: simple, advanced or pytorch."
    )
    fast_dev_run: bool = Field(False, description="Take one step and validate on one batch.")
    overfit_batches: float = Field(
        0, ge=0, description="Train and validate on this many fixed batches, or this share of them."
    )
    trainer_kwargs: dict[str, Any] = Field({}, description="More arguments of Lightning's Trainer.")

    @field_validator("track_grad_norm")
    @classmethod
    def _is_an_order(cls, order: float) -> float:
        if order <= 0 and order != -1:
            raise ValueError("give a positive order, or -1")
        return order

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.min_epochs > self.max_epochs:
            raise ValueError(f"min_epochs {self.min_epochs} exceeds max_epochs {self.max_epochs}")
        if self.checkpoints_save_top_k > 1 and not self.checkpoints:
            raise ValueError("checkpoints_save_top_k needs a metric in checkpoints")
        return self

    @property
    def debug(self) -> str | None:
        """The options that make this a debugging run, if any."""
        names = ("fast_dev_run", "overfit_batches", "profiler")
        return ", ".join(name for name in names if getattr(self, name)) or None


@dataclass(frozen=True)
class Plan:
    """How the options divide a run into steps, and the stock learning rate at each."""

    options: Train
    samples: int  # in one epoch

    @property
    def step_size(self) -> int:
        return self.options.batch_size * self.options.accumulate_grad_batches

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.step_size)

    @property
    def steps(self) -> int:
        by_epochs = self.options.max_epochs * self.steps_per_epoch
        most = 1 if self.options.fast_dev_run else self.options.max_steps
        if most == "auto":
            most = max(AUTO_STEPS, AUTO_EPOCHS * self.steps_per_epoch)
        return min(by_epochs, most or by_epochs)

    @property
    def warmup_steps(self) -> int:
        return math.floor(self.options.warmup * self.steps)

    def epoch(self, step: int) -> int:
        """Return the epoch, from 1, that ends on or after this many steps."""
        return math.ceil(step / self.steps_per_epoch)

    def samples_seen(self, step: int) -> int:
        epochs, rest = divmod(step, self.steps_per_epoch)
        return epochs * self.samples + rest * self.step_size

    def validates_after(self, step: int) -> bool:
        period = self.steps_per_epoch * self.options.check_val_every_n_epoch
        return step > 0 and (step % period == 0 or step == self.steps)

    def rate_factor(self, step: int) -> float:
        """Return the learning rate over its peak, at `step` counted from 0."""
        rising = self.warmup_steps
        if step < rising:
            return (step + 1) / (rising + 1)
        if self.options.schedule == "constant":
            return 1.0
        done = (step - rising) / (self.steps - rising)
        return 1 - done if self.options.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2


def plan_training(options: Train, samples: int) -> Plan:
    if not samples:
        raise UserError("there are no training samples")
    if options.overfit_batches >= 1:
        limit: float = int(options.overfit_batches)
    else:
        limit = options.overfit_batches or _limit(options, "limit_train_batches")
    plan = Plan(options, _limited(samples, options, limit))
    whole = plan.samples - plan.samples % plan.step_size
    return Plan(options, whole) if options.drop_last and whole else plan


def validation_samples(options: Train, samples: int) -> int:
    if not samples:
        raise UserError("there are no validation samples")
    limit = 1 if options.fast_dev_run else _limit(options, "limit_val_batches")
    return _limited(samples, options, limit)


def _limit(options: Train, name: str) -> float:
    limit = options.trainer_kwargs.get(name, 1.0)
    if not isinstance(limit, int | float) or limit <= 0 or (isinstance(limit, float) and limit > 1):
        raise UserError(
            f"params.yaml: train.trainer_kwargs.{name} cannot be {limit!r}: give a count of "
            "batches, or a share up to 1.0"
        )
    return limit


def _limited(samples: int, options: Train, limit: float) -> int:
    """Apply a limit as Lightning does: an int counts batches, and a float is a share of them."""
    batches = limit if isinstance(limit, int) else math.ceil(limit * samples / options.batch_size)
    return min(samples, batches * options.batch_size)

"""How the options divide training into steps, and the rate at each."""

import math
from dataclasses import dataclass

from stagewise.core.console import UserError
from stagewise.training.options import AUTO_EPOCHS, AUTO_STEPS, Train


@dataclass(frozen=True)
class Plan:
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
        return (1 + math.cos(math.pi * (step - rising) / (self.steps - rising))) / 2


def plan_training(options: Train, samples: int) -> Plan:
    if not samples:
        raise UserError("there are no training samples")
    if limit := options.overfit_batches:
        plan = Plan(options, _limited(samples, options, limit if limit < 1 else int(limit)))
    else:
        plan = Plan(options, _limited(samples, options, _limit(options, "limit_train_batches")))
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

"""One step of training: the gradients of its batches, and then the update of the weights."""

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from stagewise.training.checkpoints import TrainState
from stagewise.training.engine import LIMITS, Engine, is_lightning_module
from stagewise.training.job import Job
from stagewise.training.options import Plan
from stagewise.training.precision import computing
from stagewise.training.ranks import World
from stagewise.training.sampling import Drawn, seed_dropout


def build_engine(
    job: Job,
    world: World,
    plan: Plan,
    model: nn.Module,
    state: TrainState,
    callbacks: Sequence[Any] = (),
) -> Engine:
    """Take Lightning only for a run that needs it."""
    arguments = job.options.trainer_kwargs.keys() - LIMITS
    is_customised = callbacks or arguments or job.options.profiler or is_lightning_module(model)
    if world.size == 1 and world.device.type != "xla" and not is_customised:
        return Engine(job, world, plan, model, state)
    from stagewise.training.adapter import Adapter

    return Adapter(job, world, plan, model, state, callbacks)


class Stepper:
    """Takes the steps of a run. Between a step's two halves, the ranks sum their loss and count.

    A step's seeds follow from its number, so they need no checkpoint.
    """

    def __init__(
        self,
        job: Job,
        world: World,
        model: nn.Module,
        state: TrainState,
        optimizer: torch.optim.Optimizer,
        engine: Engine,
    ) -> None:
        self.job, self.world, self.state = job, world, state
        self.optimizer, self.engine = optimizer, engine
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=job.dtype == "float16")
        self._model: Any = torch.compile(model) if job.options.compile else model
        # Walking the modules for these at every step would slow a small model by a twentieth.
        self._weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._buffers = list(model.buffers())

    def compute_gradients(self, batches: list[Drawn]) -> tuple[float, float]:
        """Add up the gradients of the batches. Return this rank's sum of losses, and its count."""
        self.engine.callbacks.fire("on_before_zero_grad", self.optimizer)
        self.optimizer.zero_grad()
        self._buffers_before = [buffer.clone() for buffer in self._buffers]
        sums: list[Tensor | float] = []  # the loss and the count of each batch, in turn
        self.engine.training_step(lambda: sums.extend(self._forward_and_backward(batches)))

        self.scaler.unscale_(self.optimizer)
        self._gradients = _gradients_of(self._weights)
        self._norm = nn.utils.get_total_norm(self._gradients)
        # This is the step's only wait for its device.
        self._length, self._tracked, *fetched = _fetch([self._norm, self._tracked_norm(), *sums])
        return sum(fetched[::2]), sum(fetched[1::2])

    def update_weights(self, loss_sum: float, count: float) -> tuple[float, float]:
        """End the step, with the sums of all ranks. Return the mean loss and the tracked norm.

        A step whose loss is not finite leaves no trace in the model.
        """
        state, grad_norm = self.state, math.nan
        state.step += 1
        if math.isfinite(loss_sum):
            correction = state.last_count / count if count else 1.0
            state.last_count = count or state.last_count
            grad_norm = correction * self._tracked
            has_overflowed = self.scaler.is_enabled() and not math.isfinite(self._length)
            if not has_overflowed:
                self._scale_and_clip(correction)
                self.engine.callbacks.fire("on_before_optimizer_step", self.optimizer)
                with self.engine.profile("optimizer_step"):
                    self.optimizer.step()
            state.add_loss(loss_sum, count)
            state.bad_steps = 0
        else:
            for buffer, before in zip(self._buffers, self._buffers_before, strict=True):
                buffer.copy_(before)
            state.bad_steps += 1
        self.scaler.update()
        return (loss_sum / count if count else 0.0), grad_norm

    def _forward_and_backward(self, batches: list[Drawn]) -> list[Tensor | float]:
        """Run each batch through the model, and return each one's loss and count.

        The step's count is known only after the last batch on every rank. Until then the previous
        step's stands in, which keeps float16 gradients in range.
        """
        job, world, state = self.job, self.world, self.state
        sums: list[Tensor | float] = []
        for place, (batch, counts) in enumerate(batches):
            seed_dropout(job.seed, state.step * len(batches) + place, world)
            with computing(job.dtype, world.device):
                loss, count = job.task.loss(self._model, batch)
            sums += (loss.detach(), count) if counts else (0 * loss.detach(), 0)
            if not state.last_count:
                state.last_count = world.sum(float(sums[-1]))[0] * len(batches) or 1.0
            share = counts * world.size / state.last_count  # DDP takes the mean of the ranks
            self.engine.backward(self.scaler.scale(loss * share), sync=place == len(batches) - 1)
        return sums

    def _tracked_norm(self) -> Tensor | float:
        """Compute the norm that `train.track_grad_norm` asks for."""
        order = self.job.options.track_grad_norm
        if order < 0:
            return math.nan
        return self._norm if order == 2 else nn.utils.get_total_norm(self._gradients, order)

    def _scale_and_clip(self, correction: float) -> None:
        """Correct the gradients for the step's true count, and clip them."""
        limit = self.job.options.gradient_clip_val
        if correction != 1:
            # By a tensor, this is thrice as fast as by a float.
            torch._foreach_mul_(self._gradients, torch.tensor(correction))
        if limit and self.engine.clips_by_value:
            for gradient in self._gradients:
                gradient.clamp_(-limit, limit)
        elif limit and correction * self._length > limit:
            nn.utils.clip_grads_with_norm_(self._weights, limit, correction * self._norm)


def _gradients_of(weights: Sequence[Tensor]) -> list[Tensor]:
    """List the gradients. A sparse one is there as a view of its values."""
    gradients = []
    for weight in weights:
        if weight.grad is not None and weight.grad.is_sparse:
            weight.grad = weight.grad.coalesce()
            gradients.append(weight.grad.values())
        elif weight.grad is not None:
            gradients.append(weight.grad)
    return gradients


def _fetch(values: Sequence[Tensor | float]) -> list[float]:
    """Bring single values from the device in one transfer, as each one waits for all its work."""
    on_device = [value.float().reshape(()) for value in values if _is_on_device(value)]
    arrived = iter(torch.stack(on_device).tolist() if on_device else ())
    return [next(arrived) if _is_on_device(value) else float(value) for value in values]


def _is_on_device(value: Tensor | float) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_cpu

"""One step of training, from its batches to the decision to stop."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeGuard

import torch
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, distributed, nn

from stagewise.training.checkpoints import TrainState
from stagewise.training.job import Job
from stagewise.training.optimizers import build_optimizer
from stagewise.training.precision import computing
from stagewise.training.ranks import World
from stagewise.training.sampling import Drawn, seed_dropout


class Training(LightningModule):
    """The training step. Seeds and rates follow from its number, so they need no checkpoint."""

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        world: World,
        record: TrainState,
        rate: Callable[[int], float],
        after_step: Callable[["Training"], bool],
        ballot: Callable[[], Sequence[float]] = tuple,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.job, self.model, self.world, self.record = job, model, world, record
        self.rate, self.after_step, self.ballot = rate, after_step, ballot
        # The wrapper shares the model's weights, and stays out of the registered modules.
        self._forward: list[Any] = [torch.compile(model) if job.options.compile else model]
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=job.dtype == "float16")
        self.optimizer_state: dict[str, Any] | None = None  # to resume from
        self.loss, self.grad_norm = math.nan, math.nan  # of the latest step
        self.votes: list[float] = []  # the sum of its ballots

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Apply the model, for a callback."""
        return self.model(*inputs, **options)

    def training_step(self, batches: list[Drawn]) -> None:
        job, record, world, scaler = self.job, self.record, self.world, self.scaler
        optimizer: Any = self.optimizers()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] = self.rate(record.step) * group.get("factor", 1.0)
        buffers_before = [buffer.clone() for buffer in self._own_buffers]

        # Add up the gradients of the batches. The step's count is known only after the last one on
        # every rank. Until then the last step's stands in, which keeps float16 gradients in range.
        sums: list[Tensor | float] = []
        for place, (batch, counts) in enumerate(batches):
            seed_dropout(job.seed, record.step * len(batches) + place, world)
            with computing(job.dtype, world.device):
                loss, count = job.task.loss(self._forward[0], batch)
            sums += (loss.detach(), count) if counts else (0 * loss.detach(), 0)
            if not record.last_count:
                record.last_count = world.sum(float(sums[-1]))[0] * len(batches) or 1.0
            share = counts * world.size / record.last_count  # DDP takes the mean of the ranks
            with self._exchanging_gradients(place == len(batches) - 1 and not self._is_small):
                self.manual_backward(scaler.scale(loss * share))

        # Wait for the device once, and for the other ranks once, besides DDP's own exchange.
        heard = self._is_small and exchange(self._report(fetched(sums)), self._weights, world)
        scaler.unscale_(optimizer)
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        order = job.options.track_grad_norm
        norms = {it: nn.utils.get_total_norm(gradients, it) for it in {2, order} if it > 0}
        length, tracked, *own = fetched([norms[2], norms.get(order, math.nan), *sums])
        total, count, *self.votes = heard or world.sum(*self._report(own))
        self.loss, self.grad_norm = total / count if count else 0.0, math.nan
        record.step += 1

        # Divide by the true count, clip, and update the weights; or leave no trace of a bad step.
        if math.isfinite(total):
            factor = record.last_count / count if count else 1.0
            record.last_count, self.grad_norm = count or record.last_count, factor * tracked
            if math.isfinite(length) or not scaler.is_enabled():  # else the scale was too high
                self._clip(gradients, factor, norms[2], factor * length)
                optimizer.step()
            record.add_loss(total, count)
            record.bad_steps = 0
        else:
            for buffer, before in zip(self._own_buffers, buffers_before, strict=True):
                buffer.copy_(before)
            record.bad_steps += 1
        scaler.update()

        # Log, validate and save a checkpoint, as far as each is due.
        self.trainer.should_stop = self.after_step(self)

    def _report(self, sums: Sequence[float]) -> list[float]:
        """Give this rank's loss, count and ballot. `sums` has the first two for each batch."""
        return [sum(sums[::2]), sum(sums[1::2]), *self.ballot()]

    def _clip(self, gradients: list[Tensor], factor: float, norm: Tensor, length: float) -> None:
        """Multiply gradients of that `norm` by `factor`, which gives them `length`, and clip."""
        limit = self.job.options.gradient_clip_val
        if factor != 1:
            torch._foreach_mul_(gradients, torch.tensor(factor))  # thrice as fast as by a float
        if limit and self.trainer.gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(self._weights, limit)
        elif limit and length > limit:
            nn.utils.clip_grads_with_norm_(self._weights, limit, factor * norm)

    def _exchanging_gradients(self, now: bool) -> AbstractContextManager[None]:
        strategy = self.trainer.strategy
        if now or not isinstance(strategy, DDPStrategy):
            return nullcontext()
        return strategy.block_backward_sync()

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return batch if device.type == "cpu" else move_data_to_device(batch, device)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = build_optimizer(self.model, self.job.options, self.device)
        if self.optimizer_state:
            optimizer.load_state_dict(self.optimizer_state)
        # Walking the modules for these at every step would slow a small model by a twentieth.
        groups = optimizer.param_groups
        self._weights = [it for group in groups for it in group["params"] if it.requires_grad]
        self._is_small = fits_one_message(self._weights, self.world)
        self._own_buffers = list(self.buffers())
        return optimizer


# With fewer weights, DDP's buckets cost CPUs more time than they hide behind the backward pass.
SMALL_MODEL = 2**18


def fetched(values: Sequence[Tensor | float]) -> list[float]:
    """Bring single values from the device in one transfer, as each one waits for all its work."""
    there = [it.float().reshape(()) for it in values if _is_away(it)]
    arrived = iter(torch.stack(there).tolist() if there else ())
    return [next(arrived) if _is_away(it) else float(it) for it in values]


def _is_away(value: Tensor | float) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not value.is_cpu


def fits_one_message(weights: Sequence[Tensor], world: World) -> bool:
    on_cpus = world.size > 1 and world.device.type == "cpu"
    return on_cpus and sum(weight.numel() for weight in weights) < SMALL_MODEL


def exchange(values: Sequence[float], weights: Sequence[Tensor], world: World) -> list[float]:
    """Sum `values` over the ranks, and in the same message average the gradients, as DDP does.

    A weight that no rank used keeps having no gradient.
    """
    head = torch.tensor([*values, *(float(weight.grad is not None) for weight in weights)])
    gradients = [torch.zeros_like(it) if it.grad is None else it.grad for it in weights]
    message = torch.cat([head, *(gradient.reshape(-1) for gradient in gradients)])
    message[len(head) :] /= world.size
    distributed.all_reduce(message)
    sums, used, *means = message.split([len(values), len(weights), *map(torch.numel, weights)])
    for weight, gradient, mean, its in zip(weights, gradients, means, used.tolist(), strict=True):
        weight.grad = gradient.copy_(mean.view_as(gradient)) if its else None
    return sums.tolist()

"""One step of training, from its batches to the decision to stop."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from stages.engine.distributed.precision import computing
from stages.engine.distributed.world import World
from stages.engine.training.job import Job
from stages.engine.training.optimizers import build_optimizer
from stages.engine.training.record import Record
from stages.engine.training.sampling import Drawn, seed_dropout


class Training(LightningModule):
    """The training step. Seeds and rates follow from its number, so they need no checkpoint."""

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        world: World,
        record: Record,
        rate: Callable[[int], float],
        after_step: Callable[["Training"], bool],
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.job, self.model, self.world, self.record = job, model, world, record
        self.rate, self.after_step = rate, after_step
        # The wrapper shares the model's weights, and stays out of the registered modules.
        self._forward: list[Any] = [torch.compile(model) if job.options.compile else model]
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=job.dtype == "float16")
        self.optimizer_state: dict[str, Any] | None = None  # to resume from
        self.loss, self.grad_norm = math.nan, math.nan  # of the latest step

    def training_step(self, batches: list[Drawn]) -> None:
        job, record, world, scaler = self.job, self.record, self.world, self.scaler
        optimizer: Any = self.optimizers()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] = self.rate(record.step) * group.get("factor", 1.0)
        buffers_before = [buffer.clone() for buffer in self._own_buffers]

        # Add up the gradients of the batches. The step's count is known only after the last one on
        # every rank. Until then the last step's stands in, which keeps float16 gradients in range.
        total, count = 0.0, 0.0
        for place, (batch, counts) in enumerate(batches):
            seed_dropout(job.seed, record.step * len(batches) + place, world)
            with computing(job.dtype, world.device):
                loss, its_count = job.task.loss(self._forward[0], batch)
            loss, its_count = loss * counts, float(its_count) * counts
            total, count = total + loss.item(), count + its_count
            if not record.last_count:
                record.last_count = world.sum(its_count)[0] * len(batches) or 1.0
            with self._exchanging_gradients(place == len(batches) - 1):  # DDP takes their mean
                self.manual_backward(scaler.scale(loss * (world.size / record.last_count)))
        scaler.unscale_(optimizer)
        total, count = world.sum(total, count)
        self.loss, self.grad_norm = total / count if count else 0.0, math.nan
        record.step += 1

        # Divide by the true count, clip, and update the weights; or leave no trace of a bad step.
        if math.isfinite(total):
            gradients = [weight.grad for weight in self._weights if weight.grad is not None]
            if count and count != record.last_count:
                for gradient in gradients:
                    gradient.mul_(record.last_count / count)
                record.last_count = count
            if (order := job.options.track_grad_norm) > 0:
                self.grad_norm = nn.utils.get_total_norm(gradients, order).item()
            self.clip_gradients(optimizer, job.options.gradient_clip_val)
            scaler.step(optimizer)
            record.add_loss(total, count)
            record.bad_steps = 0
        else:
            for buffer, before in zip(self._own_buffers, buffers_before, strict=True):
                buffer.copy_(before)
            record.bad_steps += 1
        scaler.update()

        # Log, validate and save a checkpoint, as far as each is due.
        self.trainer.should_stop = self.after_step(self)

    def _exchanging_gradients(self, now: bool) -> AbstractContextManager[None]:
        strategy = self.trainer.strategy
        if now or not isinstance(strategy, DDPStrategy):
            return nullcontext()
        return strategy.block_backward_sync()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Walking the modules for these at every step would slow a small model by a twentieth.
        self._weights, self._own_buffers = list(self.parameters()), list(self.buffers())
        optimizer = build_optimizer(self.model, self.job.options, self.device)
        if self.optimizer_state:
            optimizer.load_state_dict(self.optimizer_state)
        return optimizer

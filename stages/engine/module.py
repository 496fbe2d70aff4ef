"""One step of training, as a LightningModule."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from stages.engine.options import Train
from stages.engine.record import Record
from stages.engine.sampling import Drawn, dropout_seed
from stages.engine.task import Task
from stages.engine.world import World


class Training(LightningModule):
    """Seeds and rates follow from the step, so a checkpoint needs no generator or scheduler."""

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        options: Train,
        seed: int,
        world: World,
        record: Record,
        rate_factor: Callable[[int], float],
    ) -> None:
        super().__init__()
        self.task, self.model, self.options, self.seed = task, model, options, seed
        self.world, self.record, self.rate_factor = world, record, rate_factor
        # The wrapper shares the model's weights, and stays out of the registered modules.
        self._forward: list[Any] = [torch.compile(model) if options.compile else model]
        self.optimizer_state: dict[str, Any] | None = None  # to resume from
        self.loss, self.grad_norm = math.nan, math.nan  # of the latest step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        factors: Mapping[str, float] = getattr(self.model, "rate_factors", {})
        by_factor: dict[float, list[nn.Parameter]] = {}
        for name, weight in self.model.named_parameters():
            factor = next((factors[start] for start in factors if name.startswith(start)), 1.0)
            by_factor.setdefault(factor, []).append(weight)
        groups: list[dict[str, Any]] = []
        for factor, weights in by_factor.items():
            groups += [
                {"params": [w for w in weights if w.ndim > 1], "factor": factor},
                {
                    "params": [w for w in weights if w.ndim <= 1],
                    "factor": factor,
                    "weight_decay": 0.0,
                },
            ]
        fused = self.device.type in ("cpu", "cuda")
        optimizer = torch.optim.AdamW(groups, weight_decay=self.options.weight_decay, fused=fused)
        # Left to unscale float16 gradients itself, it would do so too late for clipping.
        optimizer._step_supports_amp_scaling = False
        if self.optimizer_state:
            optimizer.load_state_dict(self.optimizer_state)
        return optimizer

    def on_train_start(self) -> None:
        # Walking the modules for them at every step would slow a small model by a twentieth.
        self._weights, self._own_buffers = list(self.parameters()), list(self.buffers())

    def rate(self, step: int) -> float:
        return self.record.lr * self.rate_factor(step)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        step, batches = self.record.step, self.options.accumulate_grad_batches
        within = batch_idx % batches
        # For a GPU that is not in use, torch.manual_seed spends milliseconds on saving a traceback.
        generators = torch.default_generator if self.device.type == "cpu" else torch
        generators.manual_seed(dropout_seed(self.seed, step * batches + within, self.world.rank))
        if within == 0:
            self._total, self._count = 0.0, 0.0
            self._buffers_before = [buffer.clone() for buffer in self._own_buffers]
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = self.rate(step) * group.get("factor", 1.0)

    def training_step(self, drawn: Drawn) -> Tensor:
        batch, counts = drawn
        total, count = (part * counts for part in self.task.loss(self._forward[0], batch))
        assert isinstance(total, Tensor)
        self._total, self._count = self._total + total.item(), self._count + float(count)
        # The step's true count is known only after its last batch on every rank. Until then the
        # last step's stands in, which keeps float16 gradients in range.
        batches = self.options.accumulate_grad_batches
        if not self.record.last_count:
            self.record.last_count = self.world.sum(float(count))[0] * batches or 1.0
        # Lightning divides by the number of batches, and DDP by the number of ranks.
        return total * (batches * self.world.size / self.record.last_count)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The gradients are summed and unscaled here, and not yet clipped."""
        record = self.record
        total, count = self.world.sum(self._total, self._count)
        self.loss, self.grad_norm = total / count if count else 0.0, math.nan
        record.step += 1
        if not math.isfinite(total):  # leave no trace of this step
            record.bad_steps += 1
            optimizer.zero_grad()
            for buffer, before in zip(self._own_buffers, self._buffers_before, strict=True):
                buffer.copy_(before)
            return
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        if count and count != record.last_count:
            for gradient in gradients:
                gradient.mul_(record.last_count / count)
            record.last_count = count
        record.bad_steps = 0
        record.add_loss(total, count)
        if (order := self.options.track_grad_norm) > 0:
            self.grad_norm = nn.utils.get_total_norm(gradients, order).item()

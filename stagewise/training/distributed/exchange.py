"""What a training step waits for: values from its device, and gradients from the other ranks."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor, distributed

from stagewise.training.distributed.world import World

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

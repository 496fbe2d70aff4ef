"""The optimizers: AdamW, and Muon for the hidden layers with AdamW for the rest."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.training.options import Train

MOMENTUM = 0.9
ADAM_RMS = 0.2  # of an update, which Muon's are scaled to, so that one rate serves both
QUINTIC, ROUNDS = (3.4445, -4.775, 2.0315), 5  # Jordan et al. (2024)


def build_optimizer(model: nn.Module, options: Train, device: torch.device) -> torch.optim.AdamW:
    """Group the weights by their share of the rate, and decay only matrices and kernels."""
    factors: Mapping[str, float] = getattr(model, "rate_factors", {})
    by_factor: dict[float, list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        factor = next((factors[start] for start in factors if name.startswith(start)), 1.0)
        by_factor.setdefault(factor, []).append(weight)
    hidden = _hidden_weights(model) if options.optimizer == "muon" else set()
    groups: list[dict[str, Any]] = []
    for factor, weights in by_factor.items():
        matrices = [weight for weight in weights if weight.ndim > 1 and weight not in hidden]
        others = [weight for weight in weights if weight.ndim <= 1]
        groups.append({"params": matrices, "factor": factor})
        groups.append({"params": others, "factor": factor, "weight_decay": 0.0})
        if own := [weight for weight in weights if weight in hidden]:
            groups.append({"params": own, "factor": factor, "muon": True})
    kind = Muon if hidden else torch.optim.AdamW
    return kind(groups, weight_decay=options.weight_decay, fused=device.type in ("cpu", "cuda"))


def _hidden_weights(model: nn.Module) -> set[Tensor]:
    """Take the model's `hidden_layers`, or else its convolutions and linear layers but the last."""
    layers = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    found = [it for it in model.modules() if isinstance(it, layers)][:-1]
    return {it.weight for it in getattr(model, "hidden_layers", found)}


class Muon(torch.optim.AdamW):
    """AdamW, except that groups marked `muon` move along their momentum made orthogonal.

    torch's own Muon takes no kernels, and computes in bfloat16, which crawls on many CPUs.
    """

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        own = [group for group in self.param_groups if group.get("muon")]
        taken = [
            (it, it.grad, group) for group in own for it in group["params"] if it.grad is not None
        ]
        for weight, gradient, group in taken:
            self._move(weight, gradient, group)
            weight.grad = None  # so that AdamW passes it over
        super().step()
        for weight, gradient, _ in taken:
            weight.grad = gradient
        return loss

    @torch.no_grad()
    def _move(self, weight: Tensor, gradient: Tensor, group: Mapping[str, Any]) -> None:
        if not (state := self.state[weight]):  # AdamW expects a step in every state that it loads
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
        update = orthogonal(ahead.flatten(1))
        size = group["lr"] * ADAM_RMS * max(update.shape) ** 0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update.reshape(weight.shape), alpha=size)


def orthogonal(matrix: Tensor) -> Tensor:
    """Bring all singular values to about 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonal(matrix.T).T
    x, (a, b, c) = matrix / (matrix.norm() + 1e-12), QUINTIC
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x

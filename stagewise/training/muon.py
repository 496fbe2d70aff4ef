"""The stock optimizers: AdamW, and Muon for the hidden layers with AdamW for the rest."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.training.options import Train
from stagewise.training.precision import is_emulated

MOMENTUM = 0.9
ADAM_RMS = 0.2  # of an update, which Muon's are scaled to, so that one rate serves both
FEWEST_ROWS_IN_16_BITS = 64  # on a CPU, whose 16-bit products take long to start
MOST_REPLAYED = 2**23  # numbers; larger stacks keep a GPU busy, and a graph would hold their memory
QUINTIC, ROUNDS = (3.4445, -4.775, 2.0315), 5  # Jordan et al. (2024)


def build_optimizer(
    model: nn.Module, options: Train, device: torch.device, dtype: str = "float32"
) -> "AdamW":
    """Build the stock optimizer. Only matrices and kernels decay."""
    rate_factors: Mapping[str, float] = getattr(model, "rate_factors", {})
    by_factor: dict[float, list[nn.Parameter]] = defaultdict(list)
    for name, weight in model.named_parameters():
        factors = [factor for prefix, factor in rate_factors.items() if name.startswith(prefix)]
        by_factor[factors[0] if factors else 1.0].append(weight)

    hidden = _hidden_weights(model) if options.optimizer == "muon" else set()
    groups: list[dict[str, Any]] = []
    for factor, weights in by_factor.items():
        rate = {"factor": factor, "lr": options.lr * factor}
        matrices = [weight for weight in weights if weight.ndim > 1 and weight not in hidden]
        vectors = [weight for weight in weights if weight.ndim <= 1]
        groups.append({"params": matrices, **rate})
        groups.append({"params": vectors, **rate, "weight_decay": 0.0})
        if orthogonalised := [weight for weight in weights if weight in hidden]:
            groups.append({"params": orthogonalised, **rate, "muon": True})
    is_fused = device.type in ("cpu", "cuda")
    arguments: dict[str, Any] = {
        "lr": options.lr,
        "weight_decay": options.weight_decay,
        "fused": is_fused,
    }
    if not hidden:
        return AdamW(groups, **arguments)
    in_16_bits = dtype == "bfloat16" and not is_emulated(dtype, device)
    return Muon(groups, torch.bfloat16 if in_16_bits else torch.float32, **arguments)


def _hidden_weights(model: nn.Module) -> set[Tensor]:
    """Take the model's `hidden_layers`, or else its convolutions and linear layers but the last."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    layers = [layer for layer in model.modules() if isinstance(layer, kinds)]
    return {layer.weight for layer in getattr(model, "hidden_layers", layers[:-1])}


class AdamW(torch.optim.AdamW):
    """Torch's AdamW, without the wrappers that hide its methods from `torch.compile`.

    They import the compiler, which takes as long as torch itself, and no optimizer is compiled.
    """

    add_param_group = unwrap(torch.optim.AdamW.add_param_group)
    zero_grad = unwrap(torch.optim.AdamW.zero_grad)
    state_dict = unwrap(torch.optim.AdamW.state_dict)
    load_state_dict = unwrap(torch.optim.AdamW.load_state_dict)
    step = _step_by_adamw = torch.no_grad()(unwrap(torch.optim.AdamW.step))


class Muon(AdamW):
    """AdamW, except that groups marked `muon` move along their momentum made orthogonal.

    That is done in `dtype`. torch's own Muon takes no kernels, and always computes in bfloat16,
    which crawls on many CPUs.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **arguments: Any) -> None:
        super().__init__(groups, **arguments)
        self.dtype = dtype

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"dtype": self.dtype}

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        gradients: dict[Tensor, Tensor | None] = {}
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group.get("muon") and weights:
                self._move(weights, group)
                gradients |= {weight: weight.grad for weight in weights}
        for weight in gradients:
            weight.grad = None  # so that AdamW passes it over
        self._step_by_adamw()
        for weight, gradient in gradients.items():
            weight.grad = gradient
        return loss

    @torch.no_grad()
    def _move(self, weights: list[Any], group: Mapping[str, Any]) -> None:
        """Take a step, with all matrices of one shape at once."""
        for weight in weights:
            if not self.state[weight]:  # AdamW expects a step in every state that it loads
                self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        ahead = torch._foreach_lerp(gradients, momenta, MOMENTUM)  # Nesterov's
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])

        by_shape = defaultdict(list)
        for weight, direction in zip(weights, ahead, strict=True):
            by_shape[weight.shape].append((_channels_last(weight), _channels_last(direction)))
        for pairs in by_shape.values():
            alike, directions = zip(*pairs, strict=True)
            stacked = torch.stack(directions)
            matrices = stacked.flatten(2)
            if not matrices.is_cpu or min(matrices.shape[1:]) >= FEWEST_ROWS_IN_16_BITS:
                matrices = matrices.to(self.dtype)
            is_replayed = matrices.is_cuda and matrices.numel() <= MOST_REPLAYED
            updates = (replayed if is_replayed else orthogonal)(matrices).to(stacked.dtype)
            size = group["lr"] * ADAM_RMS * max(updates.shape[1:]) ** 0.5
            torch._foreach_sub_(alike, updates.reshape(stacked.shape).unbind(), alpha=size)


def _channels_last(weight: Tensor) -> Tensor:
    """View a kernel as the stock networks store it. The order of a matrix's columns is free."""
    return weight.movedim(1, -1) if weight.ndim > 2 else weight


def orthogonal(matrices: Tensor) -> Tensor:
    """Bring the singular values of (batch, rows, columns) near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonal(matrices.mT).mT
    a, b, c = QUINTIC
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(ROUNDS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def replayed(matrices: Tensor) -> Tensor:
    """Run `orthogonal` as a CUDA graph, as its kernels take longer to launch than to run.

    The next call with this shape overwrites the result.
    """
    tf32 = torch.backends.cuda.matmul.allow_tf32
    given, graph, result = _recorded(matrices.shape, matrices.dtype, matrices.device, tf32)
    given.copy_(matrices)
    graph.replay()
    return result


@cache
def _recorded(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, _tf32: bool
) -> tuple[Tensor, torch.cuda.CUDAGraph, Tensor]:
    """Record the kernels, which differ with TF32. Return their input, graph and output."""
    given, graph = torch.zeros(shape, dtype=dtype, device=device), torch.cuda.CUDAGraph()
    orthogonal(given)  # cuBLAS cannot start while a graph is recorded
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # a loader's thread goes on
        return given, graph, orthogonal(given)

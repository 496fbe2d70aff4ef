"""A made-up input and its output, by which a model file knows the code that trained it."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from stages.console import lacks_memory, warn
from stages.engine.distributed.generators import borrowed_generators
from stages.engine.task import Task

TOLERANCE = 1e-4  # of the largest output


def make_example(task: Task, model: nn.Module) -> dict[str, Any] | None:
    """Compute the task's example, if it has one. That leaves the model on the CPU."""
    try:
        with borrowed_generators(0):
            given = apply_to_collection(task.example_input(), np.ndarray, torch.tensor)
        if given is None:
            return None
        if not is_plain(given):
            raise TypeError("it holds more than tensors, arrays and plain values")
        if not (output := _output(task, model, given)).isfinite().all():
            raise ValueError("its output is not finite")
    except Exception as error:  # which must not cost the training
        name = type(task).__name__
        warn(f"the model file cannot check its code, as {name}'s example failed: {error!r}")
        return None
    return {"input": given, "output": output}


def disagreement(task: Task, model: nn.Module, example: Mapping[str, Any]) -> str | None:
    """Say how this code fails the stored example, if it does."""
    try:
        output, stored = _output(task, model, example["input"]), example["output"]
    except Exception as error:
        if lacks_memory(error):
            raise
        return f"which fails on its stored example ({error!r})"
    if output.shape != stored.shape:
        return "which gives its stored example an output of another shape"
    gap, largest = (output - stored).abs().max(), stored.abs().max()
    if gap <= TOLERANCE * largest:
        return None
    return f"which gets its stored example wrong by {gap / largest:.2%}"


def is_plain(value: object) -> bool:
    """Tell whether it can be saved, and loaded again without running code."""
    try:
        torch.save(value, packed := io.BytesIO())
        packed.seek(0)
        torch.load(packed, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


@borrowed_generators(0)
def _output(task: Task, model: nn.Module, given: Any) -> Tensor:
    """Compute in float32 on the CPU, where machines differ least."""
    own = apply_to_collection(given, Tensor, torch.clone)
    # A program may have let oneDNN round float32 to 16 bits.
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return torch.as_tensor(task.example_output(model.cpu().eval(), own)).double().clone()
    finally:
        torch.backends.mkldnn.enabled = before

"""Rollouts of positions in memory. Those of tensors keep their gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from stagewise.core.console import Question, UserError, refuse_flags
from stagewise.core.flags import parse_options
from stagewise.core.params import Section
from stagewise.tasks.particles.checks import checked_trajectory
from stagewise.tasks.particles.features import Features
from stagewise.tasks.particles.predict import checked_steps, given_frames
from stagewise.tasks.particles.rollout import model_rollout
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.starts import box_with_bounds
from stagewise.tasks.particles.trajectories import MATERIAL, Trajectory

ARRAYS = "positions", "types", MATERIAL
WHERE = "the arrays"


class Counted(Section):
    steps: PositiveInt | None = None
    stride: PositiveInt | None = None


def predict_in_memory(
    model: nn.Module, features: Features, arrays: Sequence[Any], options: Mapping[str, Any]
) -> np.ndarray | Tensor:
    """Roll out from positions [step, particle, axis], with their types and properties."""
    scene = features.scene
    named = {*scene.properties, *scene.constants} - {MATERIAL}
    allowed = {*ARRAYS[len(arrays) :], *named, *Counted.model_fields, "bounds"}
    refuse_flags(options.keys() - allowed, "positions in memory")
    parts = dict(zip(ARRAYS, arrays, strict=False)) | dict(options)
    if "positions" not in parts or len(arrays) > len(ARRAYS):
        raise UserError(f"a particle simulator takes these arrays: {', '.join(ARRAYS)}")
    counted = parse_options(Counted, {name: parts.get(name) for name in Counted.model_fields})

    stride = _stride(counted.stride, scene)
    start = _checked(apply_to_collection(parts, Tensor, _values), named, scene).cut(every=stride)
    steps = checked_steps(features, WHERE, start, counted.steps)
    tensors = [part for part in tree_leaves(parts) if isinstance(part, Tensor)]
    with torch.set_grad_enabled(any(tensor.requires_grad for tensor in tensors)):
        torch.clear_autocast_cache()  # whose copies of the weights have no gradients
        positions = parts["positions"]
        frames = (
            positions[::stride] if isinstance(positions, Tensor) else torch.tensor(start.positions)
        )
        given = frames[: given_frames(features, len(frames))].cpu().double()
        start = replace(start, properties=start.properties | _tensor_properties(parts, start))
        rollout = torch.stack([*given, *model_rollout(model, features, given, start, steps)])
        rollout = rollout.to(frames) if frames.is_floating_point() else rollout
    return rollout if tensors else rollout.numpy()


def _values(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _stride(given: int | None, scene: Scene) -> int:
    if given is None and scene.stride > 1:
        raise Question(
            f"{WHERE}: the model steps by {scene.stride} frames of its source. Say what they hold:",
            {"the source's frames": f"stride={scene.stride}", "the model's steps": "stride=1"},
        )
    return given or 1


def _checked(parts: Mapping[str, Any], named: set[str], scene: Scene) -> Trajectory:
    known = scene.particle_types
    if "types" not in parts and len(known) > 1:
        raise UserError(f"give the particles' types too, as the model knows several: {known}")
    arrays = parts["positions"], parts.get("types", known[0])
    start = checked_trajectory(WHERE, "arrays", *arrays, parts.get(MATERIAL))
    by_name = {name: parts[name] for name in named & parts.keys()}
    properties = start.properties | checked_trajectory(WHERE, "arrays", *arrays, by_name).properties
    box = box_with_bounds(parts["bounds"], scene) if "bounds" in parts else None
    return replace(start, properties=properties, box=box)


def _tensor_properties(parts: Mapping[str, Any], start: Trajectory) -> dict[str, Any]:
    """Take again, with a value for each particle, the properties that were given as tensors."""
    given, material = dict(parts), parts.get(MATERIAL)
    if isinstance(material, Mapping):
        given |= material
    elif isinstance(material, Tensor) and MATERIAL not in start.properties:
        given |= {f"{MATERIAL}_{place}": column for place, column in enumerate(material.T)}
    return {
        name: given[name].cpu().double().flatten().expand(len(start.types))
        for name in start.properties
        if isinstance(given.get(name), Tensor)
    }

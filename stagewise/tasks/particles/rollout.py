"""Moving particles forward in time from their first frames."""

from collections.abc import Iterator

import numpy as np
from torch import nn

from stagewise.tasks.particles.box import Array
from stagewise.tasks.particles.model import Features
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.trajectories import Trajectory


def model_rollout(
    model: nn.Module, features: Features, start: Trajectory, steps: int
) -> Iterator[Array]:
    """Yield the frames that a network predicts after the first `history + 1`.

    Prescribed particles go where `start` has them, and stand still after its end.
    """
    scene, given = features.scene, features.history + 1
    box = scene.box_of(start)
    frames, prescribed = start.frames(0, given), ~scene.free(start.types)
    for step in range(given, given + steps):
        outputs = features.outputs(model, features.graph(frames, start))
        velocity = box.velocities(frames[-2:])[0] + features.accelerations(outputs)
        ahead = box.wrapped(frames[-1] + velocity)
        if prescribed.any():
            ahead[prescribed] = start.frame(min(step, len(start.positions) - 1))[prescribed]
        frames = np.concatenate([frames[1:], [ahead]])
        yield ahead


def free_fall(frames: Array, scene: Scene, gravity: Array, steps: int) -> Iterator[Array]:
    """Let the last of `frames` fall freely from its velocity. A wall stops motion towards it."""
    box = scene.box
    position, velocity = frames[-1], box.velocities(frames[-2:])[0]
    for _ in range(steps):
        velocity = velocity + gravity
        ahead = position + velocity
        position = np.where(box.periodic, ahead, ahead.clip(box.lower, box.upper))
        velocity = velocity * (position == ahead)
        yield box.wrapped(position)

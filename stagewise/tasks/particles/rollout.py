"""Moving particles forward in time from their first frames."""

from collections.abc import Callable, Iterator

import numpy as np
from torch import nn

from stagewise.tasks.particles.graphs import Features
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.trajectories import Array, Trajectory

Accelerate = Callable[[Array], Array]  # the latest frames → [particle, axis]


def roll_out(
    accelerate: Accelerate, start: Trajectory, scene: Scene, given: int, steps: int
) -> Iterator[Array]:
    """Yield the `steps` frames after the first `given`.

    Prescribed particles go where `start` has them, and stand still after its end.
    """
    frames, prescribed = start.frames(0, given), ~scene.free(start.types)
    for step in range(given, given + steps):
        velocity = scene.box.velocities(frames[-2:])[0] + accelerate(frames)
        ahead = scene.box.wrapped(frames[-1] + velocity)
        if prescribed.any():
            ahead[prescribed] = start.frame(min(step, len(start.positions) - 1))[prescribed]
        frames = np.concatenate([frames[1:], [ahead]])
        yield ahead


def model_rollout(
    model: nn.Module, features: Features, start: Trajectory, steps: int
) -> Iterator[Array]:
    """Yield the frames that a network predicts after the first `history + 1`."""

    def accelerate(frames: Array) -> Array:
        return features.accelerations(features.outputs(model, features.graph(frames, start)))

    return roll_out(accelerate, start, features.scene, features.history + 1, steps)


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

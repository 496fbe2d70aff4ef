"""Measuring the training trajectories: their motion, their spacing, and gravity."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from stages.particles.space import Box
from stages.particles.trajectory import Array, Trajectory

NEIGHBOURS = {2: 10, 3: 20}  # that a proposed radius gives, by the number of axes
FRAMES_SAMPLED = 4  # of each trajectory
TRAJECTORIES_SAMPLED = 50
STEADY = 0.01  # the most that an acceleration in free fall changes in a step
STEADY_SAMPLED = 1000  # of each trajectory
FALLING = 0.2  # the share of steady accelerations that must agree to be called gravity


@dataclass
class Moments:
    """Merged batch by batch, so that a large mean cannot swamp a small deviation."""

    count: int = 0
    mean: Any = 0.0
    _squares: Any = 0.0

    def add(self, values: Array) -> None:
        """[..., axis]"""
        if rows := values.size // values.shape[-1]:
            values, total = values.reshape(rows, -1), self.count + rows
            shift = values.mean(axis=0) - self.mean
            self._squares += rows * (values.var(axis=0) + shift**2 * self.count / total)
            self.mean, self.count = self.mean + shift * rows / total, total

    @property
    def std(self) -> Any:
        return np.sqrt(self._squares / max(self.count, 1))


@dataclass
class Motion:
    velocity: Moments = field(default_factory=Moments)
    acceleration: Moments = field(default_factory=Moments)

    def add(self, velocities: Array) -> None:
        self.velocity.add(velocities)
        self.acceleration.add(np.diff(velocities, axis=0))


def sampled_frames(trajectories: Iterable[Trajectory]) -> list[Array]:
    return [
        it.frame(step)
        for it in islice(trajectories, TRAJECTORIES_SAMPLED)
        for step in np.linspace(0, len(it.positions) - 1, FRAMES_SAMPLED, dtype=int)
    ]


def propose_radius(frames: Sequence[Array], box: Box) -> float:
    """Within which the median particle has the usual number of neighbours; 0 if none has any."""
    distances = [np.zeros(0)]
    for frame in (frame for frame in frames if len(frame) > 1):
        tree, rank = box.tree(frame), min(NEIGHBOURS[frame.shape[1]] + 1, len(frame))
        distances.append(tree.query(tree.data, [rank])[0].ravel())
    every = np.concatenate(distances)
    return float(f"{np.median(every):.3g}") if every.size else 0.0


def mean_neighbours(frames: Sequence[Array], box: Box, radius: float) -> float:
    pairs = sum(tree.count_neighbors(tree, radius) for tree in map(box.tree, frames))
    return float(pairs / sum(map(len, frames)) - 1)


def steady_accelerations(velocities: Array) -> Array:
    """[sample, axis] of those that stay the same for three steps, and are not nearly zero."""
    accelerations = np.diff(velocities, axis=0)
    sizes = np.linalg.norm(accelerations, axis=-1)
    same = np.linalg.norm(np.diff(accelerations, axis=0), axis=-1) < STEADY * sizes[1:]
    large = sizes[2:] > STEADY * sizes.max(initial=0)
    found = accelerations[2:][same[1:] & same[:-1] & large]
    return found[:: len(found) // STEADY_SAMPLED + 1]


def find_gravity(steady: Array) -> Array:
    """The most common steady acceleration, or zero if none stands out."""
    candidates = steady[:: len(steady) // 200 + 1]
    groups = (
        steady[np.linalg.norm(steady - it, axis=1) < 2 * STEADY * np.linalg.norm(it)]
        for it in candidates
    )
    largest = max(groups, key=len, default=steady)
    if len(largest) <= FALLING * len(steady):
        return np.zeros(steady.shape[1])
    return np.median(largest, axis=0)

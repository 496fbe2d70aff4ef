"""Measuring the scene of a data set: the motion in train, its spacing, and gravity."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from stagewise.core.console import UserError, note, progress, warn
from stagewise.tasks.particles.dataset.scene import Box, Scene
from stagewise.tasks.particles.dataset.store import Store
from stagewise.tasks.particles.dataset.trajectory import Array, Trajectory
from stagewise.tasks.particles.ingest.boundaries import find_box
from stagewise.tasks.particles.ingest.metadata import Metadata
from stagewise.tasks.particles.ingest.source import Convert

NEIGHBOURS = {2: 10, 3: 20}  # that a proposed radius gives, by the number of axes
FRAMES_SAMPLED = 4  # of each trajectory
TRAJECTORIES_SAMPLED = 50
STEADY = 0.01  # the most that an acceleration in free fall changes in a step
STEADY_SAMPLED = 1000  # of each trajectory
FALLING = 0.2  # the share of steady accelerations that must agree to be called gravity
USUAL_NEIGHBOURS = 1, 100


@dataclass
class Moments:
    """A mean and a deviation, merged by batches so that a large mean cannot swamp the deviation."""

    count: int = 0
    mean: Any = 0.0
    _squares: Any = 0.0

    def add(self, values: Array) -> None:
        """Take in more values, as [..., axis]."""
        if rows := values.size // values.shape[-1]:
            values, total = values.reshape(rows, -1), self.count + rows
            shift = values.mean(axis=0) - self.mean
            self._squares += rows * (values.var(axis=0) + shift**2 * self.count / total)
            self.mean, self.count = self.mean + shift * rows / total, total

    @property
    def std(self) -> Any:
        return np.sqrt(self._squares / max(self.count, 1))


def sampled_frames(trajectories: Iterable[Trajectory]) -> list[Array]:
    return [
        it.frame(step)
        for it in islice(trajectories, TRAJECTORIES_SAMPLED)
        for step in np.linspace(0, len(it.positions) - 1, FRAMES_SAMPLED, dtype=int)
    ]


def propose_radius(frames: Sequence[Array], box: Box) -> float:
    """Find the radius that gives the median particle its usual neighbours; 0 if none has any."""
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
    """Pick the accelerations [sample, axis] that last three steps, and are not nearly zero."""
    accelerations = np.diff(velocities, axis=0)
    sizes = np.linalg.norm(accelerations, axis=-1)
    same = np.linalg.norm(np.diff(accelerations, axis=0), axis=-1) < STEADY * sizes[1:]
    large = sizes[2:] > STEADY * sizes.max(initial=0)
    found = accelerations[2:][same[1:] & same[:-1] & large]
    return found[:: len(found) // STEADY_SAMPLED + 1]


def find_gravity(steady: Array) -> Array:
    """Find the most common steady acceleration, or zero if none stands out."""
    candidates = steady[:: len(steady) // 200 + 1]
    groups = (
        steady[np.linalg.norm(steady - it, axis=1) < 2 * STEADY * np.linalg.norm(it)]
        for it in candidates
    )
    largest = max(groups, key=len, default=steady)
    if len(largest) <= FALLING * len(steady):
        return np.zeros(steady.shape[1])
    return np.median(largest, axis=0)


def describe(train: Store, settings: Convert, metadata: Metadata) -> Scene:
    if max(train.steps.values()) < 3:
        raise UserError(f"{settings.source}: no trajectory of train has the 3 frames of one step")
    box, prescribed = find_box(train, settings, metadata), settings.prescribed
    if prescribed is None:
        prescribed = [-1, 1, 2] if metadata.is_lagrangebench else [3]

    free, every = ({"vel": Moments(), "acc": Moments()} for _ in range(2))  # of which particles
    material, steady = Moments(), list[Array]()
    types, materials = set[int](), set[float]()
    for it in progress(train, "statistics", len(train.steps), "trajectory"):
        velocities = box.velocities(it.frames())
        own = velocities[:, ~np.isin(it.types, prescribed)]
        for moments, values in ((every, velocities), (free, own)):
            moments["vel"].add(values)
            moments["acc"].add(np.diff(values, axis=0))
        if len(steady) < TRAJECTORIES_SAMPLED:
            steady.append(steady_accelerations(own))
        types.update(it.types.tolist())
        if it.material is not None:
            material.add(it.material.astype(float)[:, None])
            materials.update((it.material.min(), it.material.max()))
    if not np.any(free["acc"].std) and not np.any(free["acc"].mean):
        raise UserError(
            f"{settings.source}: no particle in train accelerates, but for those of the prescribed "
            f"types {prescribed} (convert.prescribed), so there is nothing to learn"
        )
    for name in free:
        metadata.check_moments(name, *((it[name].mean, it[name].std) for it in (free, every)))
    lengths = set(train.steps.values())
    return Scene(
        bounds=np.column_stack([box.lower, box.upper]).tolist(),
        periodic_boundary_conditions=box.periodic.tolist(),
        default_connectivity_radius=_radius(train, box, settings, metadata),
        vel_mean=free["vel"].mean.tolist(),
        vel_std=free["vel"].std.tolist(),
        acc_mean=free["acc"].mean.tolist(),
        acc_std=free["acc"].std.tolist(),
        gravity=find_gravity(np.concatenate(steady)).tolist(),
        particle_types=sorted(types),
        prescribed_types=prescribed,
        material_mean=np.sum(material.mean).item(),
        material_std=material.std.item() if len(materials) > 1 else 0.0,
        dim=len(box.lower),
        dt=metadata.positive("dt"),
        sequence_length=lengths.pop() if len(lengths) == 1 else None,
    )


def _radius(train: Store, box: Box, settings: Convert, metadata: Metadata) -> float:
    frames = sampled_frames(train)
    given = settings.radius or metadata.positive("default_connectivity_radius")
    proposed = propose_radius(frames, box) or float((box.upper - box.lower).max())
    radius = given or proposed
    count = mean_neighbours(frames, box, radius)
    effect = f"a radius of {radius:g} gives a particle {count:.1f} neighbours on average"
    if not given:
        note(f"{effect}; it is proposed, as none is given (convert.radius)")
    elif not USUAL_NEIGHBOURS[0] <= count <= USUAL_NEIGHBOURS[1]:
        warn(f"{effect}; {proposed:g} would be usual (convert.radius)")
    return radius

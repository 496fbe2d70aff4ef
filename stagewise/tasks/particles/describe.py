"""Finding the box that the training trajectories move in."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from stagewise.core.console import Question, UserError, listed, note, progress, warn
from stagewise.core.splits import SPLITS, Split
from stagewise.tasks.particles.convert import Convert
from stagewise.tasks.particles.metadata import Metadata
from stagewise.tasks.particles.scene import Box, Scene, shown
from stagewise.tasks.particles.trajectories import AXES, Array, Store, Trajectory

MARGIN = 0.05  # of the box: solvers let particles sink a little into a wall
FAR = 0.5  # of the box
ABRUPT = 5  # a wrap is this many times as long as the step before it


def find_box(train: Iterable[Trajectory], settings: Convert, metadata: Metadata) -> Box:
    """Take the box from the parameters, else from metadata.json, and else from train."""
    lowest, highest, jumps, jolts = _survey(train)
    dim, spans = len(lowest), highest - lowest
    bounds = _given(settings.bounds, "bounds", dim)
    if bounds is None:
        bounds = metadata.numbers("bounds", dim, 2)
        if bounds is not None and (bounds[:, 0] >= bounds[:, 1]).any():
            metadata.distrust("bounds", "each must be [lower, upper]")
            bounds = None
    sizes = spans if bounds is None else bounds[:, 1] - bounds[:, 0]
    wraps = (jumps > spans / 2) & (jumps > (1 - MARGIN) * sizes)

    stated = _given(settings.periodic, "periodic", dim)
    if stated is None:
        stated = metadata.periodic(dim)
    periodic = wraps if stated is None else stated.astype(bool)
    if stated is None:
        for axis in np.flatnonzero(wraps):
            note(f"particles jump across the box in {AXES[axis]}, so it is taken as periodic")
    fits = wraps & ((bounds is None) | (abs(jumps - sizes) <= 2 * jolts + 1e-5 * sizes))
    unexplained = np.where(periodic, (jumps > spans / 2) & ~fits, jumps > sizes / 2)
    for axis in np.flatnonzero(unexplained & (periodic | (settings.periodic is None))):
        closed = json.dumps((periodic & (np.arange(dim) != axis)).tolist())
        raise Question(
            f"{settings.source}: particles jump by {jumps[axis]:.3g} in {AXES[axis]}, which is no "
            "period of the box. Say which is true in params.yaml:",
            {
                "the axis is periodic": "convert.bounds, one period wide, and convert.periodic",
                "they leave and are put back": f"convert.periodic: {closed}",
            },
        )

    if bounds is None:
        lengths = np.where(periodic & wraps, np.maximum(jumps, spans), spans)
        bounds = np.column_stack([lowest, lowest + np.where(lengths > 0, lengths, spans.max())])
        note(f"no bounds are given, so they are the data's: {', '.join(map(shown, bounds))}")
    beyond = np.maximum(bounds[:, 0] - lowest, highest - bounds[:, 1]) > MARGIN * sizes
    for axis in np.flatnonzero(beyond & ~periodic & (spans > 0) & (settings.bounds is None)):
        extent = np.column_stack([lowest, highest]).tolist()
        raise Question(
            f"{metadata.path}: the bounds in {AXES[axis]} are {shown(bounds[axis])}, but particles "
            f"span {shown(extent[axis])}. Say which is true in params.yaml:",
            {
                "particles escape through the walls": f"convert.bounds: {bounds.tolist()}",
                "the walls are where the particles end": f"convert.bounds: {extent}",
            },
        )
    return Box(bounds.tolist(), periodic.tolist())


def _given(values: list[Any] | None, key: str, dim: int) -> Array | None:
    if values is not None and len(values) != dim:
        raise UserError(f"params.yaml: convert.{key} has {len(values)} axes, and the data {dim}")
    return None if values is None else np.array(values, float)


def check_inside(where: object, trajectories: Iterable[Trajectory], box: Box) -> None:
    """Warn of the first trajectory that cannot belong in train's box."""
    size = (box.upper - box.lower).max()
    for it in trajectories:
        frames = it.frames()
        if (box.to_walls(frames.reshape(-1, frames.shape[2])) < -FAR * size).any():
            cause = "lie far outside"
        elif (abs(box.velocities(frames)) > size / 2).any():
            cause = "jump across"
        else:
            continue
        warn(f"{where}: in {it.name}, particles {cause} the box; check its units and the bounds")
        return


def _survey(train: Iterable[Trajectory]) -> tuple[Array, Array, Array, Array]:
    """Find by axis the lowest and highest position, the longest abrupt jump or 0, and the largest
    acceleration that is far smaller than that, which is how well it tells a period."""
    found = []
    for trajectory in train:
        frames = trajectory.frames()
        steps = np.diff(frames, axis=0)
        changes = abs(np.diff(steps, axis=0))  # at a wrap, the period
        abrupt = abs(steps[1:]) > ABRUPT * abs(steps[:-1])
        jumps = changes.max(axis=(0, 1), where=abrupt, initial=0)
        jolts = changes.max(axis=(0, 1), where=changes < jumps / 2, initial=0)
        found.append((frames.min(axis=(0, 1)), frames.max(axis=(0, 1)), jumps, jolts))
    lowest, highest, jumps, jolts = np.swapaxes(found, 0, 1)
    return lowest.min(axis=0), highest.max(axis=0), jumps.max(axis=0), jolts.max(axis=0)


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


def check_held_out(stores: Mapping[Split, Store], scene: Scene) -> None:
    for split in SPLITS[1:]:
        check_inside(split, stores[split], scene.box)
        types = {n for it in stores[split] for n in it.types.tolist()}
        if new := types - set(scene.particle_types):
            warn(f"{split} has particles of type {listed(map(str, sorted(new)))}, and train none")

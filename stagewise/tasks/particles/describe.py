"""Measuring a data set's box, motion, spacing and gravity, and checking its metadata.json."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import (
    Question,
    UserError,
    counted,
    explaining,
    listed,
    note,
    progress,
    warn,
)
from stagewise.core.nesting import parse_json
from stagewise.core.splits import SPLITS, Split
from stagewise.tasks.particles.box import AXES, Array, Box, format_vector
from stagewise.tasks.particles.convert import Convert
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.trajectories import METADATA, Store, Trajectory

MARGIN = 0.05  # of the box: solvers let particles sink a little into a wall
TOLERANCE = 0.1  # of a standard deviation, for the moments in metadata.json
ABRUPT = 5  # a wrap is this many times as long as the step before it

NEIGHBOURS = {2: 10, 3: 20}  # that a proposed radius gives, by the number of axes
FEWEST_NEIGHBOURS, MOST_NEIGHBOURS = 1, 100  # that are usual
FRAMES_SAMPLED = 4  # of each trajectory
TRAJECTORIES_SAMPLED = 50

STEADY = 0.01  # the most that an acceleration in free fall changes in a step
STEADY_SAMPLED = 1000  # of each trajectory
FALLING = 0.2  # the share of steady accelerations that must agree to be called gravity


def describe(
    stores: Mapping[Split, Store], files: Mapping[Split, Path], settings: Convert
) -> Scene:
    """Measure the scene on train, and warn where metadata.json, valid or test disagree with it."""
    # Only a folder has one, as DVC would not see a change to a metadata.json beside a single file.
    metadata = Metadata(Path(settings.source) / METADATA)
    scene = _measure_scene(stores["train"], settings, metadata)

    # Train no longer has its stated sizes if another split was taken from it.
    untouched = [split for split in files if split != "train" or len(files) == len(SPLITS)]
    lengths = {split: list(stores[split].steps.values()) for split in sorted(untouched)}
    metadata.check_sizes(scene.dim, lengths)
    for split in SPLITS[1:]:
        _check_inside(split, stores[split], scene.box)
        types = np.concatenate([np.unique(trajectory.types) for trajectory in stores[split]])
        if unknown := scene.unknown(types):
            warn(f"{split} has particles of type {unknown}, and train none")
    return scene


def summarise(stores: Mapping[Split, Store], scene: Scene) -> str:
    sizes = ", ".join(f"{len(store.steps):,} {split}" for split, store in stores.items())
    types = counted(len(scene.particle_types), "particle type")
    if prescribed := sorted(set(scene.particle_types) & set(scene.prescribed_types)):
        types += f", of which {prescribed} prescribed"
    return f"{sizes} trajectories in {scene.dim}-D, with {types}"


def _check_inside(split: Split, store: Store, box: Box) -> None:
    """Warn of the first trajectory that cannot belong in train's box."""
    for trajectory in store:
        frames = trajectory.frames()
        if box.any_far_outside(frames.reshape(-1, frames.shape[2])):
            cause = "lie far outside"
        elif (abs(box.velocities(frames)) > box.longest_side / 2).any():
            cause = "jump across"
        else:
            continue
        warn(
            f"{split}: in {trajectory.name}, particles {cause} the box; check its units and the "
            "bounds"
        )
        return


@dataclass
class Moments:
    """A mean and a deviation, merged by batches so that a large mean cannot swamp the deviation."""

    count: int = 0
    mean: Any = 0.0
    _squares: Any = 0.0

    def add(self, values: Array) -> None:
        """Take in more values, as [..., axis]."""
        if not values.size:
            return
        values = values.reshape(-1, values.shape[-1])
        added, total = len(values), self.count + len(values)
        shift = values.mean(axis=0) - self.mean
        self._squares += added * (values.var(axis=0) + shift**2 * self.count / total)
        self.mean, self.count = self.mean + shift * added / total, total

    @property
    def std(self) -> Any:
        return np.sqrt(self._squares / max(self.count, 1))

    def fits(self, moment: str, stated: Array) -> bool:
        return (abs(stated - getattr(self, moment)) <= TOLERANCE * self.std).all()


class Motion:
    def __init__(self) -> None:
        self.velocity, self.acceleration = Moments(), Moments()

    def add(self, velocities: Array) -> None:
        """Take in a trajectory's velocities, as [step, particle, axis]."""
        self.velocity.add(velocities)
        self.acceleration.add(np.diff(velocities, axis=0))


class Metadata:
    """The contents of a metadata.json that need not exist. A key that is null counts as absent."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with explaining(path, "is not valid JSON; mend or remove it", ValueError):
            top = parse_json(path.read_bytes()) if path.exists() else {}
        if not isinstance(top, dict):
            raise UserError(f"{path}: expected an object with keys such as bounds")
        # GNS may nest the keys under `train` and `rollout`.
        train, rollout = _stated(top.get("train")), _stated(top.get("rollout"))
        self.values = rollout | _stated(top) | train
        self._rollout_values = train | _stated(top) | rollout

    def periodic(self, dim: int) -> Array | None:
        key = "periodic_boundary_conditions"
        if isinstance(self.values.get(key), list):
            del self.values[key][dim:]  # LagrangeBench lists three axes in 2-D too
        return self.numbers(key, dim)

    @property
    def is_lagrangebench(self) -> bool:
        return "sequence_length_train" in self.values

    def numbers(self, key: str, *shape: int) -> Array | None:
        """Give a key's value if it is finite and has this shape. Warn of any other value."""
        if key not in self.values:
            return None
        try:
            values = np.array(self.values[key], float)
            if values.shape == shape and np.isfinite(values).all():
                return values
        except (TypeError, ValueError):
            pass
        expected = f"{'×'.join(map(str, shape))} numbers" if shape else "a number"
        self.distrust(key, f"the data needs {expected}")
        return None

    def positive(self, key: str) -> float | None:
        value = self.numbers(key)
        if value is not None and value <= 0:
            self.distrust(key, "it must be positive")
            return None
        return None if value is None else float(value)

    def distrust(self, key: str, cause: str) -> None:
        warn(f"{self.path}: {key} is {json.dumps(self.values[key])}, but {cause}; it is not used")

    def check_sizes(self, dim: int, steps: Mapping[Split, Sequence[int]]) -> None:
        """Warn of wrong sizes. `steps` has each trajectory's length, by splits that have a file."""
        if self.values.get("dim", dim) != dim:
            self.distrust("dim", f"the positions have {dim} axes")
        for split, lengths in steps.items():
            values = self.values if split == "train" else self._rollout_values
            measured = {
                "sequence_length": set(lengths),
                f"sequence_length_{split}": set(lengths),
                f"num_trajs_{split}": {len(lengths)},
            }
            for key, found in measured.items():
                if key in values and [values[key]] != list(found):
                    stated, true = json.dumps(values[key]), listed(map(str, sorted(found)))
                    warn(f"{self.path}: {key} is {stated}, but {split} has {true}")

    def check_moments(self, name: str, free: Moments, everything: Moments) -> None:
        """Warn unless the stated moments are those of the free particles, or of all."""
        for moment in ("mean", "std"):
            key = f"{name}_{moment}"
            stated = self.numbers(key, len(free.mean))
            if stated is None:
                continue
            if not free.fits(moment, stated) and not everything.fits(moment, stated):
                self.distrust(key, f"train has {format_vector(getattr(free, moment))}")


def _stated(section: Any) -> dict[str, Any]:
    if not isinstance(section, dict):
        return {}
    return {key: value for key, value in section.items() if value is not None}


def _measure_scene(train: Store, settings: Convert, metadata: Metadata) -> Scene:
    lengths = set(train.steps.values())
    if max(lengths) < 3:
        raise UserError(f"{settings.source}: no trajectory of train has the 3 frames of one step")
    box = _find_box(Survey(train), settings, metadata)
    prescribed = settings.prescribed
    if prescribed is None:
        prescribed = [-1, 1, 2] if metadata.is_lagrangebench else [3]

    free, everything = Motion(), Motion()
    properties, extremes = defaultdict[str, Moments](Moments), defaultdict[str, set[float]](set)
    steady: list[Array] = []
    types = set[int]()
    for trajectory in progress(train, "statistics", len(train.steps), "trajectory"):
        velocities = box.velocities(trajectory.frames())
        free_velocities = velocities[:, ~np.isin(trajectory.types, prescribed)]
        everything.add(velocities)
        free.add(free_velocities)
        if len(steady) < TRAJECTORIES_SAMPLED:
            steady.append(_steady_accelerations(free_velocities))
        types.update(trajectory.types.tolist())
        for name, values in trajectory.properties.items():
            properties[name].add(values.astype(float)[:, None])
            extremes[name].update((values.min(), values.max()))

    if not np.any(free.acceleration.std) and not np.any(free.acceleration.mean):
        raise UserError(
            f"{settings.source}: no particle in train accelerates, but for those of the prescribed "
            f"types {prescribed} (convert.prescribed), so there is nothing to learn"
        )
    metadata.check_moments("vel", free.velocity, everything.velocity)
    metadata.check_moments("acc", free.acceleration, everything.acceleration)
    return Scene(
        bounds=np.column_stack([box.lower, box.upper]).tolist(),
        periodic_boundary_conditions=box.periodic.tolist(),
        default_connectivity_radius=_choose_radius(train, box, settings, metadata),
        vel_mean=free.velocity.mean.tolist(),
        vel_std=free.velocity.std.tolist(),
        acc_mean=free.acceleration.mean.tolist(),
        acc_std=free.acceleration.std.tolist(),
        gravity=_find_gravity(np.concatenate(steady)).tolist(),
        particle_types=sorted(types),
        prescribed_types=prescribed,
        properties={
            name: [moments.mean.item(), moments.std.item()]
            for name, moments in sorted(properties.items())
            if len(extremes[name]) > 1
        },
        dim=len(box.lower),
        dt=metadata.positive("dt"),
        sequence_length=lengths.pop() if len(lengths) == 1 else None,
    )


class Survey:
    """What trajectories show of their box, by axis.

    `jumps` is the longest abrupt jump, or 0. `jolts` is the largest acceleration far below that,
    which is how well a jump tells a period.
    """

    def __init__(self, trajectories: Iterable[Trajectory]) -> None:
        rows = []
        for trajectory in trajectories:
            frames = trajectory.frames()
            steps = np.diff(frames, axis=0)
            changes = abs(np.diff(steps, axis=0))  # at a wrap, the period
            abrupt = abs(steps[1:]) > ABRUPT * abs(steps[:-1])
            jumps = changes.max(axis=(0, 1), where=abrupt, initial=0)
            jolts = changes.max(axis=(0, 1), where=changes < jumps / 2, initial=0)
            rows.append((frames.min(axis=(0, 1)), frames.max(axis=(0, 1)), jumps, jolts))
        self.lowest = np.min(rows, axis=0)[0]
        _, self.highest, self.jumps, self.jolts = np.max(rows, axis=0)
        self.spans = self.highest - self.lowest


def _find_box(survey: Survey, settings: Convert, metadata: Metadata) -> Box:
    """Take the box from the parameters, else from metadata.json, and else from train."""
    jumps, spans, dim = survey.jumps, survey.spans, len(survey.spans)
    bounds = _stated_bounds(settings, metadata, dim)
    sizes = spans if bounds is None else bounds[:, 1] - bounds[:, 0]
    wraps = (jumps > spans / 2) & (jumps > (1 - MARGIN) * sizes)

    stated = _parameter_by_axis(settings.periodic, "periodic", dim)
    if stated is None:
        stated = metadata.periodic(dim)
    if stated is None:
        for axis in np.flatnonzero(wraps):
            note(f"particles jump across the box in {AXES[axis]}, so it is taken as periodic")
    periodic = wraps if stated is None else stated.astype(bool)

    is_period = wraps & ((bounds is None) | (abs(jumps - sizes) <= 2 * survey.jolts + 1e-5 * sizes))
    wrong_period = periodic & (jumps > spans / 2) & ~is_period
    through_walls = ~periodic & (jumps > sizes / 2) & (settings.periodic is None)
    if (unexplained := wrong_period | through_walls).any():
        axis, closed = unexplained.argmax(), periodic.tolist()
        closed[axis] = False
        raise Question(
            f"{settings.source}: particles jump by {jumps[axis]:.3g} in {AXES[axis]}, which is no "
            "period of the box. Say which is true in params.yaml:",
            {
                "the axis is periodic": "convert.bounds, one period wide, and convert.periodic",
                "they leave and are put back": f"convert.periodic: {json.dumps(closed)}",
            },
        )

    if bounds is None:
        lengths = np.where(periodic & wraps, np.maximum(jumps, spans), spans)
        lengths = np.where(lengths > 0, lengths, spans.max())
        bounds = np.column_stack([survey.lowest, survey.lowest + lengths])
        shown = ", ".join(map(format_vector, bounds))
        note(f"no bounds are given, so they are the data's: {shown}")
    elif settings.bounds is None:
        _ask_about_escapes(bounds, periodic, survey, metadata.path)
    return Box(bounds.tolist(), periodic.tolist())


def _stated_bounds(settings: Convert, metadata: Metadata, dim: int) -> Array | None:
    if settings.bounds is not None:
        return _parameter_by_axis(settings.bounds, "bounds", dim)
    bounds = metadata.numbers("bounds", dim, 2)
    if bounds is not None and (bounds[:, 0] >= bounds[:, 1]).any():
        metadata.distrust("bounds", "each must be [lower, upper]")
        return None
    return bounds


def _parameter_by_axis(values: list[Any] | None, key: str, dim: int) -> Array | None:
    if values is not None and len(values) != dim:
        raise UserError(f"params.yaml: convert.{key} has {len(values)} axes, and the data {dim}")
    return None if values is None else np.array(values, float)


def _ask_about_escapes(
    bounds: Array, periodic: NDArray[np.bool_], survey: Survey, metadata: Path
) -> None:
    """Stop if particles lie beyond the walls that metadata.json states."""
    lower, upper = bounds.T
    overshoot = np.maximum(lower - survey.lowest, survey.highest - upper)
    escapes = (overshoot > MARGIN * (upper - lower)) & ~periodic & (survey.spans > 0)
    if not escapes.any():
        return
    axis = int(escapes.argmax())
    extent = np.column_stack([survey.lowest, survey.highest]).tolist()
    raise Question(
        f"{metadata}: the bounds in {AXES[axis]} are {format_vector(bounds[axis])}, but particles "
        f"span {format_vector(extent[axis])}. Say which is true in params.yaml:",
        {
            "particles escape through the walls": f"convert.bounds: {bounds.tolist()}",
            "the walls are where the particles end": f"convert.bounds: {extent}",
        },
    )


def _choose_radius(train: Store, box: Box, settings: Convert, metadata: Metadata) -> float:
    """Take the connectivity radius from the parameters or metadata.json, or else propose one."""
    frames = []
    for trajectory in islice(train, TRAJECTORIES_SAMPLED):
        steps = np.linspace(0, len(trajectory.positions) - 1, FRAMES_SAMPLED, dtype=int)
        frames += [trajectory.frame(step) for step in steps]
    given = settings.radius or metadata.positive("default_connectivity_radius")
    proposed = _propose_radius(frames, box) or float(box.longest_side)
    radius = given or proposed

    pairs = sum(tree.count_neighbors(tree, radius) for tree in map(box.tree, frames))
    neighbours = pairs / sum(map(len, frames)) - 1
    effect = f"a radius of {radius:g} gives a particle {neighbours:.1f} neighbours on average"
    if not given:
        note(f"{effect}; it is proposed, as none is given (convert.radius)")
    elif not FEWEST_NEIGHBOURS <= neighbours <= MOST_NEIGHBOURS:
        warn(f"{effect}; {proposed:g} would be usual (convert.radius)")
    return radius


def _propose_radius(frames: Sequence[Array], box: Box) -> float:
    """Find the radius that gives the median particle its usual neighbours; 0 if none has any."""
    distances = []
    for frame in frames:
        particles, dim = frame.shape
        if particles > 1:
            tree, rank = box.tree(frame), min(NEIGHBOURS[dim] + 1, particles)
            distances.append(tree.query(tree.data, [rank])[0].ravel())
    return float(f"{np.median(np.concatenate(distances)):.3g}") if distances else 0.0


def _steady_accelerations(velocities: Array) -> Array:
    """Pick the accelerations [sample, axis] that last three steps, and are not nearly zero."""
    accelerations = np.diff(velocities, axis=0)
    sizes = np.linalg.norm(accelerations, axis=-1)
    same = np.linalg.norm(np.diff(accelerations, axis=0), axis=-1) < STEADY * sizes[1:]
    large = sizes[2:] > STEADY * sizes.max(initial=0)
    steady = accelerations[2:][same[1:] & same[:-1] & large]
    return steady[:: len(steady) // STEADY_SAMPLED + 1]


def _find_gravity(steady: Array) -> Array:
    """Find the most common steady acceleration, or zero if none stands out."""
    largest_group = steady[:0]
    for candidate in steady[:: len(steady) // 200 + 1]:
        gaps = np.linalg.norm(steady - candidate, axis=1)
        group = steady[gaps < 2 * STEADY * np.linalg.norm(candidate)]
        if len(group) > len(largest_group):
            largest_group = group
    if len(largest_group) <= FALLING * len(steady):
        return np.zeros(steady.shape[1])
    return np.median(largest_group, axis=0)

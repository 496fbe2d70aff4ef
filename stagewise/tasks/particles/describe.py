"""Measuring a data set's box, motion and gravity on train, and checking the other splits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.core.console import UserError, counted, note, progress
from stagewise.core.splits import SPLITS, Split
from stagewise.tasks.particles.box import MARGIN, Array, Box, format_bounds, format_vector
from stagewise.tasks.particles.convert import Convert, Source
from stagewise.tasks.particles.interactions import with_interactions
from stagewise.tasks.particles.metadata import Metadata
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.survey import FAR, Survey, ask_about_escapes, find_box, misfit
from stagewise.tasks.particles.trajectories import METADATA, Store, Trajectory

TOLERANCE = 0.1  # of a standard deviation, for the moments in metadata.json

TRAJECTORIES_SAMPLED = 50

STEADY = 0.01  # the most that an acceleration in free fall changes in a step
STEADY_SAMPLED = 1000  # of each trajectory
FALLING = 0.2  # the share of steady accelerations that must agree to be called gravity


def describe(
    stores: Mapping[Split, Store], files: Mapping[Split, Source], settings: Convert
) -> Scene:
    """Measure the scene on train. Stop if a trajectory does not fit it; doubt metadata.json."""
    # Only a folder has one, as DVC would not see a change to a metadata.json beside a single file.
    metadata = Metadata(Path(settings.source) / METADATA)
    scene = _measure_scene(stores["train"], settings, metadata)
    if settings.bounds or settings.periodic:
        stated = next(files["train"].read()).box
        replaced = stated.bounds if stated else metadata.bounds(scene.dim)
        scene = replace(scene, replaced_bounds=None if replaced is None else replaced.tolist())
    if (force := Path(settings.source, "force.py")).exists():  # as LagrangeBench has
        note(f"{force}: is never run; the model is shown where particles are, to learn that force")
        scene = replace(scene, force_varies=True)

    if settings.stride == 1:
        # Train no longer has its stated sizes if another split was taken from it.
        untouched = [split for split in files if split != "train" or len(files) == len(SPLITS)]
        lengths = {split: list(stores[split].steps.values()) for split in sorted(untouched)}
        metadata.check_sizes(scene.dim, lengths)
    for split, store in stores.items():
        for trajectory in store:
            _require_fit(f"{settings.source}: {split}: {trajectory.name}", trajectory, scene)
    radius = settings.radius or metadata.positive("default_connectivity_radius")
    return with_interactions(scene, stores["train"], radius)


def summarise(stores: Mapping[Split, Store], scene: Scene) -> str:
    sizes = ", ".join(f"{len(store.steps):,} {split}" for split, store in stores.items())
    types = counted(len(scene.particle_types), "particle type")
    if prescribed := sorted(set(scene.particle_types) & set(scene.prescribed_types)):
        types += f" ({scene.named(prescribed)} prescribed)"
    properties = "".join(f" and {name}" for name in scene.properties)
    explained = f"a pair force explains {1 - scene.unexplained:.1%} of the accelerations"
    return f"{sizes} trajectories in {scene.dim}-D, with {types}{properties}; {explained}"


def _require_fit(where: str, trajectory: Trajectory, scene: Scene) -> None:
    if unknown := scene.unknown(trajectory.types):
        raise UserError(
            f"{where}: has particles of type {unknown}, and train has none, so no model could "
            "learn them; put such a run in train, or leave this one out"
        )
    if cause := misfit(trajectory, scene):
        bounds = format_bounds(scene.box_of(trajectory).bounds)
        raise UserError(
            f"{where}: {cause}, so its box is not {bounds}. Check its units, or set convert.bounds"
            "; runs in other boxes need files that state theirs, such as dumps"
        )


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


def _check_moments(metadata: Metadata, name: str, free: Moments, everything: Moments) -> None:
    """Warn unless the stated moments are those of the free particles, or of all."""
    for moment in ("mean", "std"):
        key = f"{name}_{moment}"
        stated = metadata.numbers(key, len(free.mean))
        if stated is None:
            continue
        if not free.fits(moment, stated) and not everything.fits(moment, stated):
            metadata.distrust(key, f"train has {format_vector(getattr(free, moment))}")


def _measure_scene(train: Store, settings: Convert, metadata: Metadata) -> Scene:
    lengths = set(train.steps.values())
    if max(lengths) < 3:
        raise UserError(f"{settings.source}: no trajectory of train has the 3 frames of one step")
    survey, longest = Survey(train), train[max(train.steps, key=train.steps.__getitem__)]
    boxes = [trajectory.box for trajectory in train if trajectory.box]
    box = _largest_box(boxes, survey) if boxes else find_box(survey, settings, metadata)
    if boxes and not settings.bounds:
        union = np.column_stack(
            [np.min([own.lower for own in boxes], 0), np.max([own.upper for own in boxes], 0)]
        )
        ask_about_escapes(Box(union, box.periodic, box.open_sides), survey, Path(settings.source))
    prescribed = _prescribed_types(train, settings, metadata)

    free, everything = Motion(), Motion()
    steady: list[Array] = []
    types, overshoot = set[int](), 0.0
    for trajectory in progress(train, "statistics", len(train.steps), "trajectory"):
        frames, own_box = trajectory.frames(), trajectory.box or box
        velocities = own_box.velocities(frames)
        free_velocities = velocities[:, ~np.isin(trajectory.types, prescribed)]
        everything.add(velocities)
        free.add(free_velocities)
        if len(steady) < TRAJECTORIES_SAMPLED:
            steady.append(_steady_accelerations(free_velocities))
        types.update(trajectory.types.tolist())
        overshoot = max(overshoot, own_box.overshoot(frames))

    if not np.any(free.acceleration.std) and not np.any(free.acceleration.mean):
        raise UserError(
            f"{settings.source}: no particle in train accelerates, but for those of the prescribed "
            f"types {prescribed} (convert.prescribed), so there is nothing to learn"
        )
    if settings.stride == 1:
        _check_moments(metadata, "vel", free.velocity, everything.velocity)
        _check_moments(metadata, "acc", free.acceleration, everything.acceleration)
    properties, constants = _measure_properties(train)
    walls_are_stated = not settings.bounds and (bool(boxes) or "bounds" in metadata.values)
    stated_dt = metadata.positive("dt")
    return Scene(
        bounds=box.bounds.tolist(),
        periodic_boundary_conditions=box.periodic.tolist(),
        default_connectivity_radius=0.0,  # until the interactions are measured
        vel_mean=free.velocity.mean.tolist(),
        vel_std=free.velocity.std.tolist(),
        acc_mean=free.acceleration.mean.tolist(),
        acc_std=free.acceleration.std.tolist(),
        gravity=_find_gravity(np.concatenate(steady)).tolist(),
        particle_types=sorted(types),
        prescribed_types=prescribed,
        properties=properties,
        dim=len(box.lower),
        dt=longest.dt or (stated_dt and stated_dt * settings.stride),
        sequence_length=lengths.pop() if len(lengths) == 1 else None,
        stride=longest.stride,
        timesteps_per_frame=longest.timesteps_per_frame,
        constants=constants,
        type_names=list(longest.type_names),
        has_gns_types=longest.has_gns_types,
        open_sides=box.open_sides.tolist(),
        boxes_vary=not all(box.has_bounds(other.bounds) for other in boxes),
        walls_are_stated=walls_are_stated,
        leeway=overshoot + float(box.longest_side) * (MARGIN if walls_are_stated else FAR),
        extents=survey.extents.tolist(),
        puts_back=settings.periodic is not None,
    )


def _largest_box(boxes: Sequence[Box], survey: Survey) -> Box:
    """Choose among train's own boxes, and put the open sides where its particles end."""
    ends = np.column_stack([survey.lowest, survey.highest])
    choices = [np.where(box.open_sides, ends, box.bounds) for box in boxes]
    bounds = max(choices, key=lambda bounds: np.diff(bounds).prod())
    return Box(bounds, boxes[0].periodic, boxes[0].open_sides)


def _prescribed_types(train: Store, settings: Convert, metadata: Metadata) -> list[int]:
    """Take the parameter, or else the format's convention and the types that never move."""
    if settings.prescribed is not None:
        return settings.prescribed
    marked = [3] if next(iter(train)).has_gns_types else []
    if metadata.is_lagrangebench:
        marked = [-1, 1, 2]
    types, moving = set[int](), set[int]()
    for trajectory in train:
        types.update(trajectory.types.tolist())
        moving.update(trajectory.types[np.ptp(trajectory.frames(), axis=0).any(axis=1)].tolist())
    if still := sorted(types - moving - set(marked)):
        note(f"the types {still} never move in train, so they are prescribed (convert.prescribed)")
    return sorted([*marked, *still])


def _measure_properties(train: Store) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Give the [mean, std] of each property that varies, and the value of each other."""
    moments, extremes = defaultdict[str, Moments](Moments), defaultdict[str, set[float]](set)
    for trajectory in train:
        for name, values in sorted(trajectory.properties.items()):
            moments[name].add(values.astype(float)[:, None])
            extremes[name].update((float(values.min()), float(values.max())))
    constants = {name: min(values) for name, values in extremes.items() if len(values) == 1}
    varying = (name for name in moments if name not in constants)
    return {
        name: [moments[name].mean.item(), moments[name].std.item()] for name in varying
    }, constants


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

"""Bringing new trajectories into a model's terms: its interval, its types, and a box."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.core.console import Question, UserError, explaining, listed, note
from stagewise.tasks.particles.box import MARGIN, Box, format_bounds
from stagewise.tasks.particles.metadata import Metadata
from stagewise.tasks.particles.readers import read_trajectories
from stagewise.tasks.particles.runs import EVEN
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.spec import PredictFlags
from stagewise.tasks.particles.survey import misfit
from stagewise.tasks.particles.trajectories import METADATA, Trajectory

SAME = 1e-4  # of a property, which files round


def read_starts(
    inputs: Sequence[Path], scene: Scene, flags: PredictFlags
) -> Iterator[tuple[str, Trajectory]]:
    """Yield where each trajectory is, and the trajectory under a name that no other has."""
    wanted = {*scene.properties, *scene.constants}
    for number, path in enumerate(inputs):
        metadata = Metadata((path if path.is_dir() else path.parent) / METADATA, for_rollouts=True)
        prefix = f"{number}_{path.stem}_" if len(inputs) > 1 else ""
        for start in read_trajectories(path, flags.trajectory, wanted):
            where = f"{path}: {start.name}"
            _require_dim(where, start, scene)
            if flags.bounds:
                box: Box | None = box_with_bounds(flags.bounds, scene)
            else:
                box = _chosen_box(where, start.box or _box_beside(metadata, scene), scene)
            start = _with_known_types(where, _at_interval(where, start, scene, metadata), scene)
            yield where, replace(start, name=prefix + start.name, box=box)


def require_fit(where: str, start: Trajectory, scene: Scene) -> None:
    """Stop unless the model can roll this out. Without a box of its own, it gets the model's."""
    _require_dim(where, start, scene)
    if lacking := scene.properties.keys() - start.properties.keys():
        raise UserError(f"{where}: has no {min(lacking)} property, and the model needs one")
    for name, value in scene.constants.items():
        if not np.allclose(start.properties.get(name, value), value, rtol=SAME, atol=0):
            raise UserError(
                f"{where}: has another {name} than {value:g}, the only one that the model has "
                "seen; train on runs in which it varies"
            )
    if unknown := scene.unknown(start.types):
        raise _unseen(where, unknown, scene)
    if start.box is None and scene.boxes_vary:
        raise _ask_for_box(f"{where}: states no box, and the model was trained in several", scene)
    if cause := misfit(start, scene):
        bounds = format_bounds(scene.box_of(start).bounds)
        raise _ask_for_box(f"{where}: {cause}, so its box is not {bounds}; check its units", scene)


def _require_dim(where: str, start: Trajectory, scene: Scene) -> None:
    if (dim := start.positions.shape[2]) != scene.dim:
        raise UserError(f"{where}: is {dim}-D, and the model is {scene.dim}-D")


def _unseen(where: str, types: str, scene: Scene) -> UserError:
    known = scene.named(scene.particle_types)
    return UserError(f"{where}: the model never saw particles of type {types}; it knows {known}")


def _ask_for_box(cause: str, scene: Scene) -> Question:
    return Question(
        f"{cause}. Say where its sides are:",
        {
            "in the model's box": f"--bounds '{format_bounds(scene.bounds)}'",
            "in another": "--bounds with its own [lower, upper] for each axis",
        },
    )


def box_with_bounds(given: Any, scene: Scene) -> Box:
    """Make a box like the model's from `--bounds`, as text or as numbers."""
    expected = f"expected [lower, upper] for each axis, as in '{format_bounds(scene.bounds)}'"
    with explaining("--bounds", expected, ValueError, TypeError):
        values = json.loads(given) if isinstance(given, str) else given
        bounds = np.array(values, float).reshape(scene.dim, 2)
    if not np.isfinite(bounds).all() or (bounds[:, 0] >= bounds[:, 1]).any():
        raise UserError(f"--bounds: {expected}")
    return Box(bounds, scene.box.periodic, scene.open_sides)


def _box_beside(metadata: Metadata, scene: Scene) -> Box | None:
    """Give the box of a metadata.json, unless it is the model's, which the particles must fit."""
    bounds, periodic = metadata.bounds(scene.dim), metadata.periodic(scene.dim)
    if bounds is None:
        return None
    box = Box(bounds, scene.box.periodic if periodic is None else periodic, scene.open_sides)
    is_models = box.has_bounds(scene.bounds) and box.boundary == scene.box.boundary
    return None if is_models and not scene.boxes_vary else box


def _chosen_box(where: str, stated: Box | None, scene: Scene) -> Box | None:
    """Give the box that a file states, as far as its sides mean what the model's do."""
    model = scene.box
    if stated is None:
        return None
    if stated.has_bounds(scene.replaced_bounds):
        return (
            Box(stated.bounds, model.periodic, model.open_sides)
            if scene.walls_are_stated
            else model
        )
    if (stated.periodic != model.periodic).any() or (model.open_sides & ~stated.open_sides).any():
        raise UserError(
            f"{where}: has the boundary {stated.boundary}, and the model has learned "
            f"{model.boundary} (p is periodic, f a wall, s open)"
        )
    if scene.walls_are_stated:
        return stated
    # The model's walls were set or guessed, so those of a file need not be where it expects them.
    moved = np.isfinite(stated.walls) & (
        abs(stated.bounds - model.bounds) > MARGIN * model.longest_side
    )
    if moved.any():
        cause = f"{where}: its box is {format_bounds(stated.bounds)}"
        raise _ask_for_box(f"{cause}, but the model's walls did not come from such a file", scene)
    return Box(np.where(model.periodic[:, None], stated.bounds, model.bounds), model.periodic)


def _at_interval(where: str, start: Trajectory, scene: Scene, metadata: Metadata) -> Trajectory:
    """Keep the frames that are as far apart as those that the model was trained on."""
    by_timesteps = start.timesteps_per_frame and scene.timesteps_per_frame
    if start.times is None and start.stride == 1 and not by_timesteps:
        dt = metadata.positive("dt")
        start = (
            replace(start, times=dt * np.arange(len(start.positions), dtype=float)) if dt else start
        )
    clocks = [
        ("a time of {:g}", start.dt, scene.dt),
        ("{:g} timesteps", start.timesteps_per_frame, scene.timesteps_per_frame),
        ("a stride of {:g}", start.stride, scene.stride),
    ]
    spelling, given, learned = next((text, a, b) for text, a, b in clocks if a and b)
    if spelling == clocks[-1][0] and (start.dt or start.timesteps_per_frame):
        note(f"{where}: its frames are taken to be as far apart as those of the model's source")
    every = round(learned / given)
    if abs(every * given - learned) > EVEN * learned:
        raise UserError(
            f"{where}: has {spelling.format(given)} between its frames, and the model steps by "
            f"{spelling.format(learned)}; write frames at that interval, or a whole part of it"
        )
    if every > 1:
        note(f"{where}: one frame in {every} is used, for steps of {spelling.format(learned)}")
    return start.cut(every=every)


def _with_known_types(where: str, start: Trajectory, scene: Scene) -> Trajectory:
    """Number the types as the model does. A lone type in another format is the model's only one."""
    names = [start.type_names[number - 1] for number in np.unique(start.types) if start.type_names]
    if names and scene.type_names:
        if unknown := [name for name in names if name not in scene.type_names]:
            raise _unseen(where, listed(unknown), scene)
        known = [*scene.type_names, *(name for name in start.type_names if name not in names)]
        return replace(start.with_type_names(known), type_names=tuple(scene.type_names))
    is_spelled_alike = (bool(names), start.has_gns_types) == (
        bool(scene.type_names),
        scene.has_gns_types,
    )
    if not is_spelled_alike and len(scene.particle_types) == 1 and not np.ptp(start.types):
        types = np.full_like(start.types, scene.particle_types[0])
        return replace(start, types=types, type_names=tuple(scene.type_names))
    # GNS's layouts hold numbers alone, so there they are the model's.
    if names or (scene.type_names and not start.has_gns_types):
        raise UserError(
            f"{where}: {'names' if names else 'numbers'} its types, and the model knows them as "
            f"{scene.named(scene.particle_types)}; write them as in its training"
        )
    return start

"""Rollouts from the first frames of new trajectories: from files to files, or in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from torch import nn

from stagewise.core.console import (
    UserError,
    counted,
    import_extra,
    note,
    progress,
    refuse_flags,
    say,
)
from stagewise.core.files import atomic_folder, transaction, write_text
from stagewise.core.flags import parse_options
from stagewise.core.task import Request
from stagewise.io.arrays import SUFFIXES
from stagewise.tasks.particles.drawing import save_animation
from stagewise.tasks.particles.model import Features
from stagewise.tasks.particles.readers import checked_trajectory, read_trajectories
from stagewise.tasks.particles.rollout import model_rollout
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.spec import PredictFlags
from stagewise.tasks.particles.trajectories import Trajectory, write_hdf5, write_npz

FORMATS = ".npz, .h5, .gif, or .pvd for ParaView"
ARRAYS = "positions", "types", "material"


def predict_files(model: nn.Module, features: Features, request: Request) -> None:
    """Roll out the trajectories in files, and write or draw each as soon as it is done."""
    flags = parse_options(PredictFlags, request.options)
    out, given = _checked_out(request), features.history + 1
    gif = out if out and out.suffix.lower() == ".gif" else None
    done: list[str] = []

    def rollouts() -> Iterator[Trajectory]:
        for where, start in _read_starts(request.inputs, flags.trajectory):
            if done and gif and not request.plot:
                note(f"{gif} shows {done[0]}; --trajectory chooses another, and --plot draws all")
                return
            positions = _predict_positions(model, features, where, start, flags.steps)
            animations = [gif] if gif and not done else []
            if request.plot:
                animations.append(request.plot / f"{start.name}.gif")
            for path in animations:
                steps = range(given, len(positions))
                save_animation(path, start, positions[given:], steps, features.scene)
            done.append(start.name)
            yield replace(start, positions=positions)

    with transaction():
        if out and not gif:
            WRITERS[out.suffix.lower()](out, rollouts())
        else:
            for _ in rollouts():  # for the animations alone
                pass
    places = " and ".join(str(path) for path in (out, request.plot) if path)
    say(f"predict: {counted(len(done), 'rollout')} from {given} frames → {places}")


def predict_in_memory(
    model: nn.Module, features: Features, arrays: Sequence[Any], options: Mapping[str, Any]
) -> np.ndarray:
    """Roll out from positions [step, particle, axis], with their types and material if need be."""
    refuse_flags(options.keys() - {*ARRAYS[len(arrays) :], "steps"}, "positions in memory")
    flags = parse_options(PredictFlags, {"steps": options.get("steps")})
    parts = dict(zip(ARRAYS, arrays, strict=False))
    parts |= {name: options[name] for name in ARRAYS if name in options}
    if "positions" not in parts or len(arrays) > len(ARRAYS):
        raise UserError(f"a particle simulator takes these arrays: {', '.join(ARRAYS)}")
    known = features.scene.particle_types
    if "types" not in parts and len(known) > 1:
        raise UserError(f"give the particles' types too, as the model knows several: {known}")
    parts.setdefault("types", known[0])
    start = checked_trajectory("the arrays", "arrays", **parts)
    return _predict_positions(model, features, "the arrays", start, flags.steps)


def _predict_positions(
    model: nn.Module, features: Features, where: str, start: Trajectory, steps: int | None
) -> np.ndarray:
    """Check a trajectory, and return the frames that the model starts from, and then its own."""
    _require_fit(where, start, features.scene)
    given, held = features.history + 1, len(start.positions)
    if held < given:
        raise UserError(f"{where}: has {counted(held, 'frame')}, and the model starts from {given}")
    if steps is None and held == given:
        raise UserError(f"{where}: has only the first {given} frames; say how far with --steps")
    steps = steps or held - given
    if given + steps > held and not features.scene.free(start.types).all():
        note(f"{where}: prescribed particles stand still after its {held} frames")

    frames = progress(model_rollout(model, features, start, steps), start.name, steps, "step")
    positions = np.empty((given + steps, *start.positions.shape[1:]), start.positions.dtype)
    for step, frame in enumerate(chain(start.positions[:given], frames)):
        positions[step] = frame
    return positions


def _require_fit(where: str, start: Trajectory, scene: Scene) -> None:
    dim = start.positions.shape[2]
    if dim != scene.dim:
        raise UserError(f"{where}: is {dim}-D, and the model is {scene.dim}-D")
    if lacking := scene.properties.keys() - start.properties.keys():
        raise UserError(f"{where}: has no {min(lacking)} property, and the model needs one")
    if unknown := scene.unknown(start.types):
        raise UserError(
            f"{where}: the model never saw particles of type {unknown}; it knows "
            f"{scene.particle_types}"
        )
    if scene.box.any_far_outside(start.frame(0)):
        raise UserError(
            f"{where}: some particles start far outside the model's walls, {scene.bounds}; check "
            "the units, or train a model with other convert.bounds"
        )


def _checked_out(request: Request) -> Path | None:
    out = request.out
    if not out and not request.plot:
        raise UserError(f"a rollout needs --out FILE ({FORMATS}), or --plot DIR")
    if out and out.suffix.lower() == ".vtu":  # a series of them is opened by its list
        return out.with_suffix(".pvd")
    if out and out.suffix.lower() not in (".gif", *WRITERS):
        raise UserError(f"{out}: the suffix chooses the format; use {FORMATS}")
    return out


def _read_starts(inputs: Sequence[Path], only: str | None) -> Iterator[tuple[str, Trajectory]]:
    """Yield where each trajectory is, and the trajectory under a name that no other has."""
    for number, path in enumerate(inputs):
        if path.is_dir():
            raise UserError(f"{path}: is a folder; name a file in it, such as test.npz")
        prefix = f"{number}_{path.stem}_" if len(inputs) > 1 else ""
        for trajectory in read_trajectories(path, only):
            yield f"{path}: {trajectory.name}", replace(trajectory, name=prefix + trajectory.name)


def _write_paraview(path: Path, trajectories: Iterable[Trajectory]) -> None:
    """Write a VTU file for each frame into the folder `NAME_vtu`, and list them in `NAME.pvd`."""
    meshio = import_extra("meshio", f"{path}: writing VTU files")
    folder = path.with_name(f"{path.stem}_vtu")
    if folder.exists() and any(file.suffix != ".vtu" for file in folder.iterdir()):
        raise UserError(f"{folder}: holds other files, and would be replaced; choose another --out")
    root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    listing = ElementTree.SubElement(root, "Collection")
    with atomic_folder(folder) as draft:
        for part, trajectory in enumerate(trajectories):
            for step, mesh in enumerate(_meshes(meshio, trajectory)):
                name = f"{trajectory.name}_{step:05}.vtu"
                meshio.write(draft / name, mesh)
                entry = {"timestep": str(step), "part": str(part), "file": f"{folder.name}/{name}"}
                ElementTree.SubElement(listing, "DataSet", entry)
    ElementTree.indent(root)
    write_text(path, ElementTree.tostring(root, "unicode") + "\n")


def _meshes(meshio: Any, trajectory: Trajectory) -> Iterator[Any]:
    """Yield each frame as a mesh of points in three dimensions."""
    _, particles, dim = trajectory.positions.shape
    frames = np.pad(trajectory.positions, [(0, 0), (0, 0), (0, 3 - dim)])
    cells = [("vertex", np.arange(particles)[:, None])]
    for frame in frames:
        values = {"particle_type": trajectory.types, "displacement": frame - frames[0]}
        values |= trajectory.properties
        yield meshio.Mesh(frame, cells, values)


WRITERS = {".npz": write_npz, ".pvd": _write_paraview, **dict.fromkeys(SUFFIXES, write_hdf5)}

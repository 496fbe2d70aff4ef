"""Trajectories for ParaView: a VTU file for each frame, and a .pvd file that lists them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from stagewise.core.console import (
    UserError,
    counted,
    import_extra,
    listed,
    note,
    progress,
    refuse_flags,
    say,
)
from stagewise.core.files import atomic_folder, transaction, write_text
from stagewise.core.flags import parse_options
from stagewise.core.task import Request
from stagewise.io import arrays as hdf5
from stagewise.tasks.particles.describe import FAR
from stagewise.tasks.particles.graphs import Features
from stagewise.tasks.particles.network import Simulator
from stagewise.tasks.particles.plots import save_animation
from stagewise.tasks.particles.readers import read_trajectories
from stagewise.tasks.particles.rollout import simulated
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.spec import PredictFlags
from stagewise.tasks.particles.trajectories import Trajectory, checked, write_hdf5, write_npz


@transaction()
def write_series(path: Path, trajectories: Iterable[Trajectory]) -> None:
    """Write `NAME.pvd`, with its frames in the folder `NAME_vtu`."""
    meshio = import_extra("meshio", f"{path}: writing VTU files")
    folder = path.with_name(f"{path.stem}_vtu")
    if folder.exists() and any(it.suffix != ".vtu" for it in folder.iterdir()):
        raise UserError(f"{folder}: holds other files, and would be replaced; choose another --out")
    root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    listing = ElementTree.SubElement(root, "Collection")
    with atomic_folder(folder) as draft:
        for part, it in enumerate(trajectories):
            cells = [("vertex", np.arange(len(it.types))[:, None])]
            material = {} if it.material is None else {"material_property": it.material}
            points = np.pad(it.positions, [(0, 0), (0, 0), (0, 3 - it.positions.shape[2])])
            for step, frame in enumerate(points):
                values = {"particle_type": it.types, "displacement": frame - points[0], **material}
                name = f"{it.name}_{step:05}.vtu"
                meshio.write(draft / name, meshio.Mesh(frame, cells, values))
                place = {"timestep": str(step), "part": str(part), "file": f"{folder.name}/{name}"}
                ElementTree.SubElement(listing, "DataSet", place)
    ElementTree.indent(root)
    write_text(path, ElementTree.tostring(root, "unicode") + "\n")


WRITERS = {".npz": write_npz, **dict.fromkeys(hdf5.SUFFIXES, write_hdf5), ".pvd": write_series}
FORMATS = ".npz, .h5, .gif, or .pvd for ParaView"
PARTS = "positions", "types", "material"


def predict(model: Simulator, features: Features, request: Request) -> None:
    flags = PredictFlags(**request.options)
    out, given = request.out, features.history + 1
    if out and out.suffix.lower() == ".vtu":  # a series of them is opened by its list
        out = out.with_suffix(".pvd")
    suffix = out.suffix.lower() if out else None
    if not out and not request.plot:
        raise UserError(f"a rollout needs --out FILE ({FORMATS}), or --plot DIR")
    if suffix not in (None, ".gif", *WRITERS):
        raise UserError(f"{out}: the suffix chooses the format; use {FORMATS}")
    names: list[str] = []

    def rollouts() -> Iterator[Trajectory]:
        for where, true in _starts(request.inputs, flags.trajectory):
            if names and suffix == ".gif" and not request.plot:
                note(f"{out} shows {names[0]}; --trajectory chooses another, and --plot draws all")
                return
            positions = _rollout(model, features, where, true, flags.steps)
            pictures = [out] if out and suffix == ".gif" and not names else []
            for path in pictures + ([request.plot / f"{true.name}.gif"] if request.plot else []):
                shown = range(given, len(positions))
                save_animation(path, true, positions[given:], shown, features.scene)
            names.append(true.name)
            yield replace(true, positions=positions)

    with transaction():
        if out and suffix in WRITERS:
            WRITERS[suffix](out, rollouts())
        else:
            for _ in rollouts():
                pass
    places = " and ".join(str(it) for it in (out, request.plot) if it)
    say(f"predict: {counted(len(names), 'rollout')} from {given} frames → {places}")


def answer(
    model: Simulator, features: Features, data: Sequence[Any], options: Mapping[str, Any]
) -> np.ndarray:
    """Roll out from positions [step, particle, axis], with their types and material if need be."""
    given, known = dict(zip(PARTS, data, strict=False)), features.scene.particle_types
    refuse_flags(options.keys() - {*PARTS[len(data) :], "steps"}, "positions in memory")
    given |= {name: options[name] for name in PARTS if name in options}
    steps = parse_options(PredictFlags, {"steps": options.get("steps")}).steps
    if "positions" not in given or len(data) > len(PARTS):
        raise UserError(f"a particle simulator takes these arrays: {', '.join(PARTS)}")
    if "types" not in given and len(known) > 1:
        raise UserError(f"give the particles' types too, as the model knows several: {known}")
    parts = given["positions"], given.get("types", known[0]), given.get("material")
    return _rollout(model, features, "the arrays", checked("the arrays", "arrays", *parts), steps)


def _rollout(
    model: Simulator, features: Features, where: str, start: Trajectory, asked: int | None
) -> np.ndarray:
    """Return the frames that the model starts from, and then its own."""
    _check_fit(where, start, features.scene)
    steps, given = _steps(where, start, features, asked), features.history + 1
    frames = progress(simulated(model, features, start, steps), start.name, steps, "step")
    positions = np.empty((given + steps, *start.positions.shape[1:]), start.positions.dtype)
    for step, frame in enumerate(chain(start.positions[:given], frames)):
        positions[step] = frame
    return positions


def _starts(inputs: Sequence[Path], only: str | None) -> Iterator[tuple[str, Trajectory]]:
    several = len(inputs) > 1
    for number, path in enumerate(inputs):
        if path.is_dir():
            raise UserError(f"{path}: is a folder; name a file in it, such as test.npz")
        for it in read_trajectories(path, only):
            name = f"{number}_{path.stem}_{it.name}" if several else it.name
            yield f"{path}: {it.name}", replace(it, name=name)


def _check_fit(where: str, start: Trajectory, scene: Scene) -> None:
    if (dim := start.positions.shape[2]) != scene.dim:
        raise UserError(f"{where}: is {dim}-D, and the model is {scene.dim}-D")
    if scene.material_std and start.material is None:
        raise UserError(f"{where}: has no material property, and the model needs one")
    if new := set(start.types.tolist()) - set(scene.particle_types):
        raise UserError(
            f"{where}: the model never saw particles of type {listed(map(str, sorted(new)))}; it "
            f"knows {scene.particle_types}"
        )
    box = scene.box
    if (box.to_walls(start.frame(0)) < -FAR * (box.upper - box.lower).max()).any():
        raise UserError(
            f"{where}: some particles start far outside the model's walls, {scene.bounds}; check "
            "the units, or train a model with other convert.bounds"
        )


def _steps(where: str, start: Trajectory, features: Features, asked: int | None) -> int:
    given, held = features.history + 1, len(start.positions)
    if held < given:
        raise UserError(f"{where}: has {counted(held, 'frame')}, and the model starts from {given}")
    if asked is None and held == given:
        raise UserError(f"{where}: has only the first {given} frames; say how far with --steps")
    if asked and given + asked > held and not features.scene.free(start.types).all():
        note(f"{where}: prescribed particles stand still after its {held} frames")
    return asked or held - given

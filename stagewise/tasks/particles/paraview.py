"""Writing trajectories as a series of VTU files for ParaView."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from stagewise.core.console import UserError, import_extra
from stagewise.core.files import atomic_folder, write_text
from stagewise.tasks.particles.box import Array
from stagewise.tasks.particles.trajectories import Trajectory


def write_paraview(path: Path, trajectories: Iterable[Trajectory]) -> None:
    """Write a VTU file for each frame into the folder `NAME_vtu`, and list them in `NAME.pvd`."""
    meshio = import_extra("meshio", f"{path}: writing VTU files")
    folder = path.with_name(f"{path.stem}_vtu")
    if folder.exists() and any(file.suffix != ".vtu" for file in folder.iterdir()):
        raise UserError(f"{folder}: holds other files, and would be replaced; choose another --out")
    root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    listing = ElementTree.SubElement(root, "Collection")
    with atomic_folder(folder) as draft:
        for part, trajectory in enumerate(trajectories):
            times = _times(trajectory)
            for step, mesh in enumerate(_meshes(meshio, trajectory, times)):
                name = f"{trajectory.name}_{step:05}.vtu"
                meshio.write(draft / name, mesh)
                entry = {"timestep": f"{times[step]:.12g}", "part": str(part)}
                ElementTree.SubElement(listing, "DataSet", entry, file=f"{folder.name}/{name}")
    ElementTree.indent(root)
    write_text(path, ElementTree.tostring(root, "unicode") + "\n")


def _times(trajectory: Trajectory) -> Array:
    """Give each frame's time, or else its timestep, or else its number."""
    clocks = trajectory.times, trajectory.timesteps, np.arange(len(trajectory.positions))
    return next(clock for clock in clocks if clock is not None).astype(float)


def _meshes(meshio: Any, trajectory: Trajectory, times: Array) -> Iterator[Any]:
    """Yield each frame of a trajectory that has its box, as points in three dimensions."""
    assert trajectory.box
    _, particles, dim = trajectory.positions.shape
    steps = trajectory.box.velocities(trajectory.frames())
    moved = np.concatenate([np.zeros_like(steps[:1]), steps.cumsum(axis=0)])
    velocities = np.gradient(moved, times, axis=0)
    cells, flat = [("vertex", np.arange(particles)[:, None])], [(0, 0), (0, 3 - dim)]
    for frame, displacement, velocity in zip(trajectory.positions, moved, velocities, strict=True):
        values = {
            "particle_type": trajectory.types,
            "displacement": np.pad(displacement, flat),
            "velocity": np.pad(velocity, flat),
            **trajectory.properties,
        }
        yield meshio.Mesh(np.pad(frame, flat), cells, values)

"""Trajectories for ParaView: a VTU file for each frame, and a .pvd file that lists them."""

from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from stagewise.core.console import UserError, import_extra
from stagewise.core.files import atomic_folder, transaction, write_text
from stagewise.tasks.particles.dataset.trajectory import Trajectory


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

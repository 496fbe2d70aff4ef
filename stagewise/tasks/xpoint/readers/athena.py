"""Athena++'s HDF5 output, whose mesh is stored as blocks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError
from stagewise.tasks.xpoint.ingest.options import Reading
from stagewise.tasks.xpoint.readers.contents import Arrays, Axis, Index, Stored, in_memory
from stagewise.tasks.xpoint.readers.packing import text


def is_athena(file: h5py.File) -> bool:
    return "MeshBlockSize" in file.attrs and "LogicalLocations" in file


def variables(
    path: Path, file: h5py.File, options: Reading, stored: Callable[[h5py.Dataset], Stored]
) -> Arrays:
    """List the variables, each joined from its blocks and indexed [x3, x2, x1]."""
    levels, block = file["Levels"][()], np.array(file.attrs["MeshBlockSize"], int)
    if np.ptp(levels):
        raise UserError(f"{path}: its mesh is refined; resample it to one level, and save that")
    # A slice has the blocks of one layer, wherever that lies.
    columns = file["LogicalLocations"][()].T
    places = np.column_stack([np.unique(it, return_inverse=True)[1] for it in columns])
    counts = places.max(axis=0) + 1
    if not len(np.unique(places, axis=0)) == len(places) == counts.prod():
        raise UserError(f"{path}: its {len(places)} blocks do not fill a rectangle")
    cells = np.array(file.attrs["RootGridSize"], int) * 2 ** int(levels[0])
    ghosts = ((block - cells // counts) // 2).clip(0)
    if ghosts.any() and options.ghosts:
        raise UserError(f"{path}: its ghost cells are left out already; leave --ghosts out")
    inner, size = [slice(it, -it or None) for it in ghosts], block - 2 * ghosts

    letters, axes = _letters(path, text(file.attrs.get("Coordinates", "cartesian")), block), []
    for n in (2, 1, 0):
        faces = file[f"x{n + 1}f"][()][np.unique(places[:, n], return_index=True)[1]].astype(float)
        axes.append(Axis(letters[n], ((faces[:, 1:] + faces[:, :-1]) / 2)[:, inner[n]].ravel()))
    shape = tuple((counts * size)[::-1].tolist())

    def read(dataset: Stored, row: int, index: Index) -> NDArray[Any]:
        blocks = dataset.read((row, slice(None), *inner[::-1]))[np.lexsort(places.T)]
        tiled = blocks.reshape(*counts[::-1], *size[::-1])
        return tiled.transpose(0, 3, 1, 4, 2, 5).reshape(shape)[index]

    names = map(text, file.attrs["VariableNames"])
    found = {"@time": in_memory(np.asarray(file.attrs["Time"]))}
    for key, count in zip(file.attrs["DatasetNames"], file.attrs["NumVariables"], strict=True):
        dataset = stored(file[text(key)])
        for row, name in zip(range(count), names, strict=False):
            name = "Br" if (name, letters[0]) == ("Bcc1", "r") else name
            found[name] = Stored(shape, partial(read, dataset, row), lambda: axes)
    return found


def _letters(path: Path, coordinates: str, block: NDArray[Any]) -> tuple[str, ...]:
    if coordinates in ("cartesian", "minkowski"):
        return "x", "y", "z"
    if coordinates == "cylindrical" and block[1] == 1:
        return "r", "", "z"
    raise UserError(
        f"{path}: has {coordinates} coordinates; cartesian meshes can be read, and the R–z plane "
        "of cylindrical ones"
    )

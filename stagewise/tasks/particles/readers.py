"""The trajectories in a file of GNS or LagrangeBench, each read when it is asked for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from stagewise.core.console import UserError, listed, working_on
from stagewise.io import arrays as hdf5
from stagewise.io.arrays import StoredArray, open_npz
from stagewise.io.paths import natural_key
from stagewise.tasks.particles.trajectories import FORMAT, Trajectory, checked

SUFFIXES = (".npz", *hdf5.SUFFIXES)
POSITIONS = {"positions", "position"}  # GNS's name, and LagrangeBench's
ALL_IN_ONE = "gns_data"

Loaders = dict[str, Callable[[], Any]]  # by name; each gives (positions, types[, material])


def read_trajectories(path: Path, only: str | None = None) -> Iterator[Trajectory]:
    """Yield a file's trajectories in the natural order of their names."""
    working_on(path)
    with _opened(path) as loaders:
        if not loaders:
            raise UserError(f"{path}: holds no trajectories")
        names = sorted(loaders, key=natural_key)
        if only is not None and only not in names:
            raise UserError(f"{path}: has no trajectory {only!r}, only {listed(names)}")
        stored_names = {name: name.replace("/", "_").lstrip(".") or "_" for name in names}
        if len(set(stored_names.values())) < len(names):
            raise UserError(f"{path}: two trajectories differ only by a / or . in their names")
        for name in names if only is None else [only]:
            where, parts = f"{path}: {name}", loaders[name]()
            if not isinstance(parts, list) or len(parts) not in (2, 3):
                raise UserError(
                    f"{where}: expected (positions, types) or (positions, types, material property)"
                )
            yield checked(where, stored_names[name], *[*parts, None][:3])


def holds_trajectories(path: Path) -> bool:
    """Tell by its arrays' names and dtypes alone whether a file holds trajectories."""
    if not path.is_file() or path.suffix.lower() not in SUFFIXES:
        return False
    if path.suffix.lower() == ".npz":
        with open_npz(path) as arrays:
            names = list(arrays)
            if arrays and all(array.dtype.hasobject for array in arrays.values()):
                return True
    else:
        with hdf5.open_hdf5(path) as file, hdf5.explained(path):
            names = list(hdf5.datasets(file))
    last = {name.rpartition("/")[2].lower() for name in names}
    return bool(last & POSITIONS) and not last & {"psi", "bx"}


@contextmanager
def _opened(path: Path) -> Iterator[Loaders]:
    if path.suffix.lower() == ".npz":
        with open_npz(path) as arrays:
            yield _npz_loaders(path, arrays)
    elif path.suffix.lower() in hdf5.SUFFIXES:
        with hdf5.open_hdf5(path) as file, hdf5.explained(path):
            if FORMAT.matches(file.attrs):
                FORMAT.require(file.attrs, path)
            groups = {"trajectory_0": file} if POSITIONS & file.keys() else dict(file.items())
            yield {name: partial(_group, f"{path}: {name}", it) for name, it in groups.items()}
    else:
        raise UserError(f"{path}: expected trajectories in an npz or HDF5 file")


def _npz_loaders(path: Path, arrays: Mapping[str, StoredArray]) -> Loaders:
    if POSITIONS & arrays.keys():
        return {"trajectory_0": partial(_named, str(path), arrays, StoredArray.load)}
    if ALL_IN_ONE not in arrays:
        return {name: array.load for name, array in arrays.items()}
    whole = arrays[ALL_IN_ONE].load()  # one pickle, which cannot be read in parts
    if not isinstance(whole, list):
        raise UserError(f"{path}: {ALL_IN_ONE}: expected an object array of trajectories")
    return {f"trajectory_{n}": partial(whole.__getitem__, n) for n in range(len(whole))}


def _group(where: str, group: Any) -> list[Any]:
    def read(dataset: h5py.Dataset) -> Any:
        if not hdf5.is_written(dataset):
            raise UserError(f"{where}: {dataset.name} is empty, or was not written to its end")
        return hdf5.read(dataset)

    if not isinstance(group, h5py.Group):
        raise UserError(f"{where}: expected a group with the positions of a trajectory")
    members = {name: it for name, it in group.items() if isinstance(it, h5py.Dataset)}
    if not group.attrs.get("has_material", True):
        members.pop("material_property", None)
    return _named(where, members, read)


def _named(where: str, members: Mapping[str, Any], read: Callable[[Any], Any]) -> list[Any]:
    positions = max(POSITIONS & members.keys(), default="positions")
    for name in (positions, "particle_type"):
        if name not in members:
            raise UserError(f"{where}: has no {name}, only {listed(members, 6) or 'groups'}")
    names = positions, "particle_type", "material_property"
    return [read(members[name]) for name in names if name in members]

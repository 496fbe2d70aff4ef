"""Reading the trajectories in a file of GNS or LagrangeBench, or in a simulator's dumps."""

import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from stagewise.core.console import UserError, listed, working_on
from stagewise.io import arrays
from stagewise.io.arrays import StoredArray
from stagewise.io.paths import files_below, natural_key
from stagewise.tasks.particles.checks import (
    checked_trajectory,
    require_steady_rows,
    without_repeats,
)
from stagewise.tasks.particles.dumps import is_dump
from stagewise.tasks.particles.runs import Runs, find_runs, read_run
from stagewise.tasks.particles.trajectories import FORMAT, Trajectory, stored_trajectory

SUFFIXES = (".npz", *arrays.SUFFIXES)
POSITIONS = {"positions", "position"}  # GNS's name, and LagrangeBench's
ALL_IN_ONE = "gns_data"

Loaders = dict[str, Callable[[], Any]]  # by name; each gives a Trajectory, or GNS's list of arrays


def read_trajectories(
    path: Path, only: str | None = None, wanted: Collection[str] = (), runs: Runs | None = None
) -> Iterator[Trajectory]:
    """Yield the trajectories of a file, or of a folder of dumps, in the natural order of names.

    `wanted` names further columns of dumps to take as properties. `runs` is a part of the folder's.
    """
    working_on(path)
    with _open_loaders(path, wanted, runs) as found:
        if not found:
            raise UserError(f"{path}: holds no trajectories")
        loaders = {name.replace("/", "_").lstrip(".") or "_": found[name] for name in found}
        if len(loaders) < len(found):
            raise UserError(f"{path}: two trajectories differ only by a / or . in their names")
        names = sorted(loaders, key=natural_key)
        if only is not None and only not in names:
            raise UserError(f"{path}: has no trajectory {only!r}, only {listed(names)}")
        stride = _npz_stride(path)
        for name in names if only is None else [only]:
            loaded = loaders[name]()
            if isinstance(loaded, Trajectory):
                yield replace(loaded, name=name)
            else:
                yield replace(_from_arrays(path, name, loaded), stride=stride)


def _from_arrays(path: Path, name: str, parts: Any) -> Trajectory:
    where = f"{path}: {name}"
    if not isinstance(parts, list) or len(parts) not in (2, 3):
        raise UserError(
            f"{where}: expected (positions, types) or (positions, types, material property)"
        )
    trajectory = checked_trajectory(where, name, *parts)
    positions = without_repeats(where, trajectory.positions)
    require_steady_rows(where, positions)
    return replace(trajectory, positions=positions)


def holds_dumps(path: Path) -> bool:
    return any(map(is_dump, files_below(path) if path.is_dir() else [path]))


def holds_trajectories(path: Path) -> bool:
    """Tell by first lines, or by arrays' names and dtypes, whether a path holds trajectories."""
    if not path.is_file() or path.suffix.lower() not in SUFFIXES:
        return holds_dumps(path)
    if path.suffix.lower() == ".npz":
        with arrays.open_npz(path) as members:
            keys = list(members)
            if members and all(array.dtype.hasobject for array in members.values()):
                return True
    else:
        with arrays.open_hdf5(path) as file, arrays.explained(path):
            keys = list(arrays.datasets(file))
    names = {key.rpartition("/")[2].lower() for key in keys}
    return bool(names & POSITIONS) and not names & {"psi", "bx"}


@contextmanager
def _open_loaders(path: Path, wanted: Collection[str], runs: Runs | None) -> Iterator[Loaders]:
    if path.suffix.lower() == ".npz":
        with arrays.open_npz(path) as members:
            yield _npz_loaders(path, members)
    elif path.suffix.lower() in arrays.SUFFIXES:
        with arrays.open_hdf5(path) as file, arrays.explained(path):
            yield _hdf5_loaders(path, file)
    elif runs := runs or find_runs(path):
        yield {name: partial(read_run, name, paths, wanted) for name, paths in runs.items()}
    elif path.is_dir():
        raise UserError(f"{path}: holds no runs as dumps; name a file in it, such as test.npz")
    else:
        raise UserError(f"{path}: expected trajectories as npz, HDF5, a LAMMPS text dump or XYZ")


def _npz_stride(path: Path) -> int:
    """Read the stride that `write_npz` noted, if it did."""
    if path.suffix.lower() != ".npz":
        return 1
    with zipfile.ZipFile(path) as archive:
        noted = re.fullmatch(rb"stride=([1-9]\d*)", archive.comment)
    return int(noted[1]) if noted else 1


def _npz_loaders(path: Path, members: Mapping[str, StoredArray]) -> Loaders:
    if POSITIONS & members.keys():
        return {"trajectory_0": partial(_read_by_name, str(path), members, StoredArray.load)}
    if ALL_IN_ONE not in members:
        return {name: array.load for name, array in members.items()}
    runs = members[ALL_IN_ONE].load()  # one pickle, which cannot be read in parts
    if not isinstance(runs, list):
        raise UserError(f"{path}: {ALL_IN_ONE}: expected an object array of trajectories")
    return {f"trajectory_{index}": partial(runs.__getitem__, index) for index in range(len(runs))}


def _hdf5_loaders(path: Path, file: h5py.File) -> Loaders:
    if FORMAT.matches(file.attrs):
        FORMAT.require(file.attrs, path)
    groups = {"trajectory_0": file} if POSITIONS & file.keys() else dict(file.items())
    return {name: partial(_read_group, f"{path}: {name}", group) for name, group in groups.items()}


def _read_group(where: str, group: Any) -> Trajectory | list[Any]:
    def read(dataset: h5py.Dataset) -> Any:
        if not arrays.is_written(dataset):
            raise UserError(f"{where}: {dataset.name} is empty, or was not written to its end")
        return arrays.read(dataset)

    if not isinstance(group, h5py.Group):
        raise UserError(f"{where}: expected a group with the positions of a trajectory")
    members = {name: member for name, member in group.items() if isinstance(member, h5py.Dataset)}
    parts = _read_by_name(where, members, read)
    if "has_material" not in group.attrs or "material_property" not in members:
        return parts
    stored = stored_trajectory("", group)
    checked = checked_trajectory(where, "", parts[0], parts[1], stored.properties)
    return replace(stored, positions=checked.positions, types=checked.types)


def _read_by_name(where: str, members: Mapping[str, Any], read: Callable[[Any], Any]) -> list[Any]:
    positions = max(POSITIONS & members.keys(), default="positions")
    for name in (positions, "particle_type"):
        if name not in members:
            raise UserError(f"{where}: has no {name}, only {listed(members, 6) or 'groups'}")
    names = positions, "particle_type", "material_property"
    return [read(members[name]) for name in names if name in members]

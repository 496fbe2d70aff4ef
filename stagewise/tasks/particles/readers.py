"""Reading the trajectories in a file of GNS or LagrangeBench, and checking their arrays."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, listed, working_on
from stagewise.io import arrays
from stagewise.io.arrays import StoredArray
from stagewise.io.paths import natural_key
from stagewise.tasks.particles.trajectories import FORMAT, MATERIAL, Trajectory

SUFFIXES = (".npz", *arrays.SUFFIXES)
POSITIONS = {"positions", "position"}  # GNS's name, and LagrangeBench's
ALL_IN_ONE = "gns_data"

Loaders = dict[str, Callable[[], Any]]  # by name; each gives (positions, types[, material])


def read_trajectories(path: Path, only: str | None = None) -> Iterator[Trajectory]:
    """Yield a file's trajectories in the natural order of their names."""
    working_on(path)
    with _open_loaders(path) as loaders:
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
            yield checked_trajectory(where, stored_names[name], *parts)


def holds_trajectories(path: Path) -> bool:
    """Tell by its arrays' names and dtypes alone whether a file holds trajectories."""
    if not path.is_file() or path.suffix.lower() not in SUFFIXES:
        return False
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
def _open_loaders(path: Path) -> Iterator[Loaders]:
    if path.suffix.lower() == ".npz":
        with arrays.open_npz(path) as members:
            yield _npz_loaders(path, members)
    elif path.suffix.lower() in arrays.SUFFIXES:
        with arrays.open_hdf5(path) as file, arrays.explained(path):
            yield _hdf5_loaders(path, file)
    else:
        raise UserError(f"{path}: expected trajectories in an npz or HDF5 file")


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


def _read_group(where: str, group: Any) -> list[Any]:
    def read(dataset: h5py.Dataset) -> Any:
        if not arrays.is_written(dataset):
            raise UserError(f"{where}: {dataset.name} is empty, or was not written to its end")
        return arrays.read(dataset)

    if not isinstance(group, h5py.Group):
        raise UserError(f"{where}: expected a group with the positions of a trajectory")
    members = {name: member for name, member in group.items() if isinstance(member, h5py.Dataset)}
    if not group.attrs.get("has_material", True):
        members.pop("material_property", None)
    return _read_by_name(where, members, read)


def _read_by_name(where: str, members: Mapping[str, Any], read: Callable[[Any], Any]) -> list[Any]:
    positions = max(POSITIONS & members.keys(), default="positions")
    for name in (positions, "particle_type"):
        if name not in members:
            raise UserError(f"{where}: has no {name}, only {listed(members, 6) or 'groups'}")
    names = positions, "particle_type", "material_property"
    return [read(members[name]) for name in names if name in members]


def checked_trajectory(
    where: str, name: str, positions: Any, types: Any, material: Any = None
) -> Trajectory:
    """Make a trajectory from arrays as a file has them. An error starts with `where`.

    `material` is as GNS has it, or maps the names of properties to their values.
    """
    positions = _as_floats(where, "positions", positions)
    if positions.ndim != 3 or positions.shape[2] not in (2, 3) or not positions.size:
        raise UserError(
            f"{where}: the positions have the shape {positions.shape}; expected (steps, particles, "
            "2 or 3)"
        )
    if not np.isfinite(positions).all():
        step, particle, _ = np.argwhere(~np.isfinite(positions))[0]
        raise UserError(
            f"{where}, step {step}: particle {particle} is at {positions[step, particle].tolist()}"
            "; mend the trajectory, or leave it out"
        )
    count = positions.shape[1]
    types = _per_particle(where, "particle types", types, count)
    if (types % 1).any() or abs(types).max() >= 2**31:
        raise UserError(f"{where}: the particle types must be small whole numbers")
    properties = {
        key: _per_particle(where, f"{key} properties", values, count)
        for key, values in _named_properties(where, material, count).items()
    }
    return Trajectory(name, positions, types.astype(np.int64), properties)


def _named_properties(where: str, material: Any, count: int) -> Mapping[str, Any]:
    """Name GNS's material property, or each column of one that is [particle, property]."""
    if material is None or isinstance(material, Mapping):
        return material or {}
    values = _as_floats(where, "material properties", material)
    if values.ndim == 2 and len(values) == count and values.shape[1] > 1:
        return {f"{MATERIAL}_{place}": column for place, column in enumerate(values.T)}
    return {MATERIAL: values}


def _per_particle(where: str, what: str, given: Any, count: int) -> NDArray[np.floating]:
    values = _as_floats(where, what, given)
    if values.size not in (1, count) or values.squeeze().ndim > 1:
        raise UserError(
            f"{where}: the {what} have the shape {values.shape}; expected one number, or one for "
            f"each of the {count:,} particles of positions that are (steps, particles, axes)"
        )
    if not np.isfinite(values).all():
        raise UserError(f"{where}: some {what} are not finite")
    return np.resize(values, count)


def _as_floats(where: str, what: str, given: Any) -> NDArray[np.floating]:
    try:
        values = np.asarray(given)
    except ValueError:
        raise UserError(f"{where}: the {what} have rows of different lengths") from None
    except (TypeError, RuntimeError) as error:  # of a tensor that numpy cannot hold
        raise UserError(f"{where}: the {what} are no array ({error})") from None
    if values.dtype.kind not in "biuf":
        raise UserError(f"{where}: the {what} are not numbers")
    is_single = values.dtype.kind == "f" and values.dtype.itemsize <= 4
    return values.astype(np.float32 if is_single else np.float64, copy=False)

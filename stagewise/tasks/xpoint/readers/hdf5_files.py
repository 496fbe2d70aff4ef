"""HDF5, and what is built on it: netCDF-4, MATLAB 7.3, openPMD, and three codes' output."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (which teaches HDF5 Blosc, Zstandard, LZ4 and more)
import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, explaining
from stagewise.io import arrays as hdf5
from stagewise.tasks.xpoint.field.store import FORMAT
from stagewise.tasks.xpoint.readers import openpmd
from stagewise.tasks.xpoint.readers.contents import (
    PACKING,
    Arrays,
    Axis,
    Contents,
    Index,
    LazyArray,
    NoFieldError,
    axis_role,
    in_memory,
    last_name,
    size_name,
    text,
    unpacked,
)
from stagewise.tasks.xpoint.readers.options import Reading

BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"


@contextmanager
def read_hdf5(path: Path, options: Reading) -> Iterator[Contents]:
    with hdf5.open_hdf5(path) as file, hdf5.explained(path):
        if FORMAT.matches(file.attrs):
            raise NoFieldError(f"{path}: is a store made from other frames")
        if "openPMD" in file.attrs:
            steps = {int(name): it for name, it in file.get("data", {}).items() if name.isdigit()}
            yield openpmd.openpmd_contents(
                {n: partial(_meshes, path, it) for n, it in steps.items()}
            )
            return
        if is_athena(file):
            with _listing(path):
                variables = athena_variables(path, file, options, partial(_stored, path))
            yield Contents("Athena++", {None: lambda: variables})
            return
        if is_osiris(path, file):
            with _osiris_frame(path, file, options) as contents:
                yield contents
            return
        with _listing(path):
            datasets = hdf5.datasets(file)
            arrays = {key: _stored(path, it) for key, it in datasets.items() if not _is_bare(it)}
            arrays |= _times(file, datasets, last_name(options.names.get("time", "")))
        parts = [source for it in datasets.values() for source, _ in hdf5.sources(it)]
        kind = "netCDF-4" if "_NCProperties" in file.attrs else "HDF5"
        yield Contents(kind, {None: lambda: arrays}, parts, may_misname_axes=True)


@contextmanager
def _osiris_frame(path: Path, file: h5py.File, options: Reading) -> Iterator[Contents]:
    files, arrays = frame_files(path, options), dict[str, LazyArray]()
    with ExitStack() as stack:
        for quantity, part in files.items():
            opened = file if part == path else stack.enter_context(hdf5.open_hdf5(part))
            with _listing(part):
                arrays |= osiris_arrays(quantity, opened, partial(_stored, part))
        yield Contents("OSIRIS", {None: lambda: arrays}, [*files.values()])


def _listing(path: Path) -> AbstractContextManager[None]:
    """Explain what h5py raises for a damaged type or link."""
    return explaining(path, "is damaged", ValueError, TypeError, KeyError, AttributeError)


def _stored(path: Path, dataset: h5py.Dataset) -> LazyArray:
    shape, numeric = dataset.shape or (), dataset.dtype.kind in "fiu" and dataset.shape is not None
    packing = cache(partial(_checked_packing, path, dataset))  # once for all of a stack's frames

    def read(index: Index) -> NDArray[Any]:
        attributes = packing()
        return unpacked(np.asarray(hdf5.read(dataset, index)), attributes)

    if "MATLAB_class" in dataset.attrs:  # which saves its axes last to first
        return LazyArray(shape[::-1], lambda index: read(index[::-1]).T, numeric=numeric)
    return LazyArray(shape, read, partial(_axes, path, dataset), numeric)


def _checked_packing(path: Path, dataset: h5py.Dataset) -> dict[str, Any]:
    """Make sure that all of a data set is there, and return how its values are packed."""
    name = dataset.name.lstrip("/")
    for source, key in hdf5.sources(dataset):
        if not hdf5.holds(source, key):
            raise UserError(f"{path}: {name} is virtual, and its source {source}:{key} is gone")
    if not hdf5.is_written(dataset):
        shape = size_name(dataset.shape or ())
        raise UserError(f"{path}: {name} is declared as {shape}, but not all written")
    attributes = {it: dataset.attrs[it] for it in PACKING if it in dataset.attrs}
    if "_NCProperties" in dataset.file.attrs and dataset.dtype.itemsize > 1 and dataset.fillvalue:
        attributes.setdefault("_FillValue", dataset.fillvalue)  # netCDF's default
    return attributes


def _axes(path: Path, dataset: h5py.Dataset) -> list[Axis]:
    """Name each axis by its label or its dimension scale, and read that."""
    axes = []
    for dimension in dataset.dims:
        names, points = [dimension.label], None
        for scale in dimension.values()[:1]:
            names += [text(scale.attrs.get("NAME", "")), scale.name or ""]
            points = None if _is_bare(scale) else _stored(path, scale).read(())
        known = [name for name in names if axis_role(name, {})]
        axes.append(Axis((known or names[::-1])[0], points))
    return axes


def _is_bare(dataset: h5py.Dataset) -> bool:
    return text(dataset.attrs.get("NAME", "")).startswith(BARE_DIMENSION)


def _times(file: h5py.File, datasets: dict[str, h5py.Dataset], own_name: str) -> Arrays:
    """Gather the attributes called time, of the data sets and of the groups above them."""
    holders = {"/".join(key.split("/")[:n]) for key in datasets for n in range(key.count("/") + 2)}
    return {
        f"{holder}/@{name}".lstrip("/"): in_memory(np.asarray(file[holder or "/"].attrs[name]))
        for holder in sorted(holders)
        for name in file[holder or "/"].attrs
        if name.lower() in ("time", "t", own_name)
    }


def _meshes(path: Path, step: h5py.Group) -> Arrays:
    """List an openPMD step's meshes. A component that is constant is a group with a value."""
    meshes = step.get(text(step.file.attrs.get("meshesPath", "")).strip("/") or ".", {})
    found = []
    with _listing(path):
        for name, record in meshes.items():
            is_scalar = isinstance(record, h5py.Dataset) or "value" in record.attrs
            parts = {name: record} if is_scalar else {f"{name}/{n}": it for n, it in record.items()}
            for key, part in parts.items():
                values = _stored(path, part) if isinstance(part, h5py.Dataset) else None
                found.append(openpmd.Component(key, {**record.attrs, **part.attrs}, values))
    return openpmd.mesh_arrays(path, step.attrs, found)


def is_athena(file: h5py.File) -> bool:
    return "MeshBlockSize" in file.attrs and "LogicalLocations" in file


def athena_variables(
    path: Path, file: h5py.File, options: Reading, stored: Callable[[h5py.Dataset], LazyArray]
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

    def read(dataset: LazyArray, row: int, index: Index) -> NDArray[Any]:
        blocks = dataset.read((row, slice(None), *inner[::-1]))[np.lexsort(places.T)]
        tiled = blocks.reshape(*counts[::-1], *size[::-1])
        return tiled.transpose(0, 3, 1, 4, 2, 5).reshape(shape)[index]

    names = map(text, file.attrs["VariableNames"])
    found = {"@time": in_memory(np.asarray(file.attrs["Time"]))}
    for key, count in zip(file.attrs["DatasetNames"], file.attrs["NumVariables"], strict=True):
        dataset = stored(file[text(key)])
        for row, name in zip(range(count), names, strict=False):
            name = "Br" if (name, letters[0]) == ("Bcc1", "r") else name
            found[name] = LazyArray(shape, partial(read, dataset, row), lambda: axes)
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


# A quantity, any kind of average, and the step: b1-savg-000010.h5
OSIRIS_FILE = re.compile(r"(\w+)((?:-\w+)*)(-\d+\.h5)")


def is_osiris(path: Path, file: h5py.File) -> bool:
    return "AXIS/AXIS1" in file and bool(OSIRIS_FILE.fullmatch(path.name))


def leading_file(path: Path) -> Path:
    """Let the file of b1, which stands for a frame, take the place of another component's."""
    is_other = OSIRIS_FILE.fullmatch(path.name) and path.name[:3] in ("b2-", "b3-")
    return _file_of("b1", path) if is_other and _file_of("b1", path).is_file() else path


def frame_files(path: Path, options: Reading) -> dict[str, Path]:
    """List by quantity the files of B, and those that the options name, given the file of b1."""
    if not path.name.startswith("b1-"):
        raise NoFieldError(f"{path}: is one quantity of OSIRIS, and a frame needs b1 and b2")
    if not (second := _file_of("b2", path)).is_file():
        raise UserError(f"{path}: holds only b1, and {second} is not there")
    wanted = ["b1", "b2", *map(str.lower, [*options.names.values(), *options.sample])]
    return {name: _file_of(name, path) for name in wanted if _file_of(name, path).is_file()}


def osiris_arrays(
    quantity: str, file: h5py.File, stored: Callable[[h5py.Dataset], LazyArray]
) -> dict[str, LazyArray]:
    """Read a file's one array, which is indexed [x2, x1], with its time."""
    (dataset,) = (it for it in file.values() if isinstance(it, h5py.Dataset))
    axes = []
    for n, size in enumerate(dataset.shape[::-1]):
        lower, upper = file[f"AXIS/AXIS{n + 1}"][()].astype(float)
        axes.append(Axis("xyz"[n], np.linspace(lower, upper, size, endpoint=False)))
    return {
        quantity: replace(stored(dataset), axes=lambda: axes[::-1]),
        f"{quantity}/@time": in_memory(np.asarray(file.attrs["TIME"])),
    }


def _file_of(quantity: str, path: Path) -> Path:
    """Name another quantity's file of that step, in the same folder or in one named after it."""
    given, average, step = OSIRIS_FILE.findall(path.name)[0]
    folder = path.parent if path.parent.name not in ("", "..") else path.parent.resolve()
    if folder.name == given + average:
        return folder.with_name(quantity + average) / (quantity + average + step)
    return path.with_name(quantity + average + step)

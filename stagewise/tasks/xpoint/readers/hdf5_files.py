"""HDF5, and what is built on it: netCDF-4, MATLAB 7.3, openPMD, Athena++ and OSIRIS."""

import re
from collections.abc import Iterable, Iterator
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
from stagewise.io import arrays
from stagewise.tasks.xpoint.field.store import FORMAT
from stagewise.tasks.xpoint.readers.contents import (
    PACKING,
    Arrays,
    Axis,
    Contents,
    Index,
    LazyArray,
    NoFieldError,
    Steps,
    axis_role,
    in_memory,
    last_name,
    size_name,
    text,
    unpacked,
)
from stagewise.tasks.xpoint.readers.openpmd import Component, mesh_arrays
from stagewise.tasks.xpoint.readers.options import Reading

BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"

# OSIRIS has a file for each quantity and step, with any average in its name: b1-savg-000010.h5
OSIRIS_FILE = re.compile(r"(\w+)((?:-\w+)*)(-\d+\.h5)")


@contextmanager
def read_hdf5(path: Path, options: Reading) -> Iterator[Contents]:
    """Open an HDF5 file by the convention that it follows, or else as plain data sets."""
    with arrays.open_hdf5(path) as file, arrays.explained(path):
        if FORMAT.matches(file.attrs):
            raise NoFieldError(f"{path}: is a store made from other frames")
        if "openPMD" in file.attrs:
            yield _openpmd(path, file)
        elif "MeshBlockSize" in file.attrs and "LogicalLocations" in file:
            with _explaining_damage(path):
                variables = _athena_variables(path, file, options)
            yield Contents("Athena++", {None: lambda: variables})
        elif "AXIS/AXIS1" in file and OSIRIS_FILE.fullmatch(path.name):
            with _osiris(path, file, options) as contents:
                yield contents
        else:
            yield _plain(path, file, options)


def _plain(path: Path, file: h5py.File, options: Reading) -> Contents:
    with _explaining_damage(path):
        datasets = arrays.datasets(file)
        found = {
            key: _lazy(path, dataset) for key, dataset in datasets.items() if not _is_bare(dataset)
        }
        found |= _times(file, datasets, last_name(options.names.get("time", "")))
    parts = [source for dataset in datasets.values() for source, _ in arrays.sources(dataset)]
    kind = "netCDF-4" if "_NCProperties" in file.attrs else "HDF5"
    return Contents(kind, {None: lambda: found}, parts, may_misname_axes=True)


def _explaining_damage(path: Path) -> AbstractContextManager[None]:
    """Explain what h5py raises for a damaged type or link."""
    return explaining(path, "is damaged", ValueError, TypeError, KeyError, AttributeError)


def _lazy(path: Path, dataset: h5py.Dataset) -> LazyArray:
    shape = dataset.shape or ()
    numeric = dataset.dtype.kind in "fiu" and dataset.shape is not None
    packing = cache(partial(_checked_packing, path, dataset))  # once for all of a stack's frames

    def read(index: Index) -> NDArray[Any]:
        attributes = packing()
        return unpacked(np.asarray(arrays.read(dataset, index)), attributes)

    if "MATLAB_class" in dataset.attrs:  # which saves its axes last to first
        return LazyArray(shape[::-1], lambda index: read(index[::-1]).T, numeric=numeric)
    return LazyArray(shape, read, partial(_axes, path, dataset), numeric)


def _checked_packing(path: Path, dataset: h5py.Dataset) -> dict[str, Any]:
    """Make sure that all of a data set is there, and return how its values are packed."""
    name = dataset.name.lstrip("/")
    for source, key in arrays.sources(dataset):
        if not arrays.holds(source, key):
            raise UserError(f"{path}: {name} is virtual, and its source {source}:{key} is gone")
    if not arrays.is_written(dataset):
        shape = size_name(dataset.shape or ())
        raise UserError(f"{path}: {name} is declared as {shape}, but not all written")
    attributes = {name: dataset.attrs[name] for name in PACKING if name in dataset.attrs}
    if "_NCProperties" in dataset.file.attrs and dataset.dtype.itemsize > 1 and dataset.fillvalue:
        attributes.setdefault("_FillValue", dataset.fillvalue)  # netCDF's default
    return attributes


def _axes(path: Path, dataset: h5py.Dataset) -> list[Axis]:
    """Name each axis by its label or its dimension scale, and read that."""
    axes = []
    for dimension in dataset.dims:
        names, points = [dimension.label], None
        if scales := dimension.values():
            scale = scales[0]
            names += [text(scale.attrs.get("NAME", "")), scale.name or ""]
            points = None if _is_bare(scale) else _lazy(path, scale).read(())
        known = [name for name in names if axis_role(name, {})]
        axes.append(Axis(known[0] if known else names[-1], points))
    return axes


def _is_bare(dataset: h5py.Dataset) -> bool:
    """Tell a netCDF dimension that has no coordinates."""
    return text(dataset.attrs.get("NAME", "")).startswith(BARE_DIMENSION)


def _times(file: h5py.File, keys: Iterable[str], given_name: str) -> Arrays:
    """Gather the attributes called time, of the data sets and of the groups above them."""
    owners = set()
    for key in keys:
        parts = key.split("/")
        owners |= {"/".join(parts[:depth]) for depth in range(len(parts) + 1)}
    times = {}
    for owner in sorted(owners):
        attributes = file[owner or "/"].attrs
        for name in attributes:
            if name.lower() in ("time", "t", given_name):
                times[f"{owner}/@{name}".lstrip("/")] = in_memory(np.asarray(attributes[name]))
    return times


def _openpmd(path: Path, file: h5py.File) -> Contents:
    groups = {int(name): group for name, group in file.get("data", {}).items() if name.isdigit()}
    steps: Steps = {number: partial(_meshes, path, groups[number]) for number in sorted(groups)}
    return Contents("openPMD", steps, scaled_current=True)


def _meshes(path: Path, step: h5py.Group) -> Arrays:
    """List an openPMD step's meshes. A component that is constant is a group with a value."""
    meshes = step.get(text(step.file.attrs.get("meshesPath", "")).strip("/") or ".", {})
    found = []
    with _explaining_damage(path):
        for name, record in meshes.items():
            if isinstance(record, h5py.Dataset) or "value" in record.attrs:
                parts = {name: record}
            else:
                parts = {f"{name}/{letter}": part for letter, part in record.items()}
            for key, part in parts.items():
                values = _lazy(path, part) if isinstance(part, h5py.Dataset) else None
                found.append(Component(key, {**record.attrs, **part.attrs}, values))
    return mesh_arrays(path, step.attrs, found)


def _athena_variables(path: Path, file: h5py.File, options: Reading) -> Arrays:
    """List Athena++'s variables, each joined from its mesh blocks and indexed [x3, x2, x1]."""
    levels = file["Levels"][()]
    if np.ptp(levels):
        raise UserError(f"{path}: its mesh is refined; resample it to one level, and save that")
    # A slice has the blocks of one layer, wherever that lies.
    columns = file["LogicalLocations"][()].T
    places = np.column_stack([np.unique(column, return_inverse=True)[1] for column in columns])
    counts = places.max(axis=0) + 1
    if not len(np.unique(places, axis=0)) == len(places) == counts.prod():
        raise UserError(f"{path}: its {len(places)} blocks do not fill a rectangle")

    block = np.array(file.attrs["MeshBlockSize"], int)
    cells = np.array(file.attrs["RootGridSize"], int) * 2 ** int(levels[0])
    ghosts = ((block - cells // counts) // 2).clip(0)
    if ghosts.any() and options.ghosts:
        raise UserError(f"{path}: its ghost cells are left out already; leave --ghosts out")
    inner = [slice(count, -count or None) for count in ghosts]
    size = block - 2 * ghosts
    shape = tuple((counts * size)[::-1].tolist())

    letters = _athena_axis_names(path, text(file.attrs.get("Coordinates", "cartesian")), block)
    axes = []
    for axis in (2, 1, 0):
        _, blocks_along = np.unique(places[:, axis], return_index=True)
        faces = file[f"x{axis + 1}f"][()][blocks_along].astype(float)
        centres = (faces[:, 1:] + faces[:, :-1]) / 2
        axes.append(Axis(letters[axis], centres[:, inner[axis]].ravel()))

    def read(dataset: LazyArray, row: int, index: Index) -> NDArray[Any]:
        blocks = dataset.read((row, slice(None), *inner[::-1]))[np.lexsort(places.T)]
        tiled = blocks.reshape(*counts[::-1], *size[::-1])
        return tiled.transpose(0, 3, 1, 4, 2, 5).reshape(shape)[index]

    names = map(text, file.attrs["VariableNames"])
    found = {"@time": in_memory(np.asarray(file.attrs["Time"]))}
    for key, count in zip(file.attrs["DatasetNames"], file.attrs["NumVariables"], strict=True):
        dataset = _lazy(path, file[text(key)])
        for row, name in zip(range(count), names, strict=False):
            if name == "Bcc1" and letters[0] == "r":
                name = "Br"
            found[name] = LazyArray(shape, partial(read, dataset, row), lambda: axes)
    return found


def _athena_axis_names(path: Path, coordinates: str, block: NDArray[Any]) -> tuple[str, ...]:
    if coordinates in ("cartesian", "minkowski"):
        return "x", "y", "z"
    if coordinates == "cylindrical" and block[1] == 1:
        return "r", "", "z"
    raise UserError(
        f"{path}: has {coordinates} coordinates; cartesian meshes can be read, and the R–z plane "
        "of cylindrical ones"
    )


@contextmanager
def _osiris(path: Path, file: h5py.File, options: Reading) -> Iterator[Contents]:
    files = _osiris_files(path, options)
    found: dict[str, LazyArray] = {}
    with ExitStack() as stack:
        for quantity, part in files.items():
            opened = file if part == path else stack.enter_context(arrays.open_hdf5(part))
            with _explaining_damage(part):
                found |= _osiris_arrays(quantity, part, opened)
        yield Contents("OSIRIS", {None: lambda: found}, list(files.values()))


def leading_file(path: Path) -> Path:
    """Let OSIRIS's file of b1, which stands for a frame, take the place of that of b2 or b3."""
    if OSIRIS_FILE.fullmatch(path.name) and path.name.startswith(("b2-", "b3-")):
        first = _osiris_file("b1", path)
        if first.is_file():
            return first
    return path


def _osiris_files(path: Path, options: Reading) -> dict[str, Path]:
    """List by quantity the files of B, and those that the options name, given the file of b1."""
    if not path.name.startswith("b1-"):
        raise NoFieldError(f"{path}: is one quantity of OSIRIS, and a frame needs b1 and b2")
    wanted = ["b1", "b2", *map(str.lower, [*options.names.values(), *options.sample])]
    files = {quantity: _osiris_file(quantity, path) for quantity in wanted}
    if not files["b2"].is_file():
        raise UserError(f"{path}: holds only b1, and {files['b2']} is not there")
    return {quantity: file for quantity, file in files.items() if file.is_file()}


def _osiris_arrays(quantity: str, path: Path, file: h5py.File) -> Arrays:
    """List a file's one array, which is indexed [x2, x1], with its time."""
    (dataset,) = (member for member in file.values() if isinstance(member, h5py.Dataset))
    axes = []
    for axis, size in enumerate(dataset.shape[::-1]):
        lower, upper = file[f"AXIS/AXIS{axis + 1}"][()].astype(float)
        axes.append(Axis("xyz"[axis], np.linspace(lower, upper, size, endpoint=False)))
    return {
        quantity: replace(_lazy(path, dataset), axes=lambda: axes[::-1]),
        f"{quantity}/@time": in_memory(np.asarray(file.attrs["TIME"])),
    }


def _osiris_file(quantity: str, path: Path) -> Path:
    """Name another quantity's file of that step, in the same folder or in one named after it."""
    given, average, step = OSIRIS_FILE.findall(path.name)[0]
    folder = path.parent if path.parent.name not in ("", "..") else path.parent.resolve()
    if folder.name == given + average:
        return folder.with_name(quantity + average) / (quantity + average + step)
    return path.with_name(quantity + average + step)

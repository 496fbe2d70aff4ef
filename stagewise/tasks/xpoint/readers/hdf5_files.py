"""HDF5, and what is built on it: netCDF-4, MATLAB 7.3, openPMD, and three codes' output."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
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
from stagewise.tasks.xpoint.ingest.options import Reading
from stagewise.tasks.xpoint.readers import athena, openpmd, osiris
from stagewise.tasks.xpoint.readers.contents import (
    Arrays,
    Axis,
    Contents,
    Index,
    NoFieldError,
    Stored,
    in_memory,
    size_name,
)
from stagewise.tasks.xpoint.readers.names import axis_role, last_name
from stagewise.tasks.xpoint.readers.packing import PACKING, text, unpacked

BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"


@contextmanager
def read_hdf5(path: Path, options: Reading) -> Iterator[Contents]:
    with hdf5.open_hdf5(path) as file, hdf5.explained(path):
        if FORMAT.matches(file.attrs):
            raise NoFieldError(f"{path}: is a store made from other frames")
        if "openPMD" in file.attrs:
            steps = {int(name): it for name, it in file.get("data", {}).items() if name.isdigit()}
            yield openpmd.contents({n: partial(_meshes, path, it) for n, it in steps.items()})
            return
        if athena.is_athena(file):
            with _listing(path):
                variables = athena.variables(path, file, options, partial(_stored, path))
            yield Contents("Athena++", {None: lambda: variables})
            return
        if osiris.is_osiris(path, file):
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
    files, arrays = osiris.frame_files(path, options), dict[str, Stored]()
    with ExitStack() as stack:
        for quantity, part in files.items():
            opened = file if part == path else stack.enter_context(hdf5.open_hdf5(part))
            with _listing(part):
                arrays |= osiris.arrays(quantity, opened, partial(_stored, part))
        yield Contents("OSIRIS", {None: lambda: arrays}, [*files.values()])


def _listing(path: Path) -> AbstractContextManager[None]:
    """Explain what h5py raises for a damaged type or link."""
    return explaining(path, "is damaged", ValueError, TypeError, KeyError, AttributeError)


def _stored(path: Path, dataset: h5py.Dataset) -> Stored:
    shape, numeric = dataset.shape or (), dataset.dtype.kind in "fiu" and dataset.shape is not None
    packing = cache(partial(_checked_packing, path, dataset))  # once for all of a stack's frames

    def read(index: Index) -> NDArray[Any]:
        attributes = packing()
        return unpacked(np.asarray(hdf5.read(dataset, index)), attributes)

    if "MATLAB_class" in dataset.attrs:  # which saves its axes last to first
        return Stored(shape[::-1], lambda index: read(index[::-1]).T, numeric=numeric)
    return Stored(shape, read, partial(_axes, path, dataset), numeric)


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
    return openpmd.arrays(path, step.attrs, found)

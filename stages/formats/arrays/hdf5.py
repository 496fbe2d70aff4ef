"""Opening HDF5 files with errors that name them, and writing them whole."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from stages.console import explaining
from stages.formats.files.atomic import atomic_file
from stages.formats.files.memory import require_memory
from stages.formats.files.versions import Format

SUFFIXES = (".h5", ".hdf5", ".hdf")


def open_hdf5(path: Path, expected: Format | None = None) -> h5py.File:
    path.open("rb").close()  # h5py's own errors for a missing or forbidden file are unreadable
    with explained(path):
        file = h5py.File(path, "r")
    if expected:
        expected.require(file.attrs, path)
    return file


def is_hdf5(path: Path) -> bool:
    """Tell by the content, whatever the suffix."""
    return os.access(path, os.R_OK) and h5py.is_hdf5(path)


def explained(path: Path) -> AbstractContextManager[None]:
    """Name the file in any error of a block that reads from it."""
    return explaining(path, "cannot be read as HDF5", OSError, RuntimeError)


def datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    """List every dataset in the file, by its path."""
    names: list[str] = []
    file.visit_links(names.append)
    return {name: item for name in names if isinstance(item := file.get(name), h5py.Dataset)}


def is_written(dataset: h5py.Dataset) -> bool:
    """Tell whether all of it was written. HDF5 reads the rest, as after a crash, as zeros."""
    if dataset.chunks:
        counts = np.ceil(np.divide(dataset.shape, dataset.chunks))
        return dataset.id.get_num_chunks() >= counts.prod()
    return dataset.is_virtual or dataset.id.get_storage_size() > 0


def read(dataset: h5py.Dataset, index: tuple[int | slice, ...] = ()) -> Any:
    """Read a part, if it fits in memory. A tiny file can declare a data set of any size."""
    shape = dataset.shape or ()
    parts = zip(shape, (*index, *[slice(None)] * len(shape)), strict=False)
    kept = [len(range(size)[part]) for size, part in parts if isinstance(part, slice)]
    what = f"{dataset.name.lstrip('/')}, of {'×'.join(map(str, shape))},"
    require_memory(dataset.file.filename, what, math.prod(kept) * dataset.dtype.itemsize)
    return dataset[index]


def sources(dataset: h5py.Dataset) -> list[tuple[Path, str]]:
    """List the files and data sets behind a virtual one, where HDF5 will look for them."""
    if not dataset.is_virtual:
        return []
    own, layout, found = Path(dataset.file.filename), dataset.id.get_create_plist(), []
    for n in range(layout.get_virtual_count()):
        # A name with %b stands for a series, which must at least have its first member.
        names = layout.get_virtual_filename(n), layout.get_virtual_dsetname(n)
        file, key = (name.replace("%b", "0").replace("%%", "%") for name in names)
        moved = own.parent / Path(file).name if Path(file).is_absolute() else Path(file)
        places = [own] if file == "." else [own.parent / file, moved]
        found.append((next(filter(Path.exists, places), places[0]), key))
    return found


def holds(path: Path, key: str) -> bool:
    """Tell whether a file is there, with all of that data set."""
    if not is_hdf5(path):
        return False
    with open_hdf5(path) as file:
        found = file.get(key)
        is_whole = isinstance(found, h5py.Dataset) and is_written(found)
        return is_whole and all(holds(*it) for it in sources(found) if it != (path, key))


@contextmanager
def create_hdf5(path: Path, kind: Format, description: str) -> Iterator[h5py.File]:
    """Write through a Python file, and with no cache of chunks, so that a full disk is an OSError.

    HDF5 crashes if a write fails while it closes something. So all is flushed before the file is
    closed, and after a failure the rest of what it writes is thrown away.
    """
    with (
        atomic_file(path) as draft,
        draft.open("w+b") as stream,
        h5py.File(stream, "w", rdcc_nbytes=0) as file,
    ):
        try:
            file.attrs.update(kind.stamp, description=description)
            yield file
            file.flush()
        except BaseException:
            nowhere = io.BytesIO()
            vars(stream).update(write=len, seek=nowhere.seek, truncate=int, flush=nowhere.flush)
            raise

"""Opening HDF5 files with errors that name them, and writing them whole."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from stages.console import UserError
from stages.formats.atomic import atomic_file
from stages.formats.versions import Format

SUFFIXES = (".h5", ".hdf5", ".hdf")


def open_hdf5(path: Path, expected: Format | None = None) -> h5py.File:
    path.open("rb").close()  # h5py's own errors for a missing or forbidden file are unreadable
    with explained(path):
        file = h5py.File(path, "r")
    if expected:
        expected.require(file.attrs, path)
    return file


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """For a block that reads from `path`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise UserError(f"{path}: cannot be read as HDF5 ({error})") from None


def datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    """Every dataset in the file, by its path."""
    names: list[str] = []
    file.visit_links(names.append)
    return {name: item for name in names if isinstance(item := file.get(name), h5py.Dataset)}


def is_written(dataset: h5py.Dataset) -> bool:
    """HDF5 reads what was never written, such as the frames after a crash, as zeros."""
    if dataset.chunks:
        counts = (
            -(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)
        )
        return dataset.id.get_num_chunks() >= math.prod(counts)
    return dataset.is_virtual or dataset.id.get_storage_size() > 0


@contextmanager
def create_hdf5(path: Path, kind: Format, description: str) -> Iterator[h5py.File]:
    with atomic_file(path) as draft, h5py.File(draft, "w") as file:
        file.attrs.update(kind.stamp, description=description)
        yield file

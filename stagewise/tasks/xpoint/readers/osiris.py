"""OSIRIS's HDF5 output, in which each quantity of a step has a file of its own."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from stagewise.core.console import UserError
from stagewise.tasks.xpoint.ingest.options import Reading
from stagewise.tasks.xpoint.readers.contents import Axis, NoFieldError, Stored, in_memory

# A quantity, any kind of average, and the step: b1-savg-000010.h5
FILE = re.compile(r"(\w+)((?:-\w+)*)(-\d+\.h5)")


def is_osiris(path: Path, file: h5py.File) -> bool:
    return "AXIS/AXIS1" in file and bool(FILE.fullmatch(path.name))


def leading_file(path: Path) -> Path:
    """Let the file of b1, which stands for a frame, take the place of another component's."""
    is_other = FILE.fullmatch(path.name) and path.name[:3] in ("b2-", "b3-")
    return _file_of("b1", path) if is_other and _file_of("b1", path).is_file() else path


def frame_files(path: Path, options: Reading) -> dict[str, Path]:
    """List by quantity the files of B, and those that the options name, given the file of b1."""
    if not path.name.startswith("b1-"):
        raise NoFieldError(f"{path}: is one quantity of OSIRIS, and a frame needs b1 and b2")
    if not (second := _file_of("b2", path)).is_file():
        raise UserError(f"{path}: holds only b1, and {second} is not there")
    wanted = ["b1", "b2", *map(str.lower, [*options.names.values(), *options.sample])]
    return {name: _file_of(name, path) for name in wanted if _file_of(name, path).is_file()}


def arrays(
    quantity: str, file: h5py.File, stored: Callable[[h5py.Dataset], Stored]
) -> dict[str, Stored]:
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
    given, average, step = FILE.findall(path.name)[0]
    folder = path.parent if path.parent.name not in ("", "..") else path.parent.resolve()
    if folder.name == given + average:
        return folder.with_name(quantity + average) / (quantity + average + step)
    return path.with_name(quantity + average + step)

"""Frames from named arrays: npz files, HDF5 files, and reconClassifier's cache of npy files."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from stages.console import UserError, listed, note
from stages.formats.arrays import hdf5
from stages.formats.arrays.npz import open_npy, open_npz
from stages.xpoint.ingest import raw
from stages.xpoint.ingest.raw import FieldFile, NoFieldError, RawFrame, size_name

CACHE_FILE = re.compile(r"(\d+)_(\w+)\.(?:npy|txt)")
FIELDS = ("psi", "bx", "by", "jz")
NAMES = (*FIELDS, "x", "y", "z", "time", "t")

Arrays = Mapping[str, Any]  # each with `shape` and `dtype`, and read by `[()]` or `[k]`


def array_file(path: Path) -> FieldFile:
    with _open(path) as arrays:
        names = _field_names(path, arrays)
        shape = raw.common_shape(str(path), {name: arrays[name].shape for name in names})
        stack = _stack_size(path, names[0], shape, arrays)
        times = _times(path, arrays, stack or 1)

    def read(positions: Sequence[int]) -> Iterator[RawFrame]:
        with _open(path) as arrays:
            axes = [np.asarray(arrays[name][()]) if name in arrays else None for name in "xy"]
            for position in positions:
                index, where = (position, f"{path}, frame {position}") if stack else ((), str(path))
                fields = {name: np.squeeze(arrays[name][index]) for name in names}
                yield raw.raw_frame(where, fields, axes, times[position])

    return FieldFile(read, stack)


@contextmanager
def _open(path: Path) -> Iterator[Arrays]:
    if path.suffix.lower() == ".npz":
        with open_npz(path) as arrays:
            yield _by_name(path, arrays)
    elif path.suffix.lower() == ".npy":
        with _open_cache(path) as cached:
            yield cached
    else:
        with hdf5.open_hdf5(path) as file, hdf5.explained(path):
            found = _by_name(path, hdf5.datasets(file))
            for name, dataset in found.items():
                if not hdf5.is_written(dataset):
                    shape = size_name(dataset.shape or ())
                    raise UserError(f"{path}: {name} is declared as {shape}, but not all written")
            times = [value for key, value in file.attrs.items() if key.lower() in ("time", "t")]
            yield {"t": np.asarray(times[0]), **found} if times else found


def _by_name(path: Path, arrays: Arrays) -> Arrays:
    """Pick the arrays that matter, by their last name in lower case.

    The fields come from one group. Coordinates and time may be in another, if they fit the fields.
    """
    last = {key: PurePosixPath(key).name.strip().lower() for key in arrays}
    keys = {name: [key for key in arrays if last[key] == name] for name in NAMES}
    leading = keys["bx"] or keys["by"] or keys["psi"]
    if len(leading) > 1:
        raise UserError(f"{path}: has several fields ({listed(leading)}); keep one, or stack them")
    if not leading:
        return {}
    home, shape = PurePosixPath(leading[0]).parent, arrays[leading[0]].shape or ()
    fitting = {(), (1,), shape, *((size + edges,) for size in shape for edges in (0, 1))}
    found = {}
    for name, candidates in keys.items():
        beside = [key for key in candidates if PurePosixPath(key).parent == home]
        elsewhere = [it for it in candidates if name not in FIELDS and arrays[it].shape in fitting]
        if chosen := beside or sorted(elsewhere, key=lambda key: key.count("/")):
            found[name] = arrays[chosen[0]]
    return found


@contextmanager
def _open_cache(psi: Path) -> Iterator[Arrays]:
    """Open N_psi.npy and the files beside it. N_Jz.npy is divided by μ0, so Jz is derived anew."""
    number = psi.name.split("_")[0]
    with ExitStack() as stack:
        arrays: dict[str, Any] = {
            name.lower(): stack.enter_context(open_npy(path))
            for name in ("psi", "Bx", "By", "coords")
            if (path := psi.with_name(f"{number}_{name}.npy")).exists()
        }
        coords = arrays.pop("coords", None)
        if coords and coords.dtype.hasobject:
            note(f"{psi.parent}: its coordinates are pickled and not read; x and y count cells")
        elif coords:
            if len(coords.shape) < 2 or coords.shape[0] < 2:
                raise UserError(f"{psi.with_name(f'{number}_coords.npy')}: expected a row per axis")
            arrays["x"], arrays["y"] = coords[0], coords[1]
        yield arrays


def _field_names(path: Path, arrays: Arrays) -> list[str]:
    names = ["psi"] if "psi" in arrays else []
    if "bx" in arrays and "by" in arrays:
        names += ["bx", "by"]
    elif not names and ("bx" in arrays or "by" in arrays):
        raise UserError(f"{path}: has only one of bx and by; a field needs both, or psi")
    if not names or all(len(arrays[name].shape) < 2 for name in names):
        raise NoFieldError(f"{path}: holds no magnetic field (2-D arrays psi, or bx and by)")
    return [*names, "jz"] if "jz" in arrays else names


def _stack_size(path: Path, name: str, shape: tuple[int, ...], arrays: Arrays) -> int | None:
    """Tells a stack of frames, [time, x, y], from one frame and from a 3-D field."""
    if sum(size != 1 for size in shape) <= 2:
        return None
    length = {key: math.prod(array.shape) for key, array in arrays.items()}
    timed = shape[0] in (length.get("time"), length.get("t"))
    grid = tuple(size for size in shape[1:] if size != 1)
    axes = length.get("x"), length.get("y")
    in_space = length.get("z", 1) > 1 or shape[0] == shape[1] or axes == shape[:2]
    in_space = in_space or "time" in length or "t" in length  # a time that fits no stack
    if len(grid) > 2 or (in_space and not timed) or not shape[0]:
        raise UserError(
            f"{path}: {name} is {size_name(shape)}, which looks like a 3-D field; save a 2-D "
            "slice, or a stack indexed [time, x, y] with an array `time`"
        )
    if not timed:
        note(f"{path}: taking {size_name(shape)} as {shape[0]} frames of {size_name(grid)}")
    return shape[0]


def _times(path: Path, arrays: Arrays, count: int) -> list[float]:
    stored = arrays.get("time", arrays.get("t"))
    if stored is None:
        return [math.nan] * count
    if stored.dtype.kind not in "fiu" or math.prod(stored.shape) != count:
        note(f"{path}: its time is not one number per frame, and is left blank")
        return [math.nan] * count
    return [float(time) for time in np.ravel(stored[()])]

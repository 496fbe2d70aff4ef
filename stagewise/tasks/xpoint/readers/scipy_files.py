"""The two formats that scipy reads: MATLAB's up to version 7, and classic netCDF."""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat, netcdf_file, whosmat
from scipy.io.matlab import MatReadError

from stagewise.core.console import explaining
from stagewise.core.memory import require_memory
from stagewise.tasks.xpoint.readers.contents import (
    PACKING,
    Axis,
    Contents,
    Index,
    LazyArray,
    in_memory,
    size_name,
    unpacked,
)
from stagewise.tasks.xpoint.readers.options import Reading

DAMAGE = ValueError, TypeError, LookupError, OSError, EOFError
BYTES = {"double": 8, "single": 4}  # of MATLAB's numbers
DEFAULT_FILL = 9.969209968386869e36  # of netCDF's floats, where they state none


@contextmanager
def read_mat(path: Path, _options: Reading) -> Iterator[Contents]:
    """Read an array of floats on request, and anything else, such as a struct, at once."""
    errors = *DAMAGE, MatReadError, NotImplementedError, zlib.error
    explained = partial(explaining, path, "cannot be read as a MATLAB file", *errors)

    def load(*names: str) -> dict[str, Any]:
        with explained():
            return loadmat(stream, simplify_cells=True, variable_names=names)

    def stored(name: str, shape: tuple[int, ...], kind: str) -> LazyArray:
        @cache
        def whole() -> NDArray[Any]:
            require_memory(path, f"{name}, of {size_name(shape)},", BYTES[kind] * math.prod(shape))
            return np.asarray(load(name)[name])

        return LazyArray(tuple(it for it in shape if it != 1), lambda index: whole()[index])

    with path.open("rb") as stream:
        with explained():
            listing = whosmat(stream)
        arrays: dict[str, LazyArray] = {}
        for name, shape, kind in listing:
            is_plain = kind in BYTES and math.prod(shape)
            arrays |= {name: stored(name, shape, kind)} if is_plain else dict(_members(load(name)))
        yield Contents("MATLAB", {None: lambda: arrays})


def _members(struct: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, LazyArray]]:
    for name, value in struct.items():
        if isinstance(value, dict):
            yield from _members(value, f"{above}{name}/")
        elif isinstance(value, np.ndarray | np.generic | int | float):
            yield above + name, in_memory(np.asarray(value))


@contextmanager
def read_classic_netcdf(path: Path, _options: Reading) -> Iterator[Contents]:
    def read(name: str, index: Index) -> NDArray[Any]:
        variable = file.variables[name]
        attributes = {it: getattr(variable, it) for it in PACKING if hasattr(variable, it)}
        default = {"_FillValue": DEFAULT_FILL} if variable.data.dtype.kind == "f" else {}
        return unpacked(np.array(variable.data[index]), default | attributes)

    def stored(name: str) -> LazyArray:
        dimensions, data = file.variables[name].dimensions, file.variables[name].data
        return LazyArray(
            data.shape,
            lambda index: read(name, index),
            lambda: [Axis(it, read(it, ()) if it in file.variables else None) for it in dimensions],
            data.dtype.kind in "fiu",
        )

    with explaining(path, "is truncated or damaged", *DAMAGE):
        file = netcdf_file(path)
    with file:
        arrays = {name: stored(name) for name in file.variables}
        yield Contents("netCDF", {None: lambda: arrays}, may_misname_axes=True)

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

    def lazy(name: str, shape: tuple[int, ...], kind: str) -> LazyArray:
        @cache
        def whole() -> NDArray[Any]:
            require_memory(path, f"{name}, of {size_name(shape)},", BYTES[kind] * math.prod(shape))
            return np.asarray(load(name)[name])

        return LazyArray(tuple(size for size in shape if size != 1), lambda index: whole()[index])

    with path.open("rb") as stream:
        with explained():
            listing = whosmat(stream)
        arrays: dict[str, LazyArray] = {}
        for name, shape, kind in listing:
            if kind in BYTES and math.prod(shape):
                arrays[name] = lazy(name, shape, kind)
            else:
                arrays.update(_members(load(name)))
        yield Contents("MATLAB", {None: lambda: arrays})


def _members(struct: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, LazyArray]]:
    """Yield the numbers and arrays within a struct, by their paths."""
    for name, value in struct.items():
        if isinstance(value, dict):
            yield from _members(value, f"{above}{name}/")
        elif isinstance(value, np.ndarray | np.generic | int | float):
            yield above + name, in_memory(np.asarray(value))


@contextmanager
def read_classic_netcdf(path: Path, _options: Reading) -> Iterator[Contents]:
    """Open a file of netCDF 3, whose variables are mapped and not read."""

    def read(name: str, index: Index) -> NDArray[Any]:
        variable = file.variables[name]
        attributes = {key: getattr(variable, key) for key in PACKING if hasattr(variable, key)}
        default = {"_FillValue": DEFAULT_FILL} if variable.data.dtype.kind == "f" else {}
        return unpacked(np.array(variable.data[index]), default | attributes)

    def axes(name: str) -> list[Axis]:
        return [
            Axis(dimension, read(dimension, ()) if dimension in file.variables else None)
            for dimension in file.variables[name].dimensions
        ]

    def lazy(name: str) -> LazyArray:
        data = file.variables[name].data
        numeric = data.dtype.kind in "fiu"
        return LazyArray(data.shape, partial(read, name), partial(axes, name), numeric)

    with explaining(path, "is truncated or damaged", *DAMAGE):
        file = netcdf_file(path)
    with file:
        arrays = {name: lazy(name) for name in file.variables}
        yield Contents("netCDF", {None: lambda: arrays}, may_misname_axes=True)

"""The two formats that scipy reads: MATLAB's up to version 7, and classic netCDF."""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat, netcdf_file, whosmat
from scipy.io.matlab import MatReadError

from stages.console import explaining
from stages.formats.files.memory import require_memory
from stages.xpoint.ingest.options import Reading
from stages.xpoint.readers.contents import Axis, Contents, Index, Stored, in_memory
from stages.xpoint.readers.packing import PACKING, unpacked

DAMAGE = ValueError, TypeError, LookupError, OSError, EOFError
BYTES = {"double": 8, "single": 4}  # of MATLAB's numbers
DEFAULT_FILL = 9.969209968386869e36  # of netCDF's floats, where they state none


@contextmanager
def read_mat(path: Path, _options: Reading) -> Iterator[Contents]:
    errors = *DAMAGE, MatReadError, NotImplementedError, zlib.error
    with path.open("rb") as stream, explaining(path, "cannot be read as a MATLAB file", *errors):
        size = sum(math.prod(shape) * BYTES.get(kind, 0) for _, shape, kind in whosmat(stream))
        require_memory(path, "it is read whole, and so", size)
        arrays = dict(_members(loadmat(stream, simplify_cells=True)))
    yield Contents("MATLAB", {None: lambda: arrays})


def _members(struct: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Stored]]:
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

    def stored(name: str) -> Stored:
        dimensions, data = file.variables[name].dimensions, file.variables[name].data
        return Stored(
            data.shape,
            lambda index: read(name, index),
            lambda: [Axis(it, read(it, ()) if it in file.variables else None) for it in dimensions],
            data.dtype.kind in "fiu",
        )

    with explaining(path, "is truncated or damaged", *DAMAGE):
        file = netcdf_file(path)
    with file:
        arrays = {name: stored(name) for name in file.variables}
        yield Contents("netCDF", {None: lambda: arrays})

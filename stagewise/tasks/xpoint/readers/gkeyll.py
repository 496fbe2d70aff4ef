"""Gkeyll's binary arrays, and the frames in its field files.

File type 1 has one block, and type 3 has a block per MPI rank. Modal data has the coefficients of
products of Legendre polynomials, which are orthonormal on [-1, 1]².
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import IO, Any

import msgpack
import numpy as np
from numpy.polynomial.legendre import legvander
from numpy.typing import NDArray

from stagewise.core.console import UserError, counted, note, working_on
from stagewise.core.memory import require_memory
from stagewise.tasks.xpoint.readers.contents import (
    Axis,
    Contents,
    NoFieldError,
    in_memory,
    size_name,
)
from stagewise.tasks.xpoint.readers.options import Reading

MAGIC = b"gkyl0"
REAL_TYPES = {1: "<f4", 2: "<f8"}
OTHER_FILE_TYPES = {2: "a time series", 4: "a multi-block index", 5: "a multi-block topology"}
MOST_DIMENSIONS = 7

BASES = ("serendipity", "tensor")
ORDERS = 1, 2, 3

FIELD_FILE = re.compile(r"(.*[-_])?field_(\d+)\.gkyl", re.IGNORECASE)
NAMES = "Ex", "Ey", "Ez", "Bx", "By", "Bz", "phi_E", "phi_B"
COMPONENTS = len(NAMES)


@dataclass(frozen=True)
class GkylArray:
    """A file's `values` as (*cells, values per cell), with the domain's edges and the metadata."""

    values: NDArray[np.floating]
    lower: tuple[float, ...]
    upper: tuple[float, ...]
    metadata: dict[str, Any]

    def centres(self, axis: int) -> NDArray[np.floating]:
        cells = self.values.shape[axis]
        width = (self.upper[axis] - self.lower[axis]) / cells
        return self.lower[axis] + width * (np.arange(cells) + 0.5)


class _Reader:
    """A reader that never takes the header's word for how much there is to read."""

    def __init__(self, stream: IO[bytes], path: Path) -> None:
        self.stream, self.path, self.size = stream, path, path.stat().st_size

    def require(self, size: int) -> None:
        if (end := self.stream.tell() + size) > self.size:
            raise UserError(
                f"{self.path}: is truncated: its header claims at least {end:,} bytes "
                f"and it holds {self.size:,}"
            )

    def array(self, dtype: str, count: int) -> NDArray[Any]:
        size = count * np.dtype(dtype).itemsize
        self.require(size)
        return np.frombuffer(self.stream.read(size), dtype)

    def integers(self, count: int) -> list[int]:
        return self.array("<u8", count).tolist()

    def damaged(self, cause: str) -> UserError:
        return UserError(f"{self.path}: is damaged, or not a Gkeyll array: {cause}")


def read_gkyl(path: Path) -> GkylArray:
    """Read any .gkyl array on a grid, whether it is a magnetic field or not."""
    working_on(path)
    with path.open("rb") as stream:
        reader = _Reader(stream, path)
        file_type, metadata = _read_preamble(reader)
        real_type, dimensions = reader.integers(2)
        if not 1 <= dimensions <= MOST_DIMENSIONS:
            raise reader.damaged(f"it claims {dimensions:,} dimensions")
        if real_type not in REAL_TYPES:
            raise UserError(f"{path}: holds integers (type {real_type}), not float32 or float64")
        cells = reader.integers(dimensions)
        lower, upper = reader.array("<f8", 2 * dimensions).reshape(2, -1).tolist()
        if not all(abs(edge) < 1e300 for edge in (*lower, *upper)):
            raise reader.damaged(f"its domain is {lower} to {upper}")
        cell_bytes, cell_count = reader.integers(2)

        dtype = REAL_TYPES[real_type]
        per_cell, remainder = divmod(cell_bytes, np.dtype(dtype).itemsize)
        reader.require(math.prod(cells) * cell_bytes)
        if remainder or not per_cell or not cell_count or cell_count != math.prod(cells):
            raise reader.damaged(f"{cell_count:,} cells of {cell_bytes:,} bytes on a {cells} grid")
        require_memory(path, f"an array of {cell_count:,} cells", cell_count * cell_bytes)
        if file_type == 1:
            values = reader.array(dtype, cell_count * per_cell).reshape(*cells, per_cell)
        else:
            values = _read_ranges(reader, dtype, cells, per_cell)
    return GkylArray(values, tuple(lower), tuple(upper), metadata)


def _read_preamble(reader: _Reader) -> tuple[int, dict[str, Any]]:
    if reader.stream.read(len(MAGIC)) != MAGIC:  # version 0 starts straight at the array
        reader.stream.seek(0)
        return 1, {}
    _version, file_type, metadata_size = reader.integers(3)
    if file_type not in (1, 3):
        kind = OTHER_FILE_TYPES.get(file_type, "unknown")
        raise UserError(f"{reader.path}: has file type {file_type} ({kind}), not a field on a grid")
    packed = reader.array("u1", metadata_size).tobytes()
    try:
        metadata = msgpack.unpackb(packed) if packed else {}
    except ValueError:
        metadata = None
    if not isinstance(metadata, dict):
        raise reader.damaged("its metadata is not a MessagePack map")
    return file_type, metadata


def _read_ranges(reader: _Reader, dtype: str, cells: list[int], per_cell: int) -> NDArray[Any]:
    """Join the blocks of a file of type 3."""
    values = np.empty((*cells, per_cell), dtype)
    filled = np.zeros(cells, dtype=bool)
    for _ in range(reader.integers(1)[0]):
        first, last = reader.integers(len(cells)), reader.integers(len(cells))  # from 1, inclusive
        shape = [end - start + 1 for start, end in zip(first, last, strict=True)]
        block = tuple(slice(start - 1, end) for start, end in zip(first, last, strict=True))
        count = reader.integers(1)[0]
        if list(filled[block].shape) != shape or count != math.prod(shape):
            raise reader.damaged(f"range {first} to {last} does not fit its {cells} grid")
        values[block] = reader.array(dtype, count * per_cell).reshape(*shape, per_cell)
        filled[block] = True
    if not filled.all():
        raise reader.damaged(f"its ranges leave {np.count_nonzero(~filled):,} cells out")
    return values


def degrees(basis: str, order: int) -> list[tuple[int, int]]:
    """List each basis function's degree in x and y, in the order that Gkeyll stores them."""
    pairs = list(product(range(order + 1), range(order + 1)))
    if basis == "serendipity":  # degrees of one are free; the others may add up to the order
        pairs = [pair for pair in pairs if sum(degree for degree in pair if degree > 1) <= order]
    return sorted(pairs, key=lambda pair: (sum(pair), max(pair), pair[1]))


@np.errstate(all="ignore")  # values that are not finite are refused later, with their place
def evaluate(
    values: NDArray[np.floating], basis: str, order: int, points: int
) -> NDArray[np.floating]:
    """Sample (nx, ny, components × functions) as (nx × points, ny × points, components).

    One point stands for the cell's average; more are the centres of equal sub-cells.
    """
    in_x, in_y = np.transpose(degrees(basis, order))
    nx, ny, _ = values.shape
    coefficients = values.reshape(nx, ny, -1, len(in_x))
    if points == 1:
        return coefficients[..., 0] / 2
    centres = (2 * np.arange(points) + 1) / points - 1
    legendre = legvander(centres, order) * np.sqrt(np.arange(order + 1) + 0.5)
    functions = legendre[:, None, in_x] * legendre[None, :, in_y]
    sampled = np.einsum("xycf,pqf->xpyqc", coefficients, functions, optimize=True)
    return sampled.reshape(nx * points, ny * points, -1)


@contextmanager
def read_gkeyll(path: Path, options: Reading) -> Iterator[Contents]:
    """Open a field file, which has the components of E and B."""
    stored = read_gkyl(path)
    array = sampled(path, stored, options)
    *cells, components = array.values.shape
    is_modal_field = components > COMPONENTS and FIELD_FILE.fullmatch(path.name)
    if len(cells) != 2 and (components == COMPONENTS or is_modal_field):
        raise UserError(f"{path}: is a {len(cells)}-D field ({size_name(cells)}), not 2-D")
    if components != COMPONENTS:
        raise _no_field(path, array)
    if not FIELD_FILE.fullmatch(path.name):
        note(f"{path}: not named NAME-field_N.gkyl; taking components 3 and 4 for Bx and By")
    axes = [Axis("x", array.centres(0)), Axis("y", array.centres(1))]
    arrays = {name: in_memory(array.values[..., index], axes) for index, name in enumerate(NAMES)}
    if isinstance(time := array.metadata.get("time"), int | float):
        arrays["@time"] = in_memory(np.array(time))
    yield Contents("Gkeyll", {None: lambda: arrays}, subcells=cells[0] // len(stored.values))


def sampled(path: Path, array: GkylArray, options: Reading) -> GkylArray:
    """Turn 2-D modal coefficients into values at points, and leave anything else as it is."""
    stated = array.metadata
    order = stated.get("polyOrder", stated.get("poly_order", options.poly_order))
    basis = stated.get("basisType", stated.get("basis_type", options.basis))
    if not order or array.values.ndim != 3:
        return array
    if basis not in BASES or order not in ORDERS:
        raise UserError(
            f"{path}: has the {basis} basis of order {order}; serendipity and tensor bases "
            f"up to order {max(ORDERS)} can be read"
        )
    if array.values.shape[-1] % len(degrees(basis, order)):
        raise UserError(
            f"{path}: its {array.values.shape[-1]} values per cell do not fit the {basis} basis "
            f"of order {order}"
        )
    values = evaluate(array.values, basis, order, options.subcells)
    return replace(array, values=values, metadata={**array.metadata, "polyOrder": order})


def _no_field(path: Path, array: GkylArray) -> UserError:
    per_cell = array.values.shape[-1]
    if FIELD_FILE.fullmatch(path.name) and "polyOrder" not in array.metadata:
        for order, basis in product(ORDERS, BASES):
            if per_cell == COMPONENTS * len(degrees(basis, order)):
                return UserError(
                    f"{path}: is modal but does not state its basis; its {per_cell} values per "
                    f"cell fit --basis {basis} --poly-order {order} (in params.yaml, "
                    "convert.basis and convert.poly_order)"
                )
    read_as = f"at order {array.metadata['polyOrder']}, " if "polyOrder" in array.metadata else ""
    return NoFieldError(
        f"{path}: holds no magnetic field: {read_as}it has {counted(per_cell, 'component')}, "
        f"and a Gkeyll field file has {COMPONENTS}"
    )

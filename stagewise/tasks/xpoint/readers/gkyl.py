"""Gkeyll's binary arrays: file types 1 (one block) and 3 (a block per MPI rank)."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, working_on
from stagewise.core.memory import require_memory

MAGIC = b"gkyl0"
REAL_TYPES = {1: "<f4", 2: "<f8"}
OTHER_FILE_TYPES = {2: "a time series", 4: "a multi-block index", 5: "a multi-block topology"}
MOST_DIMENSIONS = 7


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
        return [int(value) for value in self.array("<u8", count)]

    def damaged(self, cause: str) -> UserError:
        return UserError(f"{self.path}: is damaged, or not a Gkeyll array: {cause}")


def read_gkyl(path: Path) -> GkylArray:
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

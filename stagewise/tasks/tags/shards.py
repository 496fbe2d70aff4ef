"""Tokenized documents on disk, read one at a time in any order.

`train-00000.bin` holds documents end to end, each as unsigned integers: its test unit, its number
of labels, their numbers, and its tokens. `train-00000.idx` holds their byte offsets and the file's
length, as uint64. All is little-endian.
"""

from collections.abc import Iterable, Sequence
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.io.arrays import read_at

PER_SHARD = 200_000


class Tokenized(NamedTuple):
    tokens: NDArray[np.integer]
    labels: Sequence[int] | NDArray[np.integer] = ()
    unit: int = 0

    def packed(self, dtype: str) -> bytes:
        head = np.array([self.unit, len(self.labels), *self.labels], dtype)
        return head.tobytes() + self.tokens.astype(dtype).tobytes()


def write_shards(folder: Path, split: str, documents: Iterable[bytes]) -> int:
    """Write a split's packed documents, and return their number."""
    documents, total = iter(documents), 0
    for shard in count():
        path = _path(folder, split, shard)
        with path.open("wb", buffering=2**20) as stream:
            sizes = np.fromiter(map(stream.write, islice(documents, PER_SHARD)), np.int64)
        path.with_suffix(".idx").write_bytes(np.append(0, sizes).cumsum().astype("<u8").tobytes())
        total += len(sizes)
        if len(sizes) < PER_SHARD:
            break
    return total


class Shards:
    """A split's documents. The files are read and not mapped, so memory stays that of a batch."""

    def __init__(self, folder: Path, split: str, length: int, dtype: str) -> None:
        self.length, self.dtype = length, dtype
        paths = (_path(folder, split, shard) for shard in range(length // PER_SHARD + 1))
        self._files = [(path, path.with_suffix(".idx")) for path in paths]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Tokenized:
        shard, place = divmod(index, PER_SHARD)
        path, offsets = self._files[shard]
        start, end = np.frombuffer(read_at(offsets, 8 * place, 16), "<u8").tolist()
        numbers = np.frombuffer(read_at(path, start, end - start), self.dtype).astype(np.int64)
        unit, labels = numbers[:2].tolist()
        return Tokenized(numbers[2 + labels :], numbers[2 : 2 + labels], unit)


def _path(folder: Path, split: str, shard: int) -> Path:
    return folder / f"{split}-{shard:05}.bin"

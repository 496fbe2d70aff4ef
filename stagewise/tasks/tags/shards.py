"""Tokenized documents on disk, read one at a time in any order.

`train-00000.bin` holds documents end to end, each as unsigned integers: its test unit, its number
of labels, their numbers, and its tokens. `train-00000.idx` holds their byte offsets and the file's
length, as uint64. All is little-endian.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.core.files import read_at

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
    documents = iter(documents)
    total = 0
    for shard in count():
        data_path, index_path = _shard_paths(folder, split, shard)
        offsets = [0]
        with data_path.open("wb", buffering=2**20) as stream:
            for document in islice(documents, PER_SHARD):
                offsets.append(offsets[-1] + stream.write(document))
        index_path.write_bytes(np.array(offsets, "<u8").tobytes())
        written = len(offsets) - 1
        total += written
        if written < PER_SHARD:
            break
    return total


class Shards:
    """A split's documents. The files are read and not mapped, so memory stays that of a batch."""

    def __init__(self, folder: Path, split: str, length: int, dtype: str) -> None:
        self.length, self.dtype = length, dtype
        shards = range(length // PER_SHARD + 1)
        self._paths = [_shard_paths(folder, split, shard) for shard in shards]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Tokenized]:
        return (self[index] for index in range(self.length))

    def __getitem__(self, index: int) -> Tokenized:
        shard, place = divmod(index, PER_SHARD)
        data_path, index_path = self._paths[shard]
        start, end = np.frombuffer(read_at(index_path, 8 * place, 16), "<u8").tolist()
        numbers = np.frombuffer(read_at(data_path, start, end - start), self.dtype).astype(np.int64)
        unit, label_count = numbers[:2].tolist()
        return Tokenized(numbers[2 + label_count :], numbers[2 : 2 + label_count], unit)


def _shard_paths(folder: Path, split: str, shard: int) -> tuple[Path, Path]:
    return folder / f"{split}-{shard:05}.bin", folder / f"{split}-{shard:05}.idx"

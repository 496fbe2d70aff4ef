"""The encoded rows on disk: for each split, float32 [row, (inputs…, answer, unit)]."""

import mmap
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.engine.splits import SPLITS
from stages.formats.files.versions import Format

SIMULATED = Path("data/simulated.csv")
ROWS = Path("data/rows")
FORMAT = Format("stagewise.rows", 1)
MANIFEST = "manifest.json"
RESIDENT_BYTES = 2**28  # of a larger file, the pages are let go after each batch


def write_rows(
    folder: Path, inputs: Iterable[NDArray[Any]], splits: NDArray[Any], *last: NDArray[Any]
) -> None:
    """Write each split's rows. `inputs` comes in chunks; `splits` and the `last` are whole."""
    with ExitStack() as stack:
        files, start = [stack.enter_context((folder / f"{it}.f32").open("wb")) for it in SPLITS], 0
        for chunk in inputs:
            own, start = slice(start, start + len(chunk)), start + len(chunk)
            rows = np.column_stack([chunk, *(column[own] for column in last)]).astype("<f4")
            for code, file in enumerate(files):
                file.write(rows[splits[own] == code].tobytes())


class Rows:
    def __init__(self, folder: Path, split: str) -> None:
        manifest, self.path = FORMAT.read_json(folder / MANIFEST), folder / f"{split}.f32"
        self.width = manifest["numbers"] + len(manifest["categories"]) + 2

    def __len__(self) -> int:
        return len(self._mapped) // (4 * self.width)

    def read(self, indices: Sequence[int]) -> NDArray[np.float32]:
        rows = np.frombuffer(self._mapped, "<f4").reshape(-1, self.width).take(indices, axis=0)
        if len(self._mapped) > RESIDENT_BYTES:
            self._mapped.madvise(mmap.MADV_DONTNEED)
        return rows

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "width": self.width}

    @cached_property
    def _mapped(self) -> mmap.mmap:
        with self.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

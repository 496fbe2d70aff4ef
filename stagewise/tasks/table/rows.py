"""The encoded rows on disk: for each split, float32 [row, (inputs…, answer, unit)]."""

import mmap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stagewise.core.files import Format
from stagewise.core.splits import SPLITS

Kind = Literal["number", "category", "date", "ignored"]  # of a column

SIMULATED = Path("data/simulated.csv")
ROWS = Path("data/rows")
FORMAT = Format("stagewise.rows", 1)
MANIFEST = "manifest.json"
PLACES = "splits.csv"  # of each row of the user's file
CYCLES = (365.2425, 7.0, 1.0)  # in days; a date has a sine and a cosine of each
RARE = 0.4  # of an equal share: a class below it is rare, such as one of two below 20%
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


def input_places(manifest: Mapping[str, Any]) -> dict[str, range]:
    """Find each column's inputs in a row: the numbers come first, and then the categories."""
    places, start = {}, 0
    for column in sorted(manifest["columns"], key=lambda it: it["kind"] == "category"):
        count = input_count(column["kind"], column["has_gaps"])
        places[column["name"]] = range(start, start := start + count)
    return places


def input_count(kind: str, has_gaps: bool) -> int:
    return 1 + has_gaps + 2 * len(CYCLES) * (kind == "date")


def has_rare_class(shares: Sequence[float]) -> bool:
    return min(shares) * len(shares) < RARE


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

    def sample_of(self, most: int) -> NDArray[np.float32]:
        """Read all rows or, if there are more than `most`, the same random ones each time."""
        chosen = np.random.default_rng(0).choice(len(self), min(most, len(self)), replace=False)
        return self.read(np.sort(chosen).tolist())

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "width": self.width}

    @cached_property
    def _mapped(self) -> mmap.mmap:
        with self.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

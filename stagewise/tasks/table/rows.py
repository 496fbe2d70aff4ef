"""The encoded rows on disk: for each split, float32 [row, (inputs…, answer, test unit)]."""

import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stagewise.core.files import Format
from stagewise.core.fold_paths import in_fold
from stagewise.core.splits import SPLITS, Sides
from stagewise.io.tables import saved_rows

Kind = Literal["number", "category", "date", "text", "ignored"]  # of a column
Facts = Mapping[str, Any]  # the manifest, and in a model file also what training added to it

SIMULATED = Path("data/simulated.csv")
OWN_ROWS = Path("data/rows")  # of the project's own model, also within a fold
ROWS = in_fold(OWN_ROWS)
FORMAT = Format("stagewise.rows", 2)
MANIFEST = "manifest.json"
PLACES = "splits.csv"  # the place, split and name of each row of the user's file
ANSWER, UNIT = -2, -1  # their places in a stored row
CYCLES = (365.2425, 7.0, 1.0)  # in days; a date has a sine and a cosine of each
RARE = 0.4  # of an equal share: a class below it is rare, such as one of two below 20%
RESIDENT_BYTES = 2**28  # of a larger file, the pages are let go after each batch


def write_rows(
    folder: Path,
    chunks: Iterable[NDArray[np.float32]],
    sides: Sides,
    answers: NDArray[Any],
    units: NDArray[Any],
) -> None:
    """Write each split's rows. The inputs come in `chunks`, and the other arrays are whole."""
    with ExitStack() as stack:
        files = [stack.enter_context((folder / f"{split}.f32").open("wb")) for split in SPLITS]
        start = 0
        for inputs in chunks:
            span = slice(start, start + len(inputs))
            rows = np.column_stack([inputs, answers[span], units[span]]).astype("<f4")
            for side, file in enumerate(files):
                file.write(rows[sides[span] == side].tobytes())
            start = span.stop


class Rows:
    """The stored rows of one split, which are read from disk as they are asked for."""

    def __init__(self, folder: Path, split: str) -> None:
        manifest = FORMAT.read_json(folder / MANIFEST)
        self.path = folder / f"{split}.f32"
        self.width = manifest["numbers"] + len(manifest["categories"]) + 2

    def __len__(self) -> int:
        return len(self._mapped) // (4 * self.width)

    def read(self, indices: Sequence[int]) -> NDArray[np.float32]:
        rows = np.frombuffer(self._mapped, "<f4").reshape(-1, self.width).take(indices, axis=0)
        if len(self._mapped) > RESIDENT_BYTES:
            self._mapped.madvise(mmap.MADV_DONTNEED)
        return rows

    def __getstate__(self) -> dict[str, Any]:
        """Leave the mapping out, so that a loader's worker makes its own."""
        return {"path": self.path, "width": self.width}

    @cached_property
    def _mapped(self) -> mmap.mmap:
        with self.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def places_in_test(folder: Path) -> Iterator[dict[str, str]]:
    """Read what PLACES says of each test row, in the order of the stored rows."""
    with (folder / PLACES).open(encoding="utf-8", newline="") as stream:
        yield from (place for place in saved_rows(stream) if place["split"] == "test")


def row_name(place: Mapping[str, str]) -> str:
    """Name a row by its id, or else as `data row 12` or `test.csv, data row 12`."""
    if "id" in place:
        return place["id"]
    if "position" in place:
        name = f"data row {place['position']}"
    else:  # an older store has only the line, row or record, before the split
        unit = list(place)[-2]
        name = f"{unit} {place[unit]}"
    return f"{place['file']}, {name}" if "file" in place else name


def input_places(columns: Sequence[Mapping[str, Any]]) -> dict[str, range]:
    """Find each column's inputs in a row: the numbers come first, and then the categories."""
    places = {}
    start = 0
    for column in sorted(columns, key=lambda column: column["kind"] == "category"):
        count = input_count(column)
        places[column["name"]] = range(start, start + count)
        start += count
    return places


def input_count(column: Mapping[str, Any]) -> int:
    """Count a column's inputs: its value or scores, any flag for a gap, and a date's cycles."""
    values = len(column["text"]["weights"]) if column["kind"] == "text" else 1
    waves = 2 * len(CYCLES) if column["kind"] == "date" else 0
    return values + column["has_gaps"] + waves


def has_rare_class(shares: Sequence[float]) -> bool:
    return min(shares) * len(shares) < RARE

"""The table and the pictures of a command, which appear only once all of them are made."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

import numpy as np

from stagewise.core.console import UserError
from stagewise.core.files import transaction, writing
from stagewise.io.arrays import SUFFIXES
from stagewise.io.tables import save_table, write_table
from stagewise.tasks.xpoint.field.frame import Array, Frame
from stagewise.tasks.xpoint.field.points import interpolated

Row = Sequence[object]
Save = Callable[[Sequence[str], Iterable[Row]], None]  # takes the columns and the rows
Out = Path | Save | None  # a file, what keeps the table in memory, or standard output


def store_in(out: Out) -> Path | None:
    """Return `out` if it names a store of frames, and not a table."""
    return out if isinstance(out, Path) and out.suffix.lower() in SUFFIXES else None


def arrows(*outputs: object) -> str:
    """Point to the files among the outputs, as the end of a summary line."""
    return "".join(f" → {output}" for output in outputs if isinstance(output, Path))


@contextmanager
def held_back(out: Out, plot: Path | None) -> Iterator[Save]:
    """Give what saves the table. If a frame is bad, nothing appears, not even half a table."""
    if plot and plot.is_file():
        raise UserError(f"{plot}: is a file, and --plot takes a folder")
    if out:
        with transaction():
            yield partial(save_table, out) if isinstance(out, Path) else out
        return
    with writing(Path(gettempdir())), TemporaryFile("w+", encoding="utf-8", newline="") as held:
        with transaction():
            yield partial(write_table, held)
        held.seek(0)
        # A copy outlives the block, so that a failure to print is not blamed on the file.
        table = os.fdopen(os.dup(held.fileno()), encoding="utf-8", newline="")
    with table:
        shutil.copyfileobj(table, sys.stdout)


def with_samples(columns: Sequence[str], samples: Sequence[str]) -> list[str]:
    """Add a column for each sampled field. One that is named as another column gets a prefix."""
    added = [f"sampled_{name}" if name in columns else name for name in dict.fromkeys(samples)]
    return [*columns, *added]


def further_cells(frame: Frame, points: Array) -> list[list[float]]:
    """List each point's columns after its place, and then the frame's samples there."""
    samples = [interpolated(values, points[:, :2]) for values in frame.samples.values()]
    return rounded(np.column_stack([points[:, 2:], *samples]))


def rounded(rows: Array) -> list[list[float]]:
    return [[float(f"{value:.6g}") for value in row] for row in rows.tolist()]

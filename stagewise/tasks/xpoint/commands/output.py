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

Save = Callable[[Sequence[str], Iterable[Sequence[object]]], None]  # columns, and rows
Out = Path | Save | None  # a file, what keeps the table in memory, or standard output


def store_in(out: Out) -> Path | None:
    """Return `out` if it names a store of frames, and not a table."""
    return out if isinstance(out, Path) and out.suffix.lower() in SUFFIXES else None


def arrows(*outputs: object) -> str:
    return "".join(f" → {it}" for it in outputs if isinstance(it, Path))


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
        table = os.fdopen(os.dup(held.fileno()), encoding="utf-8", newline="")
    with table:
        shutil.copyfileobj(table, sys.stdout)


def with_samples(columns: Sequence[str], samples: Sequence[str]) -> list[str]:
    """Add a column for each sampled field. One that is named as another column gets a prefix."""
    return [*columns, *(f"sampled_{it}" if it in columns else it for it in dict.fromkeys(samples))]


def further_cells(frame: Frame, points: Array) -> list[list[float]]:
    """List each point's columns after its place, and then the frame's samples there."""
    samples = (interpolated(it, points[:, :2]) for it in frame.samples.values())
    return rounded(np.column_stack([points[:, 2:], *samples]))


def rounded(rows: Array) -> list[list[float]]:
    return [[float(f"{it:.6g}") for it in row] for row in rows.tolist()]

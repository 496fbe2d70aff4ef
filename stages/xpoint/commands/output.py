"""The table and the pictures of a command, which appear only once all of them are made."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from stages.console import UserError
from stages.formats.files.atomic import atomic_file
from stages.xpoint.field.frame import Array, Frame
from stages.xpoint.field.points import interpolated


@contextmanager
def held_back(out: Path | None, plot: Path | None) -> Iterator[tuple[Path, Path]]:
    """Give a path for the table and a folder for pictures, so that a bad frame leaves no half."""
    if plot and plot.is_file():
        raise UserError(f"{plot}: is a file, and --plot takes a folder")
    with TemporaryDirectory() as name, ExitStack() as stack:
        held = Path(name)
        table = stack.enter_context(atomic_file(out)) if out else held / "points.csv"
        yield table, held
        if plot:
            plot.mkdir(parents=True, exist_ok=True)
            for picture in held.glob("*.png"):
                shutil.move(picture, plot / picture.name)
        if not out:
            with table.open(encoding="utf-8") as stream:
                shutil.copyfileobj(stream, sys.stdout)


def with_samples(columns: Sequence[str], samples: Sequence[str]) -> list[str]:
    """Add a column for each sampled field. One that is named as another column gets a prefix."""
    return [*columns, *(f"sampled_{it}" if it in columns else it for it in dict.fromkeys(samples))]


def further_cells(frame: Frame, points: Array) -> list[list[float]]:
    """List each point's columns after its place, and then the frame's samples there."""
    samples = (interpolated(it, points[:, :2]) for it in frame.samples.values())
    return rounded(np.column_stack([points[:, 2:], *samples]))


def rounded(rows: Array) -> list[list[float]]:
    return [[float(f"{it:.6g}") for it in row] for row in rows.tolist()]

"""What `find` and `predict` share: frames in, and points out as CSV and pictures."""

import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from stages.console import UserError, counted, say
from stages.formats.arrays.hdf5 import SUFFIXES
from stages.formats.files.tables import save_table
from stages.xpoint.field.frame import Array, Frame, Run
from stages.xpoint.field.points import COLUMNS, Found, point_rows
from stages.xpoint.field.store import write_store
from stages.xpoint.ingest.runs import each_frame

Locate = Callable[[Frame], Found]


def search(
    command: str,
    runs: Sequence[Run],
    locate: Locate,
    extras: Sequence[str],
    out: Path | None,
    plot: Path | None,
) -> None:
    """Write the points with their `extras`; or, if `out` is HDF5, store the frames they lie in."""
    if plot and plot.is_file():
        raise UserError(f"{plot}: is a file, and --plot takes a folder")
    store = out if out and out.suffix.lower() in SUFFIXES else None
    totals: Counter[str] = Counter()

    def located(pictures: Path) -> Iterator[tuple[str, Found]]:
        for run, frame in each_frame(runs, command):
            found = locate(frame)
            totals.update({kind: len(points) for kind, points in found.points.items()})
            if plot:
                _plot(*found, pictures)
            yield run, found

    # All is held back to the end, so that a bad frame leaves no half of a result.
    with TemporaryDirectory() as folder:
        held, rows = Path(folder), list[list[object]]()
        table = out if out and not store else held / "points.csv"
        if store:
            write_store(store, _frames(located(held), rows))
        everything = (row for _, found in located(held) for row in _rows(found))
        save_table(table, [*COLUMNS, *extras], rows if store else everything)
        if table != out:
            with table.open(encoding="utf-8") as stream:
                shutil.copyfileobj(stream, sys.stdout)
        if plot:
            plot.mkdir(parents=True, exist_ok=True)
            for picture in held.glob("*.png"):
                shutil.move(picture, plot / picture.name)
    counts = " and ".join(counted(total, f"{kind}-point") for kind, total in totals.items())
    frames = counted(sum(run.count for run in runs), "frame")
    written = "".join(f" → {path}" for path in (out, plot) if path)
    say(f"{command}: {counts} in {frames}{written}")


def _rows(found: Found) -> Iterator[list[object]]:
    for kind, points in found.points.items():
        places = point_rows(found.frame, kind, points[:, :2])
        for row, extras in zip(places, points[:, 2:].tolist(), strict=True):
            yield [*row, *(float(f"{it:.6g}") for it in extras)]


def _frames(
    located: Iterator[tuple[str, Found]], rows: list[list[object]]
) -> Iterator[tuple[str, Frame]]:
    """Pass the frames on, and gather their points in `rows`."""
    for run, found in located:
        rows += _rows(found)
        yield run, found.frame


def _plot(frame: Frame, points: dict[str, Array], folder: Path) -> None:
    from stages.xpoint.scoring.plots import plot_points  # matplotlib is slow to import

    name = Path(frame.file).with_suffix("").as_posix().replace("/", "_")
    if not re.search(rf"(?<!\d)0*{frame.number}$", name):  # as in a stack
        name += f"_frame_{frame.number}"
    places = {kind: found[:, :2] for kind, found in points.items()}
    plot_points(frame, places, folder / f"{name}.png")

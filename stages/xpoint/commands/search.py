"""What `find` and `predict` share: frames in, and points out as CSV and pictures."""

import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from stages.console import UserError, counted, say
from stages.formats.files.tables import save_table
from stages.xpoint.field.frame import Array, Frame, Run
from stages.xpoint.field.points import COLUMNS, point_rows
from stages.xpoint.ingest.runs import each_frame

# A frame's points by kind: indices (n, 2), and after them a column for each extra.
Locate = Callable[[Frame], dict[str, Array]]


def search(
    runs: Sequence[Run], locate: Locate, out: Path | None, plot: Path | None, scored: bool = False
) -> None:
    if plot and plot.is_file():
        raise UserError(f"{plot}: is a file, and --plot takes a folder")
    command, extras = ("predict", ["score"]) if scored else ("find", [])
    totals: Counter[str] = Counter()

    def rows(pictures: Path) -> Iterator[list[object]]:
        for _, frame in each_frame(runs, command):
            points = locate(frame)
            for kind, found in points.items():
                totals[kind] += len(found)
                for row, extra in zip(
                    point_rows(frame, kind, found[:, :2]), found[:, 2:], strict=True
                ):
                    yield [*row, *extra.tolist()]
            if plot:
                _plot(frame, points, pictures)

    # All is held back to the end, so that a bad frame leaves no half of a result.
    with TemporaryDirectory() as folder:
        held = Path(folder)
        save_table(out or held / "points.csv", [*COLUMNS, *extras], rows(held))
        if not out:
            with (held / "points.csv").open(encoding="utf-8") as table:
                shutil.copyfileobj(table, sys.stdout)
        if plot:
            plot.mkdir(parents=True, exist_ok=True)
            for picture in held.glob("*.png"):
                shutil.move(picture, plot / picture.name)
    counts = " and ".join(counted(total, f"{kind}-point") for kind, total in totals.items())
    frames = counted(sum(run.count for run in runs), "frame")
    written = "".join(f" → {path}" for path in (out, plot) if path)
    say(f"{command}: {counts} in {frames}{written}")


def _plot(frame: Frame, points: dict[str, Array], folder: Path) -> None:
    from stages.xpoint.scoring.plots import plot_points  # matplotlib is slow to import

    name = Path(frame.file).with_suffix("").as_posix().replace("/", "_")
    if not re.search(rf"(?<!\d)0*{frame.number}$", name):  # as in a stack
        name += f"_frame_{frame.number}"
    places = {kind: found[:, :2] for kind, found in points.items()}
    plot_points(frame, places, folder / f"{name}.png")

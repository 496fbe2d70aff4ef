"""What `find` and `predict` share: frames in, and points out as CSV and pictures."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryFile

from stages.console import counted, say
from stages.formats.tables import save_table, write_table
from stages.xpoint.finder import find_nulls
from stages.xpoint.frame import Array, Frame
from stages.xpoint.points import COLUMNS, point_rows
from stages.xpoint.reading import Reading
from stages.xpoint.runs import each_frame, open_runs


@dataclass(frozen=True)
class Search:
    inputs: Sequence[Path]
    reading: Reading
    out: Path | None
    plot: Path | None


# A frame's points by kind: indices (n, 2), and after them a column for each extra.
Locate = Callable[[Frame], dict[str, Array]]


def find(search: Search) -> None:
    report("find", search, lambda frame: find_nulls(frame.bx, frame.by, frame.grid))


def report(command: str, search: Search, locate: Locate, extras: Sequence[str] = ()) -> None:
    runs = open_runs(search.inputs, search.reading)
    totals: Counter[str] = Counter()
    pictures: Counter[str] = Counter()

    def rows() -> Iterator[list[object]]:
        for _, frame in each_frame(runs, command):
            points = locate(frame)
            for kind, found in points.items():
                totals[kind] += len(found)
                for row, extra in zip(
                    point_rows(frame, kind, found[:, :2]), found[:, 2:], strict=True
                ):
                    yield [*row, *extra.tolist()]
            if search.plot:
                _plot(frame, points, search.plot, pictures)

    if search.out:
        save_table(search.out, [*COLUMNS, *extras], rows())
    else:  # held back to the end, so that a bad frame leaves no half of a table in a redirect
        with TemporaryFile("w+", encoding="utf-8", newline="") as held:
            write_table(held, [*COLUMNS, *extras], rows())
            held.seek(0)
            copyfileobj(held, sys.stdout)
    counts = " and ".join(counted(total, f"{kind}-point") for kind, total in totals.items())
    frames = counted(sum(run.count for run in runs), "frame")
    written = "".join(f" → {path}" for path in (search.out, search.plot) if path)
    say(f"{command}: {counts} in {frames}{written}")


def _plot(frame: Frame, points: dict[str, Array], folder: Path, taken: Counter[str]) -> None:
    from stages.xpoint.drawing import plot_points  # matplotlib is slow to import

    name = Path(frame.file).with_suffix("").as_posix().replace("/", "_")
    taken[name] += 1
    name += f"_{taken[name] - 1}" if taken[name] > 1 else ""  # the later frames of a stack
    plot_points(
        frame, {kind: found[:, :2] for kind, found in points.items()}, folder / f"{name}.png"
    )

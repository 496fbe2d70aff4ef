"""What `find` and `predict` share: frames in, and points out as CSV and pictures."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from stagewise.core.console import counted, say
from stagewise.tasks.xpoint.commands.flags import FindFlags
from stagewise.tasks.xpoint.commands.output import (
    Out,
    arrows,
    further_cells,
    held_back,
    store_in,
    with_samples,
)
from stagewise.tasks.xpoint.field.frame import Frame, Run
from stagewise.tasks.xpoint.field.points import COLUMNS, Found, point_rows
from stagewise.tasks.xpoint.field.store import write_store
from stagewise.tasks.xpoint.ingest.catalog import numbered_stem
from stagewise.tasks.xpoint.ingest.runs import each_frame
from stagewise.tasks.xpoint.labels.depth import depths
from stagewise.tasks.xpoint.labels.finder import Finder

Locate = Callable[[Frame], Found]


def find(runs: Sequence[Run], out: Out, plot: Path | None, flags: FindFlags) -> None:
    columns = [] if flags.min_depth is None else ["depth"]
    finder = Finder(flags)
    summary = search("find", runs, finder, columns, flags.sample, out, plot)
    say(summary + finder.in_words() + arrows(out, plot))


def search(
    command: str,
    runs: Sequence[Run],
    locate: Locate,
    extras: Sequence[str],
    samples: Sequence[str],
    out: Out,
    plot: Path | None,
) -> str:
    """Write the points with their `extras`, and return their count in words.

    If `out` is HDF5, it gets the frames that they lie in.
    """
    store, totals = store_in(out), Counter[str]()

    def located() -> Iterator[tuple[str, Found]]:
        for run, frame in each_frame(runs, command):
            found = locate(frame)
            totals.update({kind: len(points) for kind, points in found.points.items()})
            if plot:
                _plot(found, extras, plot)
            yield run, found

    with held_back(None if store else out, plot) as save:
        rows = list[list[object]]()
        if store:
            write_store(store, _frames(located(), rows))
        everything = (row for _, found in located() for row in _rows(found))
        save(with_samples([*COLUMNS, *extras], samples), rows if store else everything)
    counts = " and ".join(counted(total, f"{kind}-point") for kind, total in totals.items())
    frames = counted(sum(run.count for run in runs), "frame")
    return f"{command}: {counts} in {frames}"


def _rows(found: Found) -> Iterator[list[object]]:
    for kind, points in found.points.items():
        places = point_rows(found.frame, kind, points[:, :2])
        for row, further in zip(places, further_cells(found.frame, points), strict=True):
            yield [*row, *further]


def _frames(
    located: Iterator[tuple[str, Found]], rows: list[list[object]]
) -> Iterator[tuple[str, Frame]]:
    """Pass the frames on, and gather their points in `rows`."""
    for run, found in located:
        rows += _rows(found)
        yield run, found.frame


def _plot(found: Found, extras: Sequence[str], folder: Path) -> None:
    from stagewise.tasks.xpoint.drawing import Marks, plot_points

    frame, points = found
    file = Path(frame.file)
    name = file.with_name(numbered_stem(file)).as_posix().replace("/", "_")
    if not re.search(rf"(?<!\d)0*{frame.number}$", name):  # as in a stack
        name += f"_frame_{frame.number}"
    marks, sizes = {}, {} if "depth" in extras else depths(frame, points)
    for kind, rows in points.items():
        given = dict(zip(extras, rows.T[2:], strict=True))
        depth = sizes[kind][:, 0] if sizes else given["depth"]
        marks[kind] = Marks(rows[:, :2], depth, given.get("score"))
    plot_points(frame, marks, folder / f"{name}.png")

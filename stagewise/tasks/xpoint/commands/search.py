"""`find` and `predict`: frames in, and points out as a table and pictures.

Like `track`, they take runs of frames, and a place for the table. That is all in which the command
line and Python differ.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stagewise.core.console import counted, say
from stagewise.tasks.xpoint.commands.flags import FindFlags, PredictFlags
from stagewise.tasks.xpoint.commands.output import (
    Out,
    Row,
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

if TYPE_CHECKING:
    from torch import nn

    from stagewise.tasks.xpoint.model.method import Method


def find(runs: Sequence[Run], out: Out, plot: Path | None, flags: FindFlags) -> None:
    """Write the points of the classical finder."""
    extras = [] if flags.min_depth is None else ["depth"]
    finder = Finder(flags)
    summary = _write_points("find", runs, finder, extras, flags.sample, out, plot)
    say(summary + finder.in_words() + arrows(out, plot))


def predict(
    method: "Method",
    model: "nn.Module",
    runs: Sequence[Run],
    out: Out,
    plot: Path | None,
    flags: PredictFlags,
) -> None:
    """Write the points of a trained model that reach the threshold."""
    from stagewise.tasks.xpoint.commands.detectors import point_detector  # `find` needs no torch

    detect = point_detector(method, model, flags, store_in(out))
    threshold = method.facts["threshold"] if flags.threshold is None else flags.threshold

    def likely_points(frame: Frame) -> Found:
        found, points = detect(frame), {}
        for kind, rows in found.points.items():
            likely = rows[rows[:, 2] >= threshold]
            likely[:, 2] = np.floor(likely[:, 2] * 1e4) / 1e4
            points[kind] = likely
        return Found(found.frame, points)

    extras = ["score"] if flags.min_depth is None else ["score", "depth"]
    summary = _write_points("predict", runs, likely_points, extras, flags.sample, out, plot)
    say(summary + arrows(out, plot))


def _write_points(
    command: str,
    runs: Sequence[Run],
    detect: Callable[[Frame], Found],
    extras: Sequence[str],
    samples: Sequence[str],
    out: Out,
    plot: Path | None,
) -> str:
    """Write the points with their `extras` columns, and return their count in words.

    If `out` is HDF5, it gets the frames that they lie in, and the table goes to standard output.
    """
    totals: Counter[str] = Counter()

    def detections() -> Iterator[tuple[str, Found]]:
        for run, frame in each_frame(runs, command):
            found = detect(frame)
            totals.update({kind: len(points) for kind, points in found.points.items()})
            if plot:
                _plot(found, extras, plot)
            yield run, found

    store = store_in(out)
    with held_back(None if store else out, plot) as save:
        rows: Iterable[Row]
        if store:
            rows = _store_frames(store, detections())
        else:
            rows = (row for _, found in detections() for row in _rows(found))
        save(with_samples([*COLUMNS, *extras], samples), rows)
    counts = " and ".join(counted(total, f"{kind}-point") for kind, total in totals.items())
    return f"{command}: {counts} in {counted(sum(run.count for run in runs), 'frame')}"


def _rows(found: Found) -> Iterator[Row]:
    for kind, points in found.points.items():
        places = point_rows(found.frame, kind, points[:, :2])
        for row, further in zip(places, further_cells(found.frame, points), strict=True):
            yield [*row, *further]


def _store_frames(store: Path, detections: Iterable[tuple[str, Found]]) -> list[Row]:
    """Write the frames one at a time, and return the rows of their points."""
    rows: list[Row] = []

    def frames() -> Iterator[tuple[str, Frame]]:
        for run, found in detections:
            rows.extend(_rows(found))
            yield run, found.frame

    write_store(store, frames())
    return rows


def _plot(found: Found, extras: Sequence[str], folder: Path) -> None:
    from stagewise.tasks.xpoint.drawing import Marks, plot_points  # matplotlib is slow to import

    frame, points = found
    sizes = {} if "depth" in extras else depths(frame, points)
    marks = {}
    for kind, rows in points.items():
        columns = dict(zip(extras, rows.T[2:], strict=True))
        depth = columns["depth"] if "depth" in columns else sizes[kind][:, 0]
        marks[kind] = Marks(rows[:, :2], depth, columns.get("score"))

    file = Path(frame.file)
    name = file.with_name(numbered_stem(file)).as_posix().replace("/", "_")
    if not re.search(rf"(?<!\d)0*{frame.number}$", name):  # as in a stack
        name += f"_frame_{frame.number}"
    plot_points(frame, marks, folder / f"{name}.png")

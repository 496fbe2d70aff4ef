"""The settings of the label stage, and its tables of X- and O-points."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from stagewise.core import params
from stagewise.core.console import UserError, counted, listed, note, progress
from stagewise.io.tables import save_table
from stagewise.tasks.xpoint.field.frame import Frame
from stagewise.tasks.xpoint.field.paths import USER_POINTS
from stagewise.tasks.xpoint.field.points import COLUMNS, Found, point_rows
from stagewise.tasks.xpoint.field.store import FrameStore, Key
from stagewise.tasks.xpoint.labels.finder import Finder
from stagewise.tasks.xpoint.labels.options import Finding
from stagewise.tasks.xpoint.labels.user_points import UserPoints


class Source(params.Section):
    points: str = Field(
        USER_POINTS.as_posix(),
        min_length=1,
        description="Your own points: a CSV file, a folder of them, or reconClassifier's cache. "
        "While the default folder is empty, the finder labels.",
    )


class Label(Finding, Source):
    """The `label` section. Pydantic lists the last base's fields first."""


class Counts(NamedTuple):
    frames: int
    x_points: int
    o_points: int


def uses_finder(settings: Label) -> bool:
    """Tell whether the finder labels. If the user's points do, refuse settings of the finder."""
    source = Path(settings.points)
    if source == USER_POINTS and not any(source.glob("[!.]*")):
        return True
    if settings.denoise not in ("auto", 0) or settings.min_depth:
        raise UserError(
            f"params.yaml: label.denoise and label.min_depth set the finder, but the points "
            f"come from {source}; leave them out"
        )
    return False


def label(store: FrameStore, given: UserPoints | None, finder: Finder, folder: Path) -> Counts:
    """Write points.csv and frames.csv, from the points that are given, or else by the finder."""
    keys = _frames_to_label(store, given)
    frame_rows = []
    totals: Counter[str] = Counter()

    def locate(key: Key, frame: Frame) -> tuple[Key, Found]:
        return key, Found(frame, given[key]) if given else finder(frame)

    def rows() -> Iterator[list[object]]:
        for (run, number), found in progress(store.map_frames(locate, keys), "label", len(keys)):
            frame, points = found
            frame_rows.append((run, frame.file, number, len(points["X"]), len(points["O"])))
            for kind, indices in points.items():
                totals[kind] += len(indices)
                yield from point_rows(frame, kind, indices[:, :2])

    save_table(folder / "points.csv", COLUMNS, rows())
    save_table(folder / "frames.csv", ("run", "file", "frame", "x_points", "o_points"), frame_rows)
    return Counts(len(keys), totals["X"], totals["O"])


def _frames_to_label(store: FrameStore, given: UserPoints | None) -> list[Key]:
    """List all frames, or those that the user's points name."""
    keys, skipped = [], []
    for run, stored in store.runs.items():
        for number, file in stored.files.items():
            if given and (run, number) not in given:
                skipped.append(file)
            else:
                keys.append((run, number))
    if skipped:
        note(f"left out {counted(len(skipped), 'frame')} that your points omit: {listed(skipped)}")
    return keys

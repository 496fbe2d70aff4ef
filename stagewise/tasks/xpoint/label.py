"""Find the X- and O-points of every frame, or take the user's own."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from stagewise.core import params
from stagewise.core.console import counted, listed, note, progress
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


def label(
    store: FrameStore, own: UserPoints | None, finder: Finder, folder: Path
) -> tuple[int, int, int]:
    """Write points.csv and frames.csv. Returns the numbers of frames, X-points and O-points."""
    keys = [(name, number) for name, stored in store.runs.items() for number in stored.files]
    if own and (skipped := [store.runs[r].files[n] for r, n in keys if (r, n) not in own]):
        note(f"left out {counted(len(skipped), 'frame')} that your points omit: {listed(skipped)}")
        keys = [key for key in keys if key in own]
    tally: list[tuple[str, str, int, int, int]] = []

    def locate(key: Key, frame: Frame) -> tuple[str, Found]:
        return key[0], Found(frame, own[key]) if own else finder(frame)

    def rows() -> Iterator[list[object]]:
        for name, (frame, points) in progress(store.map_frames(locate, keys), "label", len(keys)):
            tally.append((name, frame.file, frame.number, len(points["X"]), len(points["O"])))
            for kind, indices in points.items():
                yield from point_rows(frame, kind, indices[:, :2])

    save_table(folder / "points.csv", COLUMNS, rows())
    save_table(folder / "frames.csv", ("run", "file", "frame", "x_points", "o_points"), tally)
    return len(tally), sum(row[3] for row in tally), sum(row[4] for row in tally)

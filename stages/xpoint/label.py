"""Find the X- and O-points of every frame, or take the user's own."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from stages import params
from stages.console import UserError, counted, listed, note, progress, run, say
from stages.formats.files.atomic import atomic_folder
from stages.formats.files.tables import save_table
from stages.xpoint.field.frame import Frame
from stages.xpoint.field.paths import FRAMES, LABELS, OWN_POINTS
from stages.xpoint.field.points import COLUMNS, Found, point_rows
from stages.xpoint.field.store import FrameStore, Key
from stages.xpoint.labels.classical import Finder
from stages.xpoint.labels.options import Finding
from stages.xpoint.labels.own_points import OwnPoints, read_own_points


class Source(params.Section):
    points: str = Field(
        OWN_POINTS.as_posix(),
        min_length=1,
        description="Your own points: a CSV file, a folder of them, or reconClassifier's cache. "
        "While the default folder is empty, the finder labels.",
    )


class Label(Finding, Source):
    """The `label` section. Pydantic lists the last base's fields first."""


def label(
    store: FrameStore, own: OwnPoints | None, finder: Finder, folder: Path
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


def main() -> None:
    settings = params.load("label", Label)
    source = Path(settings.points)
    with FrameStore(FRAMES) as store, atomic_folder(LABELS) as folder:
        by_finder = source == OWN_POINTS and not any(source.glob("[!.]*"))
        if not by_finder and (settings.denoise not in ("auto", 0) or settings.min_depth):
            raise UserError(
                f"params.yaml: label.denoise and label.min_depth set the finder, but the points "
                f"come from {source}; leave them out"
            )
        own = None if by_finder else read_own_points(source, store)
        finder = Finder(settings)
        frames, x_points, o_points = label(store, own, finder, folder)
        origin = "the finder" if by_finder else source
        if not x_points:
            raise UserError(
                f"{FRAMES}: {origin} has no X-points in its {counted(frames, 'frame')}, so there "
                "is nothing to learn; check convert.source, convert.frames and label.min_depth"
            )
    say(
        f"label: {counted(x_points, 'X-point')} and {counted(o_points, 'O-point')} "
        f"in {counted(frames, 'frame')}, from {origin}{finder.in_words()} → {LABELS}"
    )


if __name__ == "__main__":
    run(main)

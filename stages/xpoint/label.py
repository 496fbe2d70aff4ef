"""Find the X- and O-points of every frame, or take the user's own."""

from pathlib import Path

from stagewise import run, say
from stagewise.core import params
from stagewise.core.console import UserError, counted
from stagewise.core.files import atomic_folder
from stagewise.tasks.xpoint.field.paths import FRAMES, LABELS
from stagewise.tasks.xpoint.field.store import FrameStore
from stagewise.tasks.xpoint.label import Label, label, read_user_points, uses_finder
from stagewise.tasks.xpoint.labels.finder import Finder


def main() -> None:
    settings = params.load("label", Label)
    source = Path(settings.points)
    finder = Finder(settings)

    with FrameStore(FRAMES) as store, atomic_folder(LABELS) as folder:
        given = None if uses_finder(settings) else read_user_points(source, store)
        origin = source if given else "the finder"
        frames, x_points, o_points = label(store, given, finder, folder)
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

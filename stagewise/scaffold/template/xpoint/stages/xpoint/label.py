"""Find the X- and O-points of every frame, or take the user's own."""

from pathlib import Path

from stagewise import run
from stagewise.core import params
from stagewise.core.console import UserError, counted, say
from stagewise.core.files import atomic_folder
from stagewise.tasks.xpoint.field.paths import FRAMES, LABELS, USER_POINTS
from stagewise.tasks.xpoint.field.store import FrameStore
from stagewise.tasks.xpoint.label import Label, label
from stagewise.tasks.xpoint.labels.finder import Finder
from stagewise.tasks.xpoint.labels.user_points import read_user_points


def main() -> None:
    settings = params.load("label", Label)
    source = Path(settings.points)
    with FrameStore(FRAMES) as store, atomic_folder(LABELS) as folder:
        by_finder = source == USER_POINTS and not any(source.glob("[!.]*"))
        if not by_finder and (settings.denoise not in ("auto", 0) or settings.min_depth):
            raise UserError(
                f"params.yaml: label.denoise and label.min_depth set the finder, but the points "
                f"come from {source}; leave them out"
            )
        own = None if by_finder else read_user_points(source, store)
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

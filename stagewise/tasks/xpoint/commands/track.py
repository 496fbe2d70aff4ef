"""`stagewise track`: points followed through time, with each X-point's flux and rate."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, count, groupby
from pathlib import Path

import numpy as np

from stagewise.core.console import UserError, counted, flag, listed, note, say
from stagewise.io.figures import Movie, filming
from stagewise.tasks.xpoint.commands.detectors import Survey, surveying
from stagewise.tasks.xpoint.commands.flags import TrackFlags
from stagewise.tasks.xpoint.commands.output import (
    Out,
    arrows,
    further_cells,
    held_back,
    rounded,
    store_in,
    with_samples,
)
from stagewise.tasks.xpoint.field.frame import Frame, Run
from stagewise.tasks.xpoint.field.points import COLUMNS, point_rows
from stagewise.tasks.xpoint.ingest.runs import each_frame
from stagewise.tasks.xpoint.labels.finder import Finder
from stagewise.tasks.xpoint.tracking.linking import Linker
from stagewise.tasks.xpoint.tracking.rates import History, Linked, Summary, histories

TRACKED = "track", "partner", "flux", "rate", "event", "event_with"


def track(runs: Sequence[Run], out: Out, plot: Path | None, flags: TrackFlags) -> None:
    _check(out, flags)
    numbers, finder = count(1), Finder(flags)
    own = [*COLUMNS, *(["score"] if flags.model else []), "depth"]
    remarks, events = list[str](), Counter[str]()
    with (
        held_back(out, plot) as save,
        filming(flags.movie) if flags.movie else nullcontext() as movie,
        surveying(flags, finder) as survey,
    ):

        def rows() -> Iterator[list[object]]:
            for run, pairs in groupby(each_frame(runs, "track"), key=lambda pair: pair[0]):
                summary = Summary(run)
                timed = _timed((frame for _, frame in pairs), summary)
                for history in histories(_linked(timed, survey, Linker(numbers), movie)):
                    summary.add(history)
                    yield from _rows(history, len(own))
                remarks.extend(filter(None, [summary.in_words()]))
                events.update(summary.events)
                if plot:
                    name = f"{run.replace('/', '_')}_rates" if len(runs) > 1 else "rates"
                    summary.draw(plot / f"{name}.png")

        save(with_samples([*own, *TRACKED], flags.sample), rows())
    for remark in remarks:
        say(remark)
    if all(run.count == 1 for run in runs):
        note("a rate needs two frames of one run, or more")
    written = finder.in_words() + arrows(out, plot, flags.movie)
    say(
        f"track: {counted(next(numbers) - 1, 'track')} in "
        f"{counted(sum(run.count for run in runs), 'frame')}, with "
        f"{counted(events['birth'], 'birth')} and {counted(events['merger'], 'merger')}{written}"
    )


def _check(out: Out, flags: TrackFlags) -> None:
    if store_in(out):
        raise UserError(f"--out {out}: track writes CSV; `find` and `predict` can store the frames")
    if flags.model and flags.denoise != "auto":
        raise UserError("--denoise sets the finder, and a model takes the noise off by itself")
    if flags.threshold is not None and not flags.model:
        raise UserError("--threshold is for the scores of a --model; the finder has --min-depth")
    if flags.device and not flags.model:
        raise UserError("--device is for a --model; the finder runs on the CPU")
    for name in ("model", "movie"):
        if (
            isinstance(out, Path)
            and (other := getattr(flags, name))
            and other.resolve() == out.resolve()
        ):
            raise UserError(f"--out {out}: is {flag(name)} too; name another file")


def _timed(frames: Iterable[Frame], summary: Summary) -> Iterator[tuple[Frame, float]]:
    """Give each frame its time or, in a run without any, its number."""
    way_out = "choose one run's frames with --pattern or --frames"
    last: tuple[str, float] | None = None
    repeats: list[str] = []
    for frame in frames:
        has_time = not math.isnan(frame.time)
        time = frame.time if has_time else frame.number
        if not last and not has_time:
            summary.has_time = False
            note(f"{summary.run}: its frames have no time, so rates are per frame number")
        if last and has_time != summary.has_time:
            raise UserError(f"{frame.file}: only one of it and {last[0]} has a time; {way_out}")
        if last and time < last[1]:
            raise UserError(f"{frame.file}: time runs backwards after {last[0]}; {way_out}")
        repeats += [frame.file] if last and time == last[1] else []
        last = frame.file, time
        yield frame, time
    if repeats:
        note(f"no rate is taken from a frame to one of the same time: {listed(repeats)}")


def _linked(
    frames: Iterable[tuple[Frame, float]], survey: Survey, linker: Linker, movie: Movie | None
) -> Iterator[Linked]:
    strongest = 0.0  # the colours' range only grows, so that a movie does not flicker
    for given, time in frames:
        frame, sites = survey(given, time)
        places = chain.from_iterable(
            point_rows(frame, kind, sites.places[rows], sites.psi[rows])
            for kind, rows in sites.kinds.items()
        )
        further = further_cells(frame, np.column_stack([sites.points, sites.depth]))
        linked = Linked(sites, linker(sites), [a + b for a, b in zip(places, further, strict=True)])
        if movie:
            strongest = _draw(frame, linked, movie.next_picture(), strongest)
        yield linked


def _draw(frame: Frame, linked: Linked, path: Path, strongest: float) -> float:
    from stagewise.tasks.xpoint.drawing import Marks, plot_points

    sites, tracks = linked.sites, linked.tracks
    marks = {
        kind: Marks(sites.places[rows], sites.depth[rows], tracks=tracks[rows])
        for kind, rows in sites.kinds.items()
    }
    return plot_points(frame, marks, path, strongest)


def _rows(history: History, own: int) -> Iterator[list[object]]:
    """Put what tracking has found between each point's own columns and its samples."""
    frame, sites = history.frame, history.frame.sites
    tracks = frame.tracks.tolist()
    partners = [None if row < 0 else tracks[row] for row in sites.partner.tolist()]
    values = rounded(np.column_stack([np.abs(sites.flux), history.rates]))
    for row, cells in enumerate(frame.cells):
        events = history.events.get(row, ())
        names = " ".join(name for name, _ in events)
        others = " ".join(str(other) for _, other in events if other)
        yield [*cells[:own], tracks[row], partners[row], *values[row], names, others, *cells[own:]]

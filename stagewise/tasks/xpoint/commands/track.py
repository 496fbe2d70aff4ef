"""`track`: points followed through time, with each X-point's flux and rate."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count, groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from stagewise.core.console import UserError, counted, listed, note, say
from stagewise.io.figures import Movie, filming
from stagewise.tasks.xpoint.commands.flags import TrackFlags
from stagewise.tasks.xpoint.commands.output import (
    Out,
    Row,
    arrows,
    further_cells,
    held_back,
    rounded,
    store_in,
    with_samples,
)
from stagewise.tasks.xpoint.drawing import Marks, plot_points
from stagewise.tasks.xpoint.field.frame import Frame, Run
from stagewise.tasks.xpoint.field.points import COLUMNS, point_rows
from stagewise.tasks.xpoint.ingest.runs import each_frame
from stagewise.tasks.xpoint.labels.finder import Finder
from stagewise.tasks.xpoint.tracking.linking import Linker
from stagewise.tasks.xpoint.tracking.rates import History, Linked, histories
from stagewise.tasks.xpoint.tracking.sites import Sites, sites_of
from stagewise.tasks.xpoint.tracking.summary import Summary

TRACKED = "track", "partner", "flux", "rate", "event", "event_with"

Detector = Callable[[Frame, float], tuple[Frame, Sites]]  # takes the time; gives the frame as seen


def track(runs: Sequence[Run], out: Out, plot: Path | None, flags: TrackFlags) -> None:
    """Write each run's points with their tracks, and say how its deepest site reconnects."""
    _check_flags(out, flags)
    finder, track_numbers = Finder(flags), count(1)
    point_columns = [*COLUMNS, "score", "depth"] if flags.model else [*COLUMNS, "depth"]
    remarks: list[str] = []
    events: Counter[str] = Counter()

    def rows(detect: Detector, movie: Movie | None) -> Iterator[Row]:
        for run, pairs in groupby(each_frame(runs, "track"), key=itemgetter(0)):
            summary = Summary(run)
            frames = _timed((frame for _, frame in pairs), summary)
            for history in histories(_linked(frames, detect, Linker(track_numbers), movie)):
                summary.add(history)
                yield from _rows(history, len(point_columns))
            if remark := summary.in_words():
                remarks.append(remark)
            events.update(summary.events)
            if plot:
                name = f"{run.replace('/', '_')}_rates" if len(runs) > 1 else "rates"
                summary.draw(plot / f"{name}.png")

    with (
        held_back(out, plot) as save,
        filming(flags.movie) if flags.movie else nullcontext() as movie,
        _detector(flags, finder) as detect,
    ):
        save(with_samples([*point_columns, *TRACKED], flags.sample), rows(detect, movie))

    for remark in remarks:
        say(remark)
    if all(run.count == 1 for run in runs):
        note("a rate needs two frames of one run, or more")
    tracks = counted(next(track_numbers) - 1, "track")
    frames = counted(sum(run.count for run in runs), "frame")
    births, mergers = counted(events["birth"], "birth"), counted(events["merger"], "merger")
    ending = finder.in_words() + arrows(out, plot, flags.movie)
    say(f"track: {tracks} in {frames}, with {births} and {mergers}{ending}")


def _check_flags(out: Out, flags: TrackFlags) -> None:
    if store_in(out):
        raise UserError(f"--out {out}: track writes CSV; `find` and `predict` can store the frames")
    if flags.model and flags.denoise != "auto":
        raise UserError("--denoise sets the finder, and a model takes the noise off by itself")
    if flags.threshold is not None and not flags.model:
        raise UserError("--threshold is for the scores of a --model; the finder has --min-depth")
    if flags.device and not flags.model:
        raise UserError("--device is for a --model; the finder runs on the CPU")
    for flag, path in {"--model": flags.model, "--movie": flags.movie}.items():
        if path and isinstance(out, Path) and path.resolve() == out.resolve():
            raise UserError(f"--out {out}: is {flag} too; name another file")


def _detector(flags: TrackFlags, finder: Finder) -> AbstractContextManager[Detector]:
    if flags.model:
        from stagewise.tasks.xpoint.commands.detectors import site_detector  # which imports torch

        return site_detector(flags.model, flags)

    def detect(frame: Frame, time: float) -> tuple[Frame, Sites]:
        found = finder.every_null(frame)
        return found.frame, sites_of(found, time, flags.min_depth or 0, min_score=None)

    return nullcontext(detect)


def _timed(frames: Iterable[Frame], summary: Summary) -> Iterator[tuple[Frame, float]]:
    """Give each frame its time or, in a run without any, its number."""
    way_out = "choose one run's frames with --pattern or --frames"
    last_file, last_time = None, -math.inf
    repeats = []
    for frame in frames:
        has_time = not math.isnan(frame.time)
        time = frame.time if has_time else frame.number
        if last_file is None and not has_time:
            summary.has_time = False
            note(f"{summary.run}: its frames have no time, so rates are per frame number")
        if has_time != summary.has_time:
            raise UserError(f"{frame.file}: only one of it and {last_file} has a time; {way_out}")
        if time < last_time:
            raise UserError(f"{frame.file}: time runs backwards after {last_file}; {way_out}")
        if time == last_time:
            repeats.append(frame.file)
        last_file, last_time = frame.file, time
        yield frame, time
    if repeats:
        note(f"no rate is taken from a frame to one of the same time: {listed(repeats)}")


def _linked(
    frames: Iterable[tuple[Frame, float]], detect: Detector, linker: Linker, movie: Movie | None
) -> Iterator[Linked]:
    """Link each frame's points to those before, and draw the frame while it is in memory."""
    strongest = 0.0  # the colours' range only grows, so that a movie does not flicker
    for given, time in frames:
        frame, sites = detect(given, time)
        tracks = linker(sites)
        if movie:
            marks = {
                kind: Marks(sites.places[rows], sites.depth[rows], tracks=tracks[rows])
                for kind, rows in sites.kinds.items()
            }
            strongest = plot_points(frame, marks, movie.next_picture(), strongest)
        yield Linked(sites, tracks, _point_cells(frame, sites))


def _point_cells(frame: Frame, sites: Sites) -> list[Row]:
    """List what `find --min-depth` would write for each point."""
    places: list[Row] = []
    for kind, rows in sites.kinds.items():
        places += point_rows(frame, kind, sites.places[rows], sites.psi[rows])
    further = further_cells(frame, np.column_stack([sites.points, sites.depth]))
    return [[*place, *cells] for place, cells in zip(places, further, strict=True)]


def _rows(history: History, point_columns: int) -> Iterator[Row]:
    """Put what tracking has found between each point's own columns and its samples."""
    sites, tracks = history.frame.sites, history.frame.tracks.tolist()
    partners = [None if row < 0 else tracks[row] for row in sites.partner.tolist()]
    flux_and_rate = rounded(np.column_stack([np.abs(sites.flux), history.rates]))
    for row, cells in enumerate(history.frame.cells):
        events = history.events.get(row, ())
        names = " ".join(name for name, _ in events)
        others = " ".join(str(other) for _, other in events if other)
        tracked = tracks[row], partners[row], *flux_and_rate[row], names, others
        yield [*cells[:point_columns], *tracked, *cells[point_columns:]]

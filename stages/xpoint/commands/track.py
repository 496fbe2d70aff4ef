"""`stagewise track`: points followed through time, with each X-point's flux and rate."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count, groupby
from pathlib import Path

import numpy as np

from stages.console import UserError, counted, flag, note, say
from stages.formats.arrays.hdf5 import SUFFIXES
from stages.formats.files.tables import save_table
from stages.formats.movies import Movie, filming
from stages.xpoint.commands.output import further_cells, held_back, with_samples
from stages.xpoint.field.frame import Frame
from stages.xpoint.field.points import COLUMNS, Found, point_rows
from stages.xpoint.ingest.runs import each_frame, open_runs
from stages.xpoint.labels.classical import Finder
from stages.xpoint.project import TrackFlags
from stages.xpoint.tracking.histories import History, Linked, histories
from stages.xpoint.tracking.linking import Linker
from stages.xpoint.tracking.sites import Sites, sites_of
from stages.xpoint.tracking.summary import Summary

TRACKED = "track", "partner", "flux", "rate", "event", "event_with"

Survey = Callable[[Frame, float], tuple[Frame, Sites]]  # takes the time; gives the frame as seen


def track(inputs: list[Path], out: Path | None, plot: Path | None, flags: TrackFlags) -> None:
    _check(out, flags)
    runs, numbers = open_runs(inputs, flags), count(1)
    own = [*COLUMNS, *(["score"] if flags.model else []), "depth"]
    remarks, events = list[str](), Counter[str]()
    with held_back(out, plot) as (table, pictures), ExitStack() as stack:
        movie = stack.enter_context(filming(flags.movie)) if flags.movie else None
        survey = (
            stack.enter_context(_by_model(flags.model, flags)) if flags.model else _by_finder(flags)
        )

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
                    summary.draw(pictures / f"{name}.png")

        save_table(table, with_samples([*own, *TRACKED], flags.sample), rows())
    for remark in remarks:
        say(remark)
    if all(run.count == 1 for run in runs):
        note("a rate needs two frames of one run, or more")
    written = "".join(f" → {path}" for path in (out, plot, flags.movie) if path)
    say(
        f"track: {counted(next(numbers) - 1, 'track')} in "
        f"{counted(sum(run.count for run in runs), 'frame')}, with "
        f"{counted(events['birth'], 'birth')} and {counted(events['merger'], 'merger')}{written}"
    )


def _check(out: Path | None, flags: TrackFlags) -> None:
    if out and out.suffix.lower() in SUFFIXES:
        raise UserError(f"--out {out}: track writes CSV; `find` and `predict` can store the frames")
    if flags.model and flags.denoise:
        raise UserError("--denoise sets the finder, and a model takes the noise off by itself")
    if flags.threshold is not None and not flags.model:
        raise UserError("--threshold is for the scores of a --model; the finder has --min-depth")
    for name in ("model", "movie"):
        if out and (other := getattr(flags, name)) and other.resolve() == out.resolve():
            raise UserError(f"--out {out}: is {flag(name)} too; name another file")


def _by_finder(flags: TrackFlags) -> Survey:
    finder = Finder(flags, lambda name, value: f"{flag(name)} {value}")

    def survey(frame: Frame, time: float) -> tuple[Frame, Sites]:
        found = finder.every_null(frame)
        return found.frame, sites_of(found, time, flags.min_depth or 0, None)

    return survey


@contextmanager
def _by_model(path: Path, flags: TrackFlags) -> Iterator[Survey]:
    from stages.engine.outputs.model_file import predicting  # which imports torch
    from stages.xpoint.restoring.method import locate
    from stages.xpoint.restoring.network import Restorer

    with predicting(path) as trained:
        if not isinstance(model := trained.model, Restorer):
            raise UserError(
                f"{path}: a flux needs a restored field, which this model does not give; train "
                "an X-point model with model.target: field"
            )
        facts = trained.task.facts
        depth = facts["min_depth"] if flags.min_depth is None else flags.min_depth
        score = facts["threshold"] if flags.threshold is None else flags.threshold

        def survey(frame: Frame, time: float) -> tuple[Frame, Sites]:
            frame, points = locate(model, {**facts, "min_depth": 0}, frame, "XO", None)
            return frame, sites_of(Found(frame, points), time, depth, score)

        yield survey


def _timed(frames: Iterable[Frame], summary: Summary) -> Iterator[tuple[Frame, float]]:
    """Give each frame its time or, in a run without any, its number."""
    way_out = "choose one run's frames with --pattern or --frames"
    last: tuple[str, float] | None = None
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
        if last and time == last[1]:
            note(f"{frame.file}: has the time of {last[0]}, so no rate is taken between them")
        last = frame.file, time
        yield frame, time


def _linked(
    frames: Iterable[tuple[Frame, float]], survey: Survey, linker: Linker, movie: Movie | None
) -> Iterator[Linked]:
    draw = None
    if movie:
        from stages.xpoint.scoring.drawing import Marks, plot_points  # matplotlib is slow to import

        draw, strongest = plot_points, 0.0
    for given, time in frames:
        frame, sites = survey(given, time)
        tracks, cells = linker(sites), []
        kinds = {"X": sites.is_x, "O": ~sites.is_x}
        points = np.column_stack([sites.points, sites.depth])
        for kind, rows in kinds.items():
            places = point_rows(frame, kind, sites.places[rows], sites.psi[rows])
            cells += [
                a + b for a, b in zip(places, further_cells(frame, points[rows]), strict=True)
            ]
        if movie and draw:
            marks = {
                k: Marks(sites.places[it], sites.depth[it], None, tracks[it])
                for k, it in kinds.items()
            }
            strongest = draw(frame, marks, movie.next_picture(), strongest)
        yield Linked(sites, tracks, cells)


def _rows(history: History, own: int) -> Iterator[list[object]]:
    """Put what tracking has found between each point's own columns and its samples."""
    frame, sites = history.frame, history.frame.sites
    tracks = frame.tracks.tolist()
    found = zip(
        sites.partner.tolist(), np.abs(sites.flux).tolist(), history.rates.tolist(), strict=True
    )
    for row, (cells, (partner, flux, rate)) in enumerate(zip(frame.cells, found, strict=True)):
        events = history.events.get(row, ())
        names = " ".join(name for name, _ in events)
        others = " ".join(str(other) for _, other in events if other)
        pair = (
            [None] * 3
            if partner < 0
            else [tracks[partner], *(float(f"{it:.6g}") for it in (flux, rate))]
        )
        yield [*cells[:own], tracks[row], *pair, names, others, *cells[own:]]

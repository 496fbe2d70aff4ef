"""Rates, births and mergers, from a window that slides over a run's linked frames."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from stagewise.tasks.xpoint.field.frame import Array, Indices, Mask
from stagewise.tasks.xpoint.tracking.linking import MOST_MISSED, MOST_ROOM
from stagewise.tasks.xpoint.tracking.sites import Sites, nearest_pairs

REACH = MOST_MISSED + 1  # frames on either side

Events = dict[int, list[tuple[str, int | None]]]  # by row, each event's name and its other track


@dataclass(frozen=True)
class Linked:
    """A frame's points with their track numbers."""

    sites: Sites
    tracks: Indices
    cells: Sequence[Sequence[object]]  # for each point, what `find` would write

    def rows_of(self, tracks: Indices) -> Indices:
        """Look up where these tracks are in this frame, or -1."""
        order = np.append(np.argsort(self.tracks), -1)
        rows = order[np.searchsorted(self.tracks[order[:-1]], tracks)]
        return np.where(np.append(self.tracks, -1)[rows] == tracks, rows, -1)


@dataclass(frozen=True)
class History:
    """A frame's points with their rates, or NaN, and their events."""

    frame: Linked
    rates: Array
    events: Events


def histories(frames: Iterable[Linked]) -> Iterator[History]:
    window: deque[Linked | None] = deque([None] * (2 * REACH), maxlen=2 * REACH + 1)
    for latest in chain(frames, [None] * REACH):
        window.append(latest)
        if frame := window[REACH]:
            slots = list(window)
            before = [other for other in reversed(slots[:REACH]) if other]  # the nearest first
            after = [other for other in slots[REACH + 1 :] if other]
            yield History(frame, _rates(frame, before, after), _events(frame, before, after))


def _rates(frame: Linked, before: list[Linked], after: list[Linked]) -> Array:
    """Differentiate to second order on uneven steps, or one-sidedly where a pair begins or ends."""
    step_back, slope_back = _slopes(frame, before)
    step_ahead, slope_ahead = _slopes(frame, after)
    central = (slope_back * step_ahead + slope_ahead * step_back) / (step_back + step_ahead)
    one_sided = np.where(np.isnan(slope_back), slope_ahead, slope_back)
    return np.sign(frame.sites.flux) * np.where(np.isnan(central), one_sided, central)


def _slopes(frame: Linked, others: list[Linked]) -> tuple[Array, Array]:
    """Find for each pair the nearest of the other frames that has both of its points.

    Returns the time between the two frames, and the mean slope of the pair's flux over it.
    """
    here = frame.sites
    steps, slopes = np.full((2, len(here.psi)), np.nan)
    for other in others:
        there = other.sites
        step = there.time - here.time
        if not step:
            continue
        row_there = other.rows_of(frame.tracks)
        has_both = (here.partner >= 0) & (row_there >= 0) & (row_there[here.partner] >= 0)
        x_rows = np.flatnonzero(has_both & np.isnan(steps))
        o_rows = here.partner[x_rows]

        x_turns = _seam_crossings(here, x_rows, there, row_there[x_rows])
        o_turns = _seam_crossings(here, o_rows, there, row_there[o_rows])
        shift = (here.turns[x_rows] + x_turns - o_turns) @ there.jumps
        flux = there.psi[row_there[x_rows]] - there.psi[row_there[o_rows]] - shift
        steps[x_rows] = abs(step)
        slopes[x_rows] = (flux - here.flux[x_rows]) / step
    return steps, slopes


def _seam_crossings(here: Sites, rows: Indices, there: Sites, rows_there: Indices) -> Indices:
    """Count the periods (n, 2) by which points jump between two frames, whose grids may differ."""
    starts = there.grid.indices(here.grid.coordinates(here.places[rows]))
    return there.grid.turns(starts, there.places[rows_there])


def _events(frame: Linked, before: list[Linked], after: list[Linked]) -> Events:
    """List the tracks that begin and end here. A run's first and last frames show neither."""
    events: Events = {}
    for others, paired, alone in (before, "birth", "start"), (after, "merger", "end"):
        if not others:
            continue
        absent = np.all([other.rows_of(frame.tracks) < 0 for other in others], axis=0)
        companions = _companions(frame.sites, absent)
        for row in np.flatnonzero(absent).tolist():
            companion = companions[row]
            event = (alone, None) if companion < 0 else (paired, int(frame.tracks[companion]))
            events.setdefault(row, []).append(event)
    return events


def _companions(sites: Sites, absent: Mask) -> Indices:
    """Pair the X- and O-points that appear or vanish together: partners first, then neighbours."""
    companions, grid, places = np.full(len(absent), -1), sites.grid, sites.places
    shallowest_first = np.flatnonzero(absent & (sites.partner >= 0) & absent[sites.partner])[::-1]
    o_rows, first = np.unique(sites.partner[shallowest_first], return_index=True)
    x_rows = shallowest_first[first]
    companions[x_rows], companions[o_rows] = o_rows, x_rows

    alone = absent & (companions < 0)
    x_rows, o_rows = np.flatnonzero(alone & sites.is_x), np.flatnonzero(alone & ~sites.is_x)
    x_rows, o_rows = nearest_pairs(places, places, x_rows, o_rows, grid)
    apart = np.linalg.norm(grid.offsets(places[x_rows], places[o_rows]), axis=1)
    close = apart < MOST_ROOM * max(grid.shape)
    x_rows, o_rows = x_rows[close], o_rows[close]
    companions[x_rows], companions[o_rows] = o_rows, x_rows
    return companions

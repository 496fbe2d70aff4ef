"""Rates, births and mergers, from a window that slides over a run's linked frames."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from stagewise.tasks.xpoint.field.frame import Array, Indices, Mask
from stagewise.tasks.xpoint.tracking.linking import MOST_MISSED, MOST_ROOM
from stagewise.tasks.xpoint.tracking.partners import nearest_pairs
from stagewise.tasks.xpoint.tracking.sites import Sites

REACH = MOST_MISSED + 1  # frames on either side


@dataclass(frozen=True)
class Linked:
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
    """A frame's points with their rates, or NaN, and their events, each with its other track."""

    frame: Linked
    rates: Array
    events: dict[int, list[tuple[str, int | None]]]  # by row


def histories(frames: Iterable[Linked]) -> Iterator[History]:
    window: deque[Linked | None] = deque([None] * (2 * REACH), maxlen=2 * REACH + 1)
    for latest in chain(frames, [None] * REACH):
        window.append(latest)
        if frame := window[REACH]:
            before, after = (
                [it for n in range(1, REACH + 1) if (it := window[REACH + side * n])]
                for side in (-1, 1)
            )
            yield History(frame, _rates(frame, before, after), _events(frame, before, after))


def _rates(frame: Linked, before: list[Linked], after: list[Linked]) -> Array:
    """Differentiate to second order on uneven steps, or one-sidedly where a pair begins or ends."""
    (back, early), (ahead, late) = (_slopes(frame, others) for others in (before, after))
    both = (early * ahead + late * back) / (back + ahead)
    one = np.where(np.isnan(early), late, early)
    return np.sign(frame.sites.flux) * np.where(np.isnan(both), one, both)


def _slopes(frame: Linked, others: list[Linked]) -> tuple[Array, Array]:
    """Find for each pair the nearest of the other frames that has both of its points.

    Returns the time between the two frames, and the mean slope of the pair's flux over it.
    """
    own = frame.sites
    steps, slopes = np.full((2, len(own.psi)), np.nan)
    for other in others:
        sites, step, x = other.sites, other.sites.time - own.time, other.rows_of(frame.tracks)
        rows = np.flatnonzero(
            (own.partner >= 0) & (x >= 0) & (x[own.partner] >= 0) & np.isnan(steps)
        )
        if step:
            x_turns, o_turns = (
                sites.grid.turns(
                    sites.grid.indices(own.grid.coordinates(own.places[it])), sites.places[x[it]]
                )
                for it in (rows, own.partner[rows])
            )
            shift = (own.turns[rows] + x_turns - o_turns) @ sites.jumps
            flux = sites.psi[x[rows]] - sites.psi[x[own.partner[rows]]] - shift
            steps[rows], slopes[rows] = abs(step), (flux - own.flux[rows]) / step
    return steps, slopes


def _events(
    frame: Linked, before: list[Linked], after: list[Linked]
) -> dict[int, list[tuple[str, int | None]]]:
    """List the tracks that begin and end here. A run's first and last frames show neither."""
    events: dict[int, list[tuple[str, int | None]]] = {}
    for others, paired, alone in ((before, "birth", "start"), (after, "merger", "end")):
        if others:
            absent = np.all([it.rows_of(frame.tracks) < 0 for it in others], axis=0)
            twins = _twins(frame.sites, absent)
            for row in np.flatnonzero(absent).tolist():
                event = (alone, None) if twins[row] < 0 else (paired, int(frame.tracks[twins[row]]))
                events.setdefault(row, []).append(event)
    return events


def _twins(sites: Sites, absent: Mask) -> Indices:
    """Pair the X- and O-points that appear or vanish together: partners first, then neighbours."""
    twins, grid = np.full(len(absent), -1), sites.grid
    x = np.flatnonzero(absent & (sites.partner >= 0) & absent[sites.partner])[::-1]
    o, shallowest = np.unique(sites.partner[x], return_index=True)
    twins[x[shallowest]], twins[o] = o, x[shallowest]
    x, o = (np.flatnonzero(absent & (twins < 0) & it) for it in sites.kinds.values())
    x, o = nearest_pairs(sites.places, sites.places, x, o, grid)
    apart = np.linalg.norm(grid.offsets(sites.places[x], sites.places[o]), axis=1)
    x, o = (it[apart < MOST_ROOM * max(grid.shape)] for it in (x, o))
    twins[x], twins[o] = o, x
    return twins

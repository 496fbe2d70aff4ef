"""Rates, births and mergers, from a window that slides over a run's linked frames."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from stagewise.tasks.xpoint.field.frame import Array, Indices, Mask
from stagewise.tasks.xpoint.labels.depth import DEEP
from stagewise.tasks.xpoint.tracking.linking import MOST_MISSED, MOST_ROOM
from stagewise.tasks.xpoint.tracking.sites import Sites, nearest_pairs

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


KEPT = 40  # of each frame's deepest X-points
DRAWN = 6


@dataclass
class Summary:
    run: str
    has_time: bool = True
    counts: list[tuple[float, int, int]] = field(default_factory=list)  # time, islands, deep ones
    # By track: the frame's place in the run, depth, flux, rate, partner and the flux's sign.
    sites: dict[int, list[tuple[float, ...]]] = field(default_factory=lambda: defaultdict(list))
    events: Counter[str] = field(default_factory=Counter)

    def add(self, history: History) -> None:
        sites, tracks = history.frame.sites, history.frame.tracks
        flux, partners = np.abs(sites.flux), np.append(tracks, -1)[sites.partner]
        signs = np.sign(sites.flux)
        for row in np.flatnonzero(sites.is_x)[:KEPT]:
            seen = sites.depth[row], flux[row], history.rates[row], partners[row], signs[row]
            self.sites[int(tracks[row])].append((len(self.counts), *seen))
        islands = sites.depth[~sites.is_x]
        self.counts.append((float(sites.time), len(islands), int((islands >= DEEP).sum())))
        events = history.events.items()
        self.events.update(name for row, its in events if sites.is_x[row] for name, _ in its)

    def deepest(self) -> dict[int, Array]:
        """Rank the sites by their depth summed over the run, and equal ones by their flux."""
        sums = {track: np.nansum(rows, axis=0)[1:3].tolist() for track, rows in self.sites.items()}
        ranked = sorted(sums, key=sums.__getitem__, reverse=True)
        return {track: np.array(self.sites[track]) for track in ranked[:DRAWN]}

    def in_words(self) -> str | None:
        for track, rows in self.deepest().items():
            if len(rated := rows[np.isfinite(rows[:, 3])]):
                times, rates = np.array(self.counts)[rated[:, 0].astype(int), 0], rated[:, 3]
                span = times[-1] - times[0]
                mean = np.trapezoid(rates, times) / span if span else rates.mean()
                return (
                    f"{self.run}: the deepest site with a rate is track {track}; from "
                    f"{'t =' if self.has_time else 'frame'} {times[0]:.4g} to {times[-1]:.4g} its "
                    f"mean rate is {mean + 0:.4g}, and its peak {max(rates, key=abs) + 0:.4g}"
                )
        return None

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure  # which is slow to import
        from matplotlib.ticker import MaxNLocator

        from stagewise.io.figures import save_figure

        figure, (times, islands, deep) = (
            Figure((8, 8.5), layout="constrained"),
            np.array(self.counts).T,
        )
        above, middle, below = figure.subplots(3, sharex=True, height_ratios=(3, 3, 2))
        for track, rows in self.deepest().items():
            series = np.full((4, len(times)), np.nan)
            series[:, rows[:, 0].astype(int)] = rows[:, 2:].T
            flux, rate, partner, sign = series
            # A new partner has another flux; one on ψ's other side also turns the rate's sign.
            above.plot(*_broken(times, flux, partner), ".-", label=f"track {track}")
            middle.plot(*_broken(times, rate, sign), ".-")
        middle.axhline(0, color="0.4", linewidth=0.8, zorder=1)
        below.step(times, islands, ".-", where="mid", color="0.6", label="all")
        below.step(times, deep, ".-", where="mid", color="black", label=f"deeper than {DEEP:g}")
        above.set_title(f"{self.run}: the deepest X-points", parse_math=False)
        above.set(ylabel="flux, |ψ(X) − ψ(partner)|", ylim=(0, 1.05 * above.get_ylim()[1]))
        middle.set(ylabel="rate, its derivative")
        below.set(xlabel="time" if self.has_time else "frame", ylabel="islands (O-points)")
        below.set_ylim(0, 1.1 * max(1, islands.max()))
        below.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        for axes in figure.axes:
            axes.grid(alpha=0.3)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        save_figure(figure, path)


def _broken(times: Array, values: Array, keys: Array) -> tuple[Array, Array]:
    """Break a line wherever the key changes."""
    breaks = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    return np.insert(times, breaks, np.nan), np.insert(values, breaks, np.nan)

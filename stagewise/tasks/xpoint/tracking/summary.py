"""A whole run's deepest sites and its count of islands, in words and as a picture."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stagewise.tasks.xpoint.field.frame import Array
from stagewise.tasks.xpoint.labels.depth import DEEP
from stagewise.tasks.xpoint.tracking.rates import History

KEPT = 40  # of each frame's deepest X-points
DRAWN = 6


class Sighting(NamedTuple):
    """An X-point in one frame."""

    place_in_run: int
    depth: float
    flux: float
    rate: float
    partner: int  # a track, or -1
    sign: float  # of ψ(X) − ψ(partner)


class Summary:
    def __init__(self, run: str) -> None:
        self.run, self.has_time = run, True
        self.times: list[float] = []
        self.islands: list[int] = []
        self.deep_islands: list[int] = []
        self.sightings: dict[int, list[Sighting]] = defaultdict(list)  # by track
        self.events: Counter[str] = Counter()  # of X-points

    def add(self, history: History) -> None:
        sites, tracks = history.frame.sites, history.frame.tracks
        flux, partners = sites.flux, np.append(tracks, -1)[sites.partner]
        for row in np.flatnonzero(sites.is_x)[:KEPT]:
            sighting = Sighting(
                place_in_run=len(self.times),
                depth=sites.depth[row],
                flux=abs(flux[row]),
                rate=history.rates[row],
                partner=partners[row],
                sign=np.sign(flux[row]),
            )
            self.sightings[int(tracks[row])].append(sighting)
        for row, events in history.events.items():
            if sites.is_x[row]:
                self.events.update(name for name, _ in events)

        island_depths = sites.depth[~sites.is_x]
        self.times.append(float(sites.time))
        self.islands.append(len(island_depths))
        self.deep_islands.append(int((island_depths >= DEEP).sum()))

    def deepest_tracks(self) -> list[int]:
        """Rank the sites by their depth summed over the run, and equal ones by their flux."""

        def total_depth_and_flux(track: int) -> list[float]:
            sizes = [(seen.depth, seen.flux) for seen in self.sightings[track]]
            return np.nansum(sizes, axis=0).tolist()

        return sorted(self.sightings, key=total_depth_and_flux, reverse=True)[:DRAWN]

    def in_words(self) -> str | None:
        for track in self.deepest_tracks():
            rated = [seen for seen in self.sightings[track] if np.isfinite(seen.rate)]
            if not rated:
                continue
            times = [self.times[seen.place_in_run] for seen in rated]
            rates = [seen.rate for seen in rated]
            span = times[-1] - times[0]
            mean = np.trapezoid(rates, times) / span if span else np.mean(rates)
            return (  # adding 0 turns −0 into 0
                f"{self.run}: the deepest site with a rate is track {track}; from "
                f"{'t =' if self.has_time else 'frame'} {times[0]:.4g} to {times[-1]:.4g} its "
                f"mean rate is {mean + 0:.4g}, and its peak {max(rates, key=abs) + 0:.4g}"
            )
        return None

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure  # which is slow to import
        from matplotlib.ticker import MaxNLocator

        from stagewise.io.figures import save_figure

        figure = Figure((8, 8.5), layout="constrained")
        above, middle, below = figure.subplots(3, sharex=True, height_ratios=(3, 3, 2))
        times = np.array(self.times)
        for track in self.deepest_tracks():
            series = np.full((4, len(times)), np.nan)
            for seen in self.sightings[track]:
                series[:, seen.place_in_run] = seen.flux, seen.rate, seen.partner, seen.sign
            flux, rate, partner, sign = series
            # A new partner has another flux; one on ψ's other side also turns the rate's sign.
            above.plot(*_broken(times, flux, partner), ".-", label=f"track {track}")
            middle.plot(*_broken(times, rate, sign), ".-")
        above.set_title(f"{self.run}: the deepest X-points", parse_math=False)
        above.set(ylabel="flux, |ψ(X) − ψ(partner)|", ylim=(0, 1.05 * above.get_ylim()[1]))
        middle.axhline(0, color="0.4", linewidth=0.8, zorder=1)
        middle.set(ylabel="rate, its derivative")

        deep_label = f"deeper than {DEEP:g}"
        below.step(times, self.islands, ".-", where="mid", color="0.6", label="all")
        below.step(times, self.deep_islands, ".-", where="mid", color="black", label=deep_label)
        below.set(xlabel="time" if self.has_time else "frame", ylabel="islands (O-points)")
        below.set_ylim(0, 1.1 * max(1, *self.islands))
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

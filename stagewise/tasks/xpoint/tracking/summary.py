"""A whole run's deepest sites and its count of islands, in words and as a picture."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stagewise.tasks.xpoint.field.frame import Array
from stagewise.tasks.xpoint.labels.depth import DEEP
from stagewise.tasks.xpoint.tracking.histories import History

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

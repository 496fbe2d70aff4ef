"""Pictures of a field with its points and separatrices, and those of an evaluation."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from contourpy import contour_generator
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from scipy.ndimage import map_coordinates

from stagewise.core.metric_files import RIVALS
from stagewise.core.scores import Counts
from stagewise.io.figures import chart, save_figure
from stagewise.io.tables import save_table
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Indices, flux_per_period
from stagewise.tasks.xpoint.labels.depth import AROUND, DEEP, depths
from stagewise.tasks.xpoint.model.matching import OUTCOMES, THRESHOLDS, match

COLOURS = {"X": "black", "O": "#007a4d"}
MOST_DEEP = 60  # X-points that get a separatrix
SEPARATRIX = "#6a1b9a"
MOST_NUMBERED = 20
SMALLEST, LARGEST = 1.5, 11  # marks, in points
PALE = ListedColormap(0.45 + 0.55 * colormaps["RdBu_r"](np.arange(256))).with_extremes(bad="0.85")
SHALLOWEST = 1e-4  # the depth of the smallest mark
SMALLEST_OUTCOME = 5  # a mark, in points
CURVE_COLOURS = "C0", "C1", "C2"
FEWEST_POINTS = 5  # in a bin of scores, for it to be drawn


class Marks(NamedTuple):
    """Points of one kind, which are sized by their scores, or else by their depths."""

    places: Array
    depths: Array
    scores: Array | None = None
    tracks: Indices | None = None

    @property
    def deep(self) -> Indices:
        """The rows of the deep points, the deepest first."""
        ranked = np.argsort(-self.depths, kind="stable")[:MOST_DEEP]
        return ranked[self.depths[ranked] >= DEEP]


def plot_points(frame: Frame, marks: dict[str, Marks], path: Path, strongest: float = 0) -> float:
    """Draw a frame, with colours that reach to at least that Jz. Returns how far they reach."""
    figure, (axes,) = field_figure(frame, 1, inches=6.5)
    strongest = max(strongest, colour_range(frame))
    draw_field(axes, frame, frame.jz, strongest)
    colour_bar([axes])
    keys = []
    for kind, points in marks.items():
        sizes = by_depth(points.depths) if points.scores is None else by_share(points.scores)
        label = f"{kind}-points: {len(sizes):,}"
        keys.append(mark(axes, frame, points.places, sizes, label, kind.lower(), COLOURS[kind]))
        if points.tracks is not None:
            for row in points.deep[:MOST_NUMBERED]:
                _number(axes, frame, points.places[row], f"{points.tracks[row]}", COLOURS[kind])
    x_points = marks["X"]
    if len(x_points.deep):
        keys.append(draw_separatrices(axes, frame, x_points.places[x_points.deep]))
    title = f"{frame_title(frame)}\ngrey lines: ψ; marks grow with "
    title += "depth" if x_points.scores is None else "score"
    if x_points.tracks is not None:
        title += "; numbers: tracks"
    figure.suptitle(title, parse_math=False, fontsize="medium", wrap=True)
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False, columnspacing=1)
    save_figure(figure, path)
    return strongest


def field_figure(frame: Frame, panels: int, inches: float) -> tuple[Figure, list[Axes]]:
    """Lay out panels to scale, in a row, or in a column if they are wide."""
    width, height = np.abs(np.multiply(frame.grid.shape, frame.grid.spacing))
    aspect = float(np.clip(height / width, 0.25, 2.2))
    rows, columns = (panels, 1) if aspect < 0.6 else (1, panels)
    inches *= 1.6 if aspect < 0.6 else min(1, 1.3 / aspect)
    layout = ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.06, compress=True)  # room for edge marks
    figure = Figure((columns * inches + 1.3, rows * (inches * aspect + 0.3) + 1), layout=layout)
    axes = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel().tolist()
    names = frame.plane.upper() if frame.plane == "rz" else frame.plane
    for panel in axes:
        panel.set(xlabel=names[0], ylabel=names[1], box_aspect=aspect)
        panel.label_outer()
    return figure, axes


def draw_field(axes: Axes, frame: Frame, jz: Array, strongest: float) -> None:
    """Draw field lines, which are contours of ψ, over Jz in colour. Masked cells are grey."""
    grid, masked = frame.grid, False if frame.masked is None else frame.masked
    psi, jz = np.ma.array(frame.psi, mask=masked), np.ma.array(jz, mask=masked)
    (x0, y0), (x1, y1) = grid.coordinates(np.array([(0, 0), grid.shape]) - 0.5)
    image = axes.imshow(jz.T, cmap=PALE, origin="lower", aspect="auto", extent=(x0, x1, y0, y1))
    image.set_clim(-strongest, strongest)
    known = psi.compressed()
    if len(known) and np.ptp(known):
        # Spaced mostly by area, so that a coil's deep well does not take all the lines.
        shares = np.linspace(0, 1, 16)[1:-1]
        by_area, evenly = np.quantile(known, shares), known.min() + np.ptp(known) * shares
        levels = np.unique(0.8 * by_area + 0.2 * evenly)
        lines: dict[str, Any] = {"colors": "0.45", "linewidths": 0.4, "linestyles": "solid"}
        axes.contour(grid.axis(0), grid.axis(1), psi.T, levels, **lines)
    axes.set(xlim=sorted((x0, x1)), ylim=sorted((y0, y1)))


def colour_bar(panels: list[Axes]) -> None:
    label = "current out of the plane, −∇²ψ"
    panels[0].figure.colorbar(panels[0].images[0], ax=panels, label=label, aspect=25, pad=0.02)


def colour_range(frame: Frame) -> float:
    """Choose the Jz that gets the strongest colour."""
    known = frame.jz if frame.masked is None or frame.masked.all() else frame.jz[~frame.masked]
    return float(np.quantile(np.abs(known), 0.995)) or 1.0


def draw_separatrices(axes: Axes, frame: Frame, x_points: Array) -> Line2D:
    """Draw the field lines through these X-points, and return their key for a legend."""
    lines = [frame.grid.coordinates(line) for line in separatrices(frame, x_points)]
    width = float(np.clip(6 / max(1, len(x_points)), 0.3, 1))  # many would hide the field
    axes.add_collection(LineCollection(lines, color=SEPARATRIX, linewidth=width), autolim=False)
    limit = f"the {MOST_DEEP} deepest" if len(x_points) == MOST_DEEP else f"depth ≥ {DEEP:g}"
    return Line2D([], [], label=f"separatrices, {limit}", color=SEPARATRIX, linewidth=1)


def mark(
    axes: Axes,
    frame: Frame,
    points: Array,
    sizes: Array | float,
    label: str,
    marker: str,
    colour: str,
) -> Line2D:
    """Mark points, with sizes in points. Returns their key for a legend."""
    x, y = frame.grid.coordinates(points).T
    style: dict[str, Any] = {"clip_on": False, "in_layout": False, "zorder": 3}
    style |= {"c": colour} if marker == "x" else {"c": "none", "edgecolors": colour}
    style["linewidths"] = np.divide(sizes, 5)
    axes.scatter(x, y, np.square(sizes), marker=marker, **style)
    key: dict[str, Any] = {"markersize": 8, "markeredgewidth": 1.6, "fillstyle": "none"}
    return Line2D([], [], marker=marker, color=colour, linestyle="none", label=label, **key)


def by_share(shares: Array) -> Array:
    return SMALLEST + (LARGEST - SMALLEST) * shares


def by_depth(depth: Array) -> Array:
    return by_share(1 - np.log(depth.clip(SHALLOWEST)) / np.log(SHALLOWEST))


def _number(axes: Axes, frame: Frame, place: Array, text: str, colour: str) -> None:
    x, y = frame.grid.coordinates(place)
    on_the_right = place[0] < 0.9 * frame.grid.shape[0]
    axes.annotate(
        text,
        (x, y),
        (6 if on_the_right else -6, 6),
        textcoords="offset points",
        ha="left" if on_the_right else "right",
        color=colour,
        path_effects=[withStroke(linewidth=2, foreground="white")],
        in_layout=False,
    )


def frame_title(frame: Frame) -> str:
    when = f"frame {frame.number}" if np.isnan(frame.time) else f"t = {frame.time:.5g}"
    return f"{frame.file}, {when}"


def separatrices(frame: Frame, x_points: Array) -> Iterator[Array]:
    """Yield the field lines through X-points, as fractional indices (n, 2), across any seam."""
    grid, psi = frame.grid, frame.psi.astype(float)
    masked = np.zeros(grid.shape, bool) if frame.masked is None else frame.masked
    for axis in np.flatnonzero(grid.periodic).tolist():
        psi = np.concatenate([psi, psi.take([0], axis) + flux_per_period(psi, axis)], axis)
        masked = np.concatenate([masked, masked.take([0], axis)], axis)
    contours = contour_generator(z=np.ma.array(psi, mask=masked).T, line_type="Separate")

    def height(places: Array) -> Array:
        return map_coordinates(psi, places.T, order=1, mode="nearest")

    for point in x_points:
        level = float(height(point[None])[0])
        slack = np.abs(height(point + AROUND) - level).max()
        lines: list[Array] = contours.lines(level)  # type: ignore[assignment]
        # Between samples the branches miss the point, along a thin sheet by many cells. So a line
        # is the point's if ψ is flat on the way there.
        chosen = []
        for index, line in enumerate(lines):
            way = line[np.square(line - point).sum(axis=1).argmin()] - point
            if np.abs(height(point + np.linspace(0, way, 32)) - level).max() <= slack:
                chosen.append(index)

        ends = [_ends(line, grid) for line in lines]
        for index in chosen:  # which grows by the lines that go on beyond a seam
            for other in range(len(lines)):
                if other not in chosen and ends[other] & ends[index]:
                    chosen.append(other)
            yield lines[index]


def _ends(line: Array, grid: Grid) -> set[tuple[float, float]]:
    first_and_last = grid.wrap(line[[0, -1]].round(2)).round(2)
    return {(i, j) for i, j in first_and_last.tolist()}


def draw_outcomes(
    frame: Frame, true: Array, panels: dict[str, tuple[Frame, Array]], radius: float, path: Path
) -> None:
    """Draw hits, misses and false alarms. `panels` has a frame and its points, by title."""
    figure, all_axes = field_figure(frame, len(panels), inches=4.6)
    marks = Marks(true, depths(frame, {"X": true})["X"][:, 0])
    sizes = by_depth(marks.depths).clip(SMALLEST_OUTCOME)
    keys = []
    for axes, (title, (seen, found)) in zip(all_axes, panels.items(), strict=True):
        draw_field(axes, frame, seen.jz, colour_range(frame))
        hits, their_labels = match(found, true, frame.grid, radius).T
        misses = np.delete(np.arange(len(true)), their_labels)
        false_alarms = np.delete(found, hits, axis=0)
        keys = [
            mark(axes, frame, found[hits], sizes[their_labels], "hit", "x", "black"),
            mark(axes, frame, true[misses], sizes[misses], "miss", "s", "#0040ff"),
            mark(axes, frame, false_alarms, 8, "false alarm", "^", "#e00000"),
        ]
        axes.set_title(f"{title}\n{len(hits)} hit, {len(misses)} missed, {len(false_alarms)} false")
    keys.append(draw_separatrices(all_axes[0], frame, true[marks.deep]))
    colour_bar(all_axes)
    caption = (
        f"Test frame {frame_title(frame)}. Lines: ψ of the clean field. Colour: Jz as "
        "seen. Hits and misses grow with depth."
    )
    figure.suptitle(caption, fontsize="medium", parse_math=False, wrap=True)
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    save_figure(figure, path)


def draw_precision_recall(
    totals: Counts, titles: dict[str, str], threshold: float, folder: Path
) -> None:
    """Save a curve for each condition in `titles`, as a picture and as a table for `dvc plots`."""
    columns: dict[str, Array] = {"threshold": THRESHOLDS}
    heading = f"X-points on the test frames; dots: threshold {threshold:g}"
    with chart(folder / "precision_recall.png", (6, 5.4), heading) as axes:
        for (condition, title), colour in zip(titles.items(), CURVE_COLOURS, strict=True):
            precision, recall = _precision_and_recall(totals[f"{condition}curve"])
            columns |= {f"{condition}precision": precision, f"{condition}recall": recall}
            axes.plot(recall, precision, color=colour, label=f"network, {title}")
            chosen = np.isclose(THRESHOLDS, threshold)
            axes.plot(recall[chosen], precision[chosen], "o", color=colour, mec="white", zorder=3)
            if f"{RIVALS}hits" in totals:
                rival = np.array([totals[RIVALS + condition + outcome] for outcome in OUTCOMES])
                precision, recall = _precision_and_recall(rival)
                label = f"rival, {title}"
                axes.plot(recall, precision, "*", color=colour, markersize=12, label=label)
        axes.set(xlabel="recall", ylabel="precision")
        axes.legend(loc="lower left")
    rows = np.column_stack(list(columns.values())).tolist()
    save_table(folder / "precision_recall.csv", list(columns), rows)


def draw_reliability(totals: Counts, titles: dict[str, str], radius: float, path: Path) -> None:
    """Draw how many of the points with a score are hits, with one standard error."""
    with chart(path, (6, 5.4), "Is a score a probability? X-points on the test frames") as axes:
        axes.plot([0, 1], [0, 1], color="0.6", linestyle="--", label="calibrated")
        for (condition, title), colour in zip(titles.items(), CURVE_COLOURS, strict=True):
            sums = totals.get(f"{condition}reliability")
            if sums is None:
                continue
            points, scores, hits = sums[:, sums[0] >= FEWEST_POINTS]
            error = np.sqrt((hits + 1) * (points - hits + 1) / (points + 2) ** 3)
            label = f"{title}, {sums[0].sum():,.0f} points"
            axes.errorbar(scores / points, hits / points, error, fmt="o-", c=colour, label=label)
        axes.set(xlabel="mean score", ylabel=f"share within {radius:g} cells of a true point")
        axes.legend(loc="upper left")


def _precision_and_recall(tallies: Array) -> tuple[Array, Array]:
    hits, false_alarms, misses = tallies.T
    with np.errstate(invalid="ignore"):
        return hits / (hits + false_alarms), hits / (hits + misses)

"""Pictures of fields with their points, and of an evaluation."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from stages.engine.outputs.metric_files import RIVALS
from stages.engine.scores import Counts
from stages.formats.files.tables import save_table
from stages.formats.pictures import chart, save_figure
from stages.xpoint.field.frame import Array, Frame, Grid
from stages.xpoint.model.matching import OUTCOMES, THRESHOLDS, match

PANEL_INCHES = 4.6
COLOURS = "C0", "C1", "C2"
FEWEST_POINTS = 5  # in a bin of scores, for it to be drawn


def field_figure(
    grid: Grid, panels: int, inches: float = PANEL_INCHES
) -> tuple[Figure, list[Axes]]:
    """Lay out panels to scale, in a row, or in a column if they are wide."""
    width, height = np.abs(np.multiply(grid.shape, grid.spacing))
    aspect = float(np.clip(height / width, 0.25, 1.6))
    rows, columns = (panels, 1) if aspect < 0.6 else (1, panels)
    inches *= 1.6 if aspect < 0.6 else 1
    layout = ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.06)  # room for markers on the edge
    figure = Figure((columns * inches, rows * (inches * aspect + 0.3) + 1), layout=layout)
    axes = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel().tolist()
    for panel in axes:
        panel.set(xlabel="x", ylabel="y", box_aspect=aspect)
        panel.label_outer()
    return figure, axes


def draw_field(axes: Axes, grid: Grid, psi: Array, jz: Array, strongest: float) -> None:
    """Draw field lines, which are contours of ψ, over Jz in colour."""
    (x0, y0), (x1, y1) = grid.coordinates(np.array([(0, 0), grid.shape]) - 0.5)
    limits: dict[str, Any] = {"vmin": -strongest, "vmax": strongest, "extent": (x0, x1, y0, y1)}
    axes.imshow(jz.T, cmap="RdBu_r", origin="lower", aspect="auto", alpha=0.55, **limits)
    if np.ptp(psi):
        # Spaced mostly by area, so that a coil's deep well does not take all the lines.
        shares = np.linspace(0, 1, 16)[1:-1]
        by_area, evenly = np.quantile(psi, shares), psi.min() + np.ptp(psi) * shares
        levels = np.unique(0.8 * by_area + 0.2 * evenly)
        lines: dict[str, Any] = {"colors": "0.3", "linewidths": 0.5, "linestyles": "solid"}
        axes.contour(grid.axis(0), grid.axis(1), psi.T, levels, **lines)
    axes.set(xlim=sorted((x0, x1)), ylim=sorted((y0, y1)))


def colour_range(jz: Array) -> float:
    return float(np.quantile(np.abs(jz), 0.995)) or 1.0


def mark(axes: Axes, grid: Grid, points: Array, label: str, marker: str, colour: str) -> None:
    x, y = grid.coordinates(points).T
    style: dict[str, Any] = {"markersize": 8, "markeredgewidth": 1.8, "fillstyle": "none"}
    axes.plot(x, y, marker, color=colour, label=label, clip_on=False, in_layout=False, **style)


def plot_points(frame: Frame, points: dict[str, Array], path: Path) -> None:
    figure, (axes,) = field_figure(frame.grid, 1, inches=6.5)
    draw_field(axes, frame.grid, frame.psi, frame.jz, colour_range(frame.jz))
    for kind, indices in points.items():
        colour = {"X": "black", "O": "#007a4d"}[kind]
        mark(axes, frame.grid, indices, f"{kind}-points: {len(indices)}", kind.lower(), colour)
    key = "lines: ψ, colour: Jz (red is positive)"
    axes.set_title(f"{frame_title(frame)}\n{key}", parse_math=False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    save_figure(figure, path)


def frame_title(frame: Frame) -> str:
    when = f"frame {frame.number}" if np.isnan(frame.time) else f"t = {frame.time:.5g}"
    return f"{frame.file}, {when}"


def outcomes(
    frame: Frame, true: Array, panels: dict[str, tuple[Frame, Array]], radius: float, path: Path
) -> None:
    """Draw hits, misses and false alarms. `panels` has a frame and its points, by title."""
    grid = frame.grid
    figure, all_axes = field_figure(grid, len(panels))
    for axes, (title, (seen, found)) in zip(all_axes, panels.items(), strict=True):
        draw_field(axes, grid, frame.psi, seen.jz, colour_range(frame.jz))
        ours, theirs = match(found, true, grid, radius).T
        misses, false_alarms = np.delete(true, theirs, axis=0), np.delete(found, ours, axis=0)
        mark(axes, grid, found[ours], "hit", "x", "black")
        mark(axes, grid, misses, "miss", "s", "#0040ff")
        mark(axes, grid, false_alarms, "false alarm", "^", "#e00000")
        axes.set_title(f"{title}\n{len(ours)} hit, {len(misses)} missed, {len(false_alarms)} false")
    caption = f"Test frame {frame_title(frame)}. Lines: ψ of the clean field. Colour: Jz as seen."
    figure.suptitle(caption, fontsize="medium", parse_math=False, wrap=True)
    figure.legend(handles=all_axes[0].lines, loc="outside lower center", ncols=3, frameon=False)
    save_figure(figure, path)


def precision_recall(
    totals: Counts, titles: dict[str, str], threshold: float, folder: Path
) -> None:
    """Save a curve for each prefix in `titles`, as a picture and as a table for `dvc plots`."""
    columns: dict[str, Array] = {"threshold": THRESHOLDS}
    heading = f"X-points on the test frames; dots: threshold {threshold:g}"
    with chart(folder / "precision_recall.png", (6, 5.4), heading) as axes:
        for (prefix, title), colour in zip(titles.items(), COLOURS, strict=True):
            precision, recall = _precision_and_recall(totals[f"{prefix}curve"])
            columns |= {f"{prefix}precision": precision, f"{prefix}recall": recall}
            axes.plot(recall, precision, color=colour, label=f"network, {title}")
            chosen = np.isclose(THRESHOLDS, threshold)
            axes.plot(recall[chosen], precision[chosen], "o", color=colour)
            if f"{RIVALS}hits" in totals:
                rival = np.array([totals[f"{RIVALS}{prefix}{outcome}"] for outcome in OUTCOMES])
                place, label = _precision_and_recall(rival)[::-1], f"rival, {title}"
                axes.plot(*place, "*", color=colour, markersize=12, label=label)
        axes.set(xlabel="recall", ylabel="precision")
        axes.legend(loc="lower left")
    rows = np.column_stack(list(columns.values())).tolist()
    save_table(folder / "precision_recall.csv", list(columns), rows)


def reliability(totals: Counts, titles: dict[str, str], radius: float, path: Path) -> None:
    """Draw how many of the points with a score are hits, with one standard error."""
    with chart(path, (6, 5.4), "Is a score a probability? X-points on the test frames") as axes:
        axes.plot([0, 1], [0, 1], color="0.6", linestyle="--", label="calibrated")
        for (prefix, title), colour in zip(titles.items(), COLOURS, strict=True):
            if (sums := totals.get(f"{prefix}reliability")) is not None:
                points, scores, hits = sums[:, sums[0] >= FEWEST_POINTS]
                error = np.sqrt((hits + 1) * (points - hits + 1) / (points + 2) ** 3)
                label = f"{title}, {sums[0].sum():,.0f} points"
                axes.errorbar(
                    scores / points, hits / points, error, fmt="o-", c=colour, label=label
                )
        axes.set(xlabel="mean score", ylabel=f"share within {radius:g} cells of a true point")
        axes.legend(loc="upper left")


def _precision_and_recall(tallies: Array) -> tuple[Array, Array]:
    hits, false_alarms, misses = tallies.T
    with np.errstate(invalid="ignore"):
        return hits / (hits + false_alarms), hits / (hits + misses)

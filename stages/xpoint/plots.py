"""The pictures of an evaluation."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from stages.engine.scores import Counts
from stages.formats.pictures import save_figure
from stages.formats.tables import save_table
from stages.xpoint.drawing import colour_range, draw_field, field_figure, frame_title, mark
from stages.xpoint.frame import Array, Frame
from stages.xpoint.matching import OUTCOMES, THRESHOLDS, match
from stages.xpoint.physics import current


def outcomes(
    frame: Frame, true: Array, panels: dict[str, tuple[Array, Array]], radius: float, path: Path
) -> None:
    """Hits, misses and false alarms; `panels` has, by title, the B that was seen and the points."""
    grid = frame.grid
    figure, all_axes = field_figure(grid, len(panels))
    for axes, (title, ((bx, by), found)) in zip(all_axes, panels.items(), strict=True):
        draw_field(axes, grid, frame.psi, current(bx, by, grid), colour_range(frame.jz))
        ours, theirs = match(found, true, grid, radius).T
        misses, false_alarms = np.delete(true, theirs, axis=0), np.delete(found, ours, axis=0)
        mark(axes, grid, found[ours], "hit", "x", "black")
        mark(axes, grid, misses, "miss", "s", "#0040ff")
        mark(axes, grid, false_alarms, "false alarm", "^", "#e00000")
        axes.set_title(f"{title}\n{len(ours)} hit, {len(misses)} missed, {len(false_alarms)} false")
    caption = f"Test frame {frame_title(frame)}. Lines: ψ of the clean field. Colour: Jz as seen."
    figure.suptitle(caption, fontsize="medium", parse_math=False, wrap=True)
    figure.legend(
        handles=list(all_axes[0].lines), loc="outside lower center", ncols=3, frameon=False
    )
    save_figure(figure, path)


def precision_recall(
    totals: Counts, titles: dict[str, str], threshold: float, folder: Path
) -> None:
    """A curve for each prefix in `titles`, as a picture and as a table for `dvc plots`."""
    figure = Figure((6, 5.4), layout="constrained")
    axes = figure.subplots()
    columns: dict[str, Array] = {"threshold": THRESHOLDS}
    for (prefix, title), colour in zip(titles.items(), ("C0", "C1"), strict=True):
        precision, recall = _precision_and_recall(totals[f"{prefix}curve"])
        columns |= {f"{prefix}precision": precision, f"{prefix}recall": recall}
        axes.plot(recall, precision, color=colour, label=f"network, {title}")
        chosen = np.isclose(THRESHOLDS, threshold)
        axes.plot(recall[chosen], precision[chosen], "o", color=colour)
        finder = np.array([totals[f"{prefix}finder_{outcome}"] for outcome in OUTCOMES])
        label = f"{'smoothed ' if prefix else ''}finder, {title}"
        axes.plot(
            *_precision_and_recall(finder)[::-1], "*", color=colour, markersize=12, label=label
        )
    heading = f"X-points on the test frames; dots: threshold {threshold:g}"
    axes.set(xlabel="recall", ylabel="precision", title=heading)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    save_figure(figure, folder / "precision_recall.png")
    rows = np.column_stack(list(columns.values())).tolist()
    save_table(folder / "precision_recall.csv", list(columns), rows)


def _precision_and_recall(tallies: Array) -> tuple[Array, Array]:
    hits, false_alarms, misses = tallies.T
    with np.errstate(invalid="ignore"):
        return hits / (hits + false_alarms), hits / (hits + misses)

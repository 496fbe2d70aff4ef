"""Pictures of an evaluation."""

from pathlib import Path

import numpy as np

from stagewise.core.metric_files import RIVALS
from stagewise.core.scores import Counts
from stagewise.io.figures import chart, save_figure
from stagewise.io.tables import save_table
from stagewise.tasks.xpoint import drawing
from stagewise.tasks.xpoint.field.frame import Array, Frame
from stagewise.tasks.xpoint.labels.depth import depths
from stagewise.tasks.xpoint.model.matching import OUTCOMES, THRESHOLDS, match

SMALLEST_OUTCOME = 5  # a mark, in points
COLOURS = "C0", "C1", "C2"
FEWEST_POINTS = 5  # in a bin of scores, for it to be drawn


def outcomes(
    frame: Frame, true: Array, panels: dict[str, tuple[Frame, Array]], radius: float, path: Path
) -> None:
    """Draw hits, misses and false alarms. `panels` has a frame and its points, by title."""
    figure, all_axes = drawing.field_figure(frame, len(panels))
    marks = drawing.Marks(true, depths(frame, {"X": true})["X"][:, 0])
    sizes = drawing.by_depth(marks.depths).clip(SMALLEST_OUTCOME)
    keys = []
    for axes, (title, (seen, found)) in zip(all_axes, panels.items(), strict=True):
        drawing.draw_field(axes, frame, seen.jz, drawing.colour_range(frame))
        hits, their_labels = match(found, true, frame.grid, radius).T
        misses = np.delete(np.arange(len(true)), their_labels)
        false_alarms = np.delete(found, hits, axis=0)
        keys = [
            drawing.mark(axes, frame, found[hits], sizes[their_labels], "hit", "x", "black"),
            drawing.mark(axes, frame, true[misses], sizes[misses], "miss", "s", "#0040ff"),
            drawing.mark(axes, frame, false_alarms, 8, "false alarm", "^", "#e00000"),
        ]
        axes.set_title(f"{title}\n{len(hits)} hit, {len(misses)} missed, {len(false_alarms)} false")
    keys.append(drawing.draw_separatrices(all_axes[0], frame, true[marks.deep]))
    drawing.colour_bar(all_axes)
    caption = (
        f"Test frame {drawing.frame_title(frame)}. Lines: ψ of the clean field. Colour: Jz as "
        "seen. Hits and misses grow with depth."
    )
    figure.suptitle(caption, fontsize="medium", parse_math=False, wrap=True)
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    save_figure(figure, path)


def precision_recall(
    totals: Counts, titles: dict[str, str], threshold: float, folder: Path
) -> None:
    """Save a curve for each condition in `titles`, as a picture and as a table for `dvc plots`."""
    columns: dict[str, Array] = {"threshold": THRESHOLDS}
    heading = f"X-points on the test frames; dots: threshold {threshold:g}"
    with chart(folder / "precision_recall.png", (6, 5.4), heading) as axes:
        for (condition, title), colour in zip(titles.items(), COLOURS, strict=True):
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


def reliability(totals: Counts, titles: dict[str, str], radius: float, path: Path) -> None:
    """Draw how many of the points with a score are hits, with one standard error."""
    with chart(path, (6, 5.4), "Is a score a probability? X-points on the test frames") as axes:
        axes.plot([0, 1], [0, 1], color="0.6", linestyle="--", label="calibrated")
        for (condition, title), colour in zip(titles.items(), COLOURS, strict=True):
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

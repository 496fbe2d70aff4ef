"""The pictures of a table's test."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from stagewise.core.metric_files import RIVALS
from stagewise.core.scores import (
    Counts,
)
from stagewise.io.figures import chart, shortened
from stagewise.tasks.table.scoring import (
    Array,
    average_precision,
    calibration_error,
    curves,
    roc_auc,
)

MOST_CLASSES = MOST_BARS = 20
SKEWED = 10  # times the median: with a value beyond it, the others would huddle in a corner
LIMITS = -0.02, 1.02  # of an axis that shows a rate


def save_confusion(folder: Path, title: str, counts: NDArray[Any], classes: Sequence[str]) -> None:
    """Draw the counts [true, predicted] of the commonest classes, coloured by their row's share."""
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:MOST_CLASSES])
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    counts, shares = counts[np.ix_(shown, shown)], shares[np.ix_(shown, shown)]
    names = [shortened(classes[code]) for code in shown]
    size = min(12, 120 / len(names))
    slant = 90 if max(map(len, names)) * len(names) > 50 else 0
    true = "true"
    if len(names) < len(classes):
        true += f" (the {len(names)} most frequent of {len(classes)})"

    with chart(folder / "confusion.png", (6, 5.5), title) as axes:
        axes.grid(False)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, f"{count or ''}", ha="center", va="center", c=colour, size=size)
        axes.set_xticks(range(len(names)), names, rotation=slant, parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.set(xlabel="predicted", ylabel=true)


def save_predictions(folder: Path, title: str, true: Array, predicted: Array) -> None:
    with chart(folder / "predictions.png", (6, 5.5), title) as axes:
        axes.scatter(true, predicted, 18 if len(true) < 500 else 5, alpha=0.5, lw=0)
        ends = min(true.min(), predicted.min()), max(true.max(), predicted.max())
        axes.plot(ends, ends, color="0.5", lw=1)
        if ends[0] > 0 and ends[1] > SKEWED * np.median(true):
            axes.set(xscale="log", yscale="log")
        axes.set(xlabel="true", ylabel="predicted")


def save_curves(folder: Path, title: str, totals: Counts, threshold: float) -> None:
    """Draw the ROC and the precision-recall curve of the model, and of any rival."""
    ranks_of = {"model": totals["ranks"]}
    if f"{RIVALS}ranks" in totals:
        ranks_of["rival"] = totals[f"{RIVALS}ranks"]
    negatives, positives = np.maximum(totals["ranks"].sum(axis=1), 1)
    hits, false_alarms = totals["true_positives"], totals["false_positives"]
    chosen = f"threshold {threshold:.3g}"

    with chart(folder / "roc.png", (5.5, 5), title) as axes:
        for method, ranks in ranks_of.items():
            rate, recall, _ = curves(ranks)
            label = f"{method}, area {roc_auc(ranks):.3f}"
            axes.plot(np.append(0, rate), np.append(0, recall), label=label)
        axes.plot([0, 1], [0, 1], ":", color="0.5", label="guessing")
        axes.plot(false_alarms / negatives, hits / positives, "ko", label=chosen)
        axes.set(xlabel="false positive rate", ylabel="recall", xlim=LIMITS, ylim=LIMITS)
        axes.legend(loc="lower right")

    with chart(folder / "precision_recall.png", (5.5, 5), title) as axes:
        for method, ranks in ranks_of.items():
            _, recall, precision = curves(ranks)
            label = f"{method}, average precision {average_precision(ranks):.3f}"
            axes.step(np.append(0, recall), np.append(precision[0], precision), label=label)
        axes.axhline(positives / (positives + negatives), ls=":", color="0.5", label="guessing")
        axes.plot(hits / positives, hits / max(hits + false_alarms, 1), "ko", label=chosen)
        axes.set(xlabel="recall", ylabel="precision", xlim=LIMITS, ylim=LIMITS)
        axes.legend(loc="best")


def save_calibration(folder: Path, title: str, totals: Counts) -> None:
    """Draw how often each bin's probabilities came true, and what chance would allow."""
    rows, promised, came_true = totals["calibration"][:, totals["calibration"][0] > 0]
    promised, came_true = promised / rows, came_true / rows
    by_chance = 1.96 * np.sqrt(promised * (1 - promised) / rows)
    with chart(folder / "calibration.png", (5.5, 5), title) as axes:
        axes.errorbar(promised, promised, by_chance, fmt="none", c="0.7", label="95% by chance")
        axes.plot([0, 1], [0, 1], ":", color="0.5")
        label = f"model, calibration error {calibration_error(totals):.3f}"
        axes.plot(promised, came_true, "o-", label=label)
        axes.set(xlabel="predicted probability", ylabel="share that came true")
        axes.set(xlim=LIMITS, ylim=LIMITS)
        axes.legend(loc="upper left")


def save_importances(folder: Path, rises: Mapping[str, Sequence[float]], columns: int) -> None:
    """Draw a bar for each of the first columns, with the range of its shuffles."""
    names = list(rises)[:MOST_BARS]
    values = np.array([rises[name] for name in names])
    places = np.arange(len(names))
    which = f"The {len(names)} most important of {columns:,}"
    title = f"{which} columns" if len(names) < columns else "Importance of the columns"
    inches = 6.5, 1.4 + 0.25 * len(names)
    with chart(folder / "importance.png", inches, title) as axes:
        axes.barh(places, values.mean(axis=1), zorder=2)
        axes.hlines(places, values.min(axis=1), values.max(axis=1), color="black", zorder=3)
        axes.set_yticks(places, list(map(shortened, names)), parse_math=False)
        axes.invert_yaxis()
        axes.locator_params("x", nbins=5)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel("rise of the validation loss when the column is shuffled")

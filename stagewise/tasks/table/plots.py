"""The pictures of a table's test."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from stagewise.core.metric_files import RIVALS
from stagewise.core.scores import Counts
from stagewise.io.figures import chart
from stagewise.tasks.table.batches import Batches
from stagewise.tasks.table.objectives import Objective
from stagewise.tasks.table.scoring import Answerer, average_precision, curves, roc_auc

MOST_CLASSES = MOST_BARS = 20


def shortened(name: str) -> str:
    return name if len(name) <= 28 else f"{name[:10]}…{name[-17:]}"


def draw_confusion(axes: Axes, counts: NDArray[np.int64], classes: Sequence[str]) -> None:
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:MOST_CLASSES])
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.grid(False)
    axes.imshow(shares[np.ix_(shown, shown)], cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts[np.ix_(shown, shown)]):
        colour = "white" if shares[shown[row], shown[column]] > 0.6 else "black"
        size = min(12, 120 / len(shown))
        axes.text(column, row, f"{count or ''}", ha="center", va="center", c=colour, size=size)
    names = [shortened(classes[code]) for code in shown]
    slant = 90 if max(map(len, names)) * len(names) > 50 else 0
    axes.set_xticks(range(len(names)), names, rotation=slant, parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    some = f" (the {len(shown)} most frequent of {len(counts)})" * (len(shown) < len(counts))
    axes.set(xlabel="predicted", ylabel=f"true{some}")


def draw_predictions(axes: Axes, true: NDArray[Any], predicted: NDArray[Any]) -> None:
    axes.scatter(true, predicted, 18 if len(true) < 500 else 5, alpha=0.5, lw=0)
    axes.axline((true.mean(),) * 2, slope=1, color="0.5", lw=1)
    axes.set(xlabel="true", ylabel="predicted")


def save_curves(totals: Counts, positive: str, threshold: float, folder: Path) -> None:
    """Draw the ROC and the precision-recall curve of the model, and of any rival."""
    sides = {"model": "", "rival": RIVALS}
    ranks = {side: totals[f"{it}ranks"] for side, it in sides.items() if f"{it}ranks" in totals}
    negatives, positives = np.maximum(ranks["model"].sum(axis=1), 1)
    hits, false, limits = totals["true_positives"], totals["false_positives"], (-0.02, 1.02)
    title, chosen = f"Finding {positive} in the test rows", f"threshold {threshold:.3g}"
    with chart(folder / "roc.png", (5.5, 5), title) as axes:
        for side, own in ranks.items():
            x, y = (np.append(0, it) for it in curves(own)[:2])
            axes.plot(x, y, label=f"{side}, area {roc_auc(own):.3f}")
        axes.plot([0, 1], [0, 1], ":", color="0.5", label="guessing")
        axes.plot(false / negatives, hits / positives, "ko", label=chosen)
        axes.set(xlabel="false positive rate", ylabel="recall", xlim=limits, ylim=limits)
        axes.legend(loc="lower right")
    with chart(folder / "precision_recall.png", (5.5, 5), title) as axes:
        for side, own in ranks.items():
            _, x, y = curves(own)
            label = f"{side}, average precision {average_precision(own):.3f}"
            axes.step(np.append(0, x), np.append(y[0], y), label=label)
        axes.axhline(positives / (positives + negatives), ls=":", color="0.5", label="guessing")
        axes.plot(hits / positives, hits / max(hits + false, 1), "ko", label=chosen)
        axes.set(xlabel="recall", ylabel="precision", xlim=limits, ylim=limits)
        axes.legend(loc="best")


def save_importances(rises: Mapping[str, Sequence[float]], columns: int, path: Path) -> None:
    names = list(rises)[:MOST_BARS]
    values, places = np.array([rises[name] for name in names]), np.arange(len(names))
    some = f"the first {len(names)} of {columns:,}" if len(names) < columns else "the"
    with chart(path, (6.5, 1.4 + 0.25 * len(names)), f"Importance of {some} columns") as axes:
        axes.barh(places, values.mean(axis=1), zorder=2)
        axes.hlines(places, values.min(axis=1), values.max(axis=1), color="black", zorder=3)
        axes.set_yticks(places, list(map(shortened, names)), parse_math=False)
        axes.invert_yaxis()
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel("rise of the validation loss when the column is shuffled")


MOST_CELLS, FEWEST_ROWS, MOST_ROWS = 100_000, 100, 2000
MOST_COLUMNS = 64
SHUFFLES = 3


def importances(
    answerer: Answerer, objective: Objective, valid: Batches, places: Mapping[str, range]
) -> dict[str, list[float]]:
    """Give each shuffle's rise of the loss, as a share of the loss, for the columns in order.

    A wide table is first shuffled in groups of columns, of which the strongest quarter stay.
    """
    inputs, answers = valid.sampled(int(np.clip(MOST_CELLS // valid.width, FEWEST_ROWS, MOST_ROWS)))
    rng, loss = np.random.default_rng(0), objective.loss(answerer(inputs), answers).item()

    def rise(names: Sequence[str]) -> float:
        own, shuffled = [place for name in names for place in places[name]], inputs.clone()
        shuffled[:, own] = inputs[:, own][torch.from_numpy(rng.permutation(len(inputs)))]
        return objective.loss(answerer(shuffled), answers).item() / (loss or 1) - 1

    names = list(places)
    while len(names) > MOST_COLUMNS:
        groups = sorted((names[n::MOST_COLUMNS] for n in range(MOST_COLUMNS)), key=rise)
        names = [name for group in groups[-MOST_COLUMNS // 4 :] for name in group]
    rises = {name: [rise([name]) for _ in range(SHUFFLES)] for name in names}
    return dict(sorted(rises.items(), key=lambda item: -sum(item[1])))

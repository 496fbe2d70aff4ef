"""Dice, IoU, precision and recall, from each class's counts of hits, false alarms and misses."""

import numpy as np

from stagewise.core.scores import Counts, Formula, Ratio
from stagewise.tasks.masks.store import IGNORED, Labels

# Each metric is the weighted hits over the weighted sum of all three outcomes.
METRICS = {
    "dice": {"hits": 2, "false_alarms": 1, "misses": 1},
    "iou": {"hits": 1, "false_alarms": 1, "misses": 1},
    "precision": {"hits": 1, "false_alarms": 1, "misses": 0},
    "recall": {"hits": 1, "false_alarms": 0, "misses": 1},
}


def count_outcomes(found: Labels, true: Labels, classes: int, prefix: str = "") -> dict[str, int]:
    """Count the pixels by outcome and class, as `hits_0`, `hits_1` and so on."""
    wrong = found != true
    labels_by_outcome = {
        "hits": found[~wrong],
        "false_alarms": found[wrong & (true != IGNORED)],
        "misses": true[wrong],
    }
    counts = {}
    for outcome, labels in labels_by_outcome.items():
        pixels = np.bincount(labels, minlength=classes)
        for label in range(classes):
            counts[f"{prefix}{outcome}_{label}"] = int(pixels[label])
    return counts


def class_metric(name: str, label: int, prefix: str = "") -> Ratio:
    weights = {f"{prefix}{outcome}_{label}": weight for outcome, weight in METRICS[name].items()}
    hits = f"{prefix}hits_{label}"
    return Ratio({hits: weights[hits]}, weights, "higher")


def foreground_metric(name: str, classes: int, prefix: str = "") -> Ratio | Formula:
    """Make the mean of a metric over those foreground classes that are there or are found."""
    if classes == 2:
        return class_metric(name, 1, prefix)

    def mean(counts: Counts) -> float:
        scores = [
            class_metric(name, label, prefix).of(counts) or 0
            for label in range(1, classes)
            if class_metric("dice", label, prefix).of(counts) is not None
        ]
        return sum(scores) / max(len(scores), 1)

    return Formula(mean, "higher")

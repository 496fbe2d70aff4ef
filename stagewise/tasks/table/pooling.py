"""Putting the folds' counts on one scale, as if one model had answered all the rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stagewise.core.metric_files import RIVALS
from stagewise.core.scores import Counts, FoldCounts

PREFIXES = "", "baseline_", RIVALS  # of the counts of the model, the baseline and the rival


def pooled_ranks(folds: Sequence[FoldCounts]) -> list[Counts]:
    """Rank the scores of two classes among those of all folds. More classes need nothing."""
    units = [dict(counts) for fold in folds for counts in fold.counts]
    for prefix in PREFIXES:
        if f"{prefix}marks" not in units[0]:
            continue
        scores = np.unique(np.concatenate([fold.counts[0][f"{prefix}marks"] for fold in folds]))
        for counts in units:
            marks, ranks = counts.pop(f"{prefix}marks"), counts[f"{prefix}ranks"]
            mark_of_place = (np.arange(ranks.shape[1]) - 1).clip(0) // 2
            places = scores.searchsorted(marks[mark_of_place])
            pooled = [np.bincount(places, row, len(scores)) for row in ranks]
            counts[f"{prefix}ranks"] = np.array(pooled, np.int64)
    return list(units)


def pooled_errors(folds: Sequence[FoldCounts], target: Mapping[str, Any]) -> list[Counts]:
    """Rescale the squared errors and the answers' moments, from each fold's train to `target`."""
    units: list[Counts] = []
    for fold in folds:
        factor = fold.terms["scale"] / target["scale"]
        shift = (fold.terms["mean"] - target["mean"]) / target["scale"]
        for counts in map(dict, fold.counts):
            for prefix in PREFIXES:
                if f"{prefix}moments" in counts:
                    total, squares = counts[f"{prefix}moments"] * (factor, factor**2)
                    rows = counts["loss_count"]
                    squares += 2 * shift * total + rows * shift**2
                    counts[f"{prefix}moments"] = np.array([total + rows * shift, squares])
                    counts[f"{prefix}loss_sum"] *= factor**2
            units.append(counts)
    return units

"""Bounds for a predicted number, from the errors on validation rows: split conformal prediction.

Errors are measured against those of rows with a like prediction, so that a cheap house gets
narrower bounds than a dear one. Each side has its own quantile, for a skewed target.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

MOST_ROWS = 20_000
ROWS_PER_BIN, MOST_BINS = 60, 12
LEAST_SPREAD = 0.05  # of the mean error, for a bin whose few errors are all near 0


@dataclass(frozen=True)
class Bounds:
    """All is in the standardised target's units. The model file stores these fields."""

    centres: list[float]  # of bins of the prediction
    spreads: list[float]  # the mean absolute error in each
    errors: list[float]  # truth less prediction, over the spread there; sorted

    @classmethod
    def fit(cls, predicted: Array, true: Array) -> Self:
        errors = true - predicted
        count = int(np.clip(len(errors) // ROWS_PER_BIN, 1, MOST_BINS))
        bins = np.array_split(predicted.argsort(kind="stable"), count)
        least = LEAST_SPREAD * np.abs(errors).mean() or 1.0
        centres = [float(predicted[rows].mean()) for rows in bins]
        spreads = [float(max(np.abs(errors[rows]).mean(), least)) for rows in bins]
        scaled = errors / np.interp(predicted, centres, spreads)
        return cls(centres, spreads, np.sort(scaled).tolist())

    def errors_beyond(self, share: float) -> int:
        """Count the errors on or beyond each bound. With none, there are too few for that share."""
        return math.floor(round((len(self.errors) + 1) * (1 - share) / 2, 9))


def interval(
    bounds: Bounds, target: Mapping[str, Any], outputs: Array, share: float
) -> tuple[Array, Array]:
    """Give the bounds, in the target's own units, that hold that share of new rows' truths."""
    beyond, spread = bounds.errors_beyond(share), np.interp(outputs, bounds.centres, bounds.spreads)
    floor = 0 if target.get("lowest", -1) >= 0 else -np.inf  # as of a price or a count
    lower, upper = (
        np.maximum((outputs + error * spread) * target["scale"] + target["mean"], floor)
        for error in (bounds.errors[beyond - 1], bounds.errors[-beyond])
    )
    return lower, upper

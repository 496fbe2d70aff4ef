"""How sure a difference is: a paired jackknife over test units, and the luck of training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from stages.engine.scores import Ratio
from stages.report.results import Columns

FEWEST_GROUPS = 5
LEVEL = 0.95


class Variance(NamedTuple):
    value: float
    degrees_of_freedom: int


def jackknife(ratio: Ratio, before: Columns, after: Columns) -> Variance | None:
    """Of the metric's difference between two sides. None if too few units count towards it."""
    terms = np.array(  # [side, (numerator, denominator), unit]
        [
            [
                sum(weight * counts[name] for name, weight in part.items())
                for part in (ratio.numerator, ratio.denominator)
            ]
            for counts in (before, after)
        ]
    )
    terms = terms[..., terms.any(axis=(0, 1))]
    groups = terms.shape[-1]
    without_one = terms.sum(axis=-1, keepdims=True) - terms
    if groups < FEWEST_GROUPS or not without_one[:, 1].all():
        return None
    values = without_one[:, 0] / without_one[:, 1]
    return Variance(float((groups - 1) * np.var(values[1] - values[0])), groups - 1)


def half_width(variances: Sequence[Variance]) -> float:
    """Of the interval for a sum of independent errors, by Welch and Satterthwaite."""
    total = sum(part.value for part in variances)
    if not total:
        return 0.0
    freedom = 1 / sum((part.value / total) ** 2 / part.degrees_of_freedom for part in variances)
    return float(stdtrit(freedom, (1 + LEVEL) / 2) * np.sqrt(total))

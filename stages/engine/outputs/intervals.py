"""How sure a difference is: a paired jackknife over test units, and the variance between seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from stages.engine.outputs.reducers import Columns, Reducer, without_each

FEWEST_GROUPS = 5
LEVEL = 0.95
ROUNDING = 1e-6  # of a metric's size: a difference below it is none, however consistent


class Variance(NamedTuple):
    value: float
    degrees_of_freedom: int


def jackknife(reducer: Reducer, before: Columns, after: Columns) -> Variance | None:
    """Estimate the variance of a metric's difference; None if too few units count towards it."""
    values = without_each(reducer, before, after)
    if (groups := values.shape[1]) < FEWEST_GROUPS or not np.isfinite(values).all():
        return None
    return Variance(float((groups - 1) * np.var(values[1] - values[0])), groups - 1)


def half_width(variances: Sequence[Variance]) -> float:
    """Compute half the interval for a sum of independent errors, by Welch and Satterthwaite."""
    total = sum(part.value for part in variances)
    if not total:
        return 0.0
    freedom = 1 / sum((part.value / total) ** 2 / part.degrees_of_freedom for part in variances)
    return float(stdtrit(freedom, (1 + LEVEL) / 2) * np.sqrt(total))

"""How sure a difference is: a jackknife over test units, and the variance between seeds."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from stages.engine.outputs.reducers import Measured

FEWEST_GROUPS = 5
LEVEL = 0.95
ROUNDING = 1e-6  # of a metric's size: a difference below it is none, however consistent


class Variance(NamedTuple):
    value: float
    degrees_of_freedom: int


class Difference(NamedTuple):
    verdict: Literal["better", "worse", "no clear change"]
    interval: tuple[float, float]


def difference(
    before: Measured, after: Measured, paired: bool = True, more: Sequence[Variance] = ()
) -> Difference | None:
    """Judge `after` against `before`; None if one has no value, or too few units count.

    Sides that are `paired` have the same units. `more` are variances beside that of the test data.
    """
    was, now = before.value, after.value
    of_data = [jackknife(before, after)] if paired else [jackknife(before), jackknife(after)]
    if was is None or now is None or not all(of_data):
        return None
    change, reach = now - was, half_width([*filter(None, of_data), *more])
    interval = change - reach, change + reach
    if abs(change) <= max(reach, ROUNDING * abs(was)):
        return Difference("no clear change", interval)
    is_gain = (change > 0) == (after.reducer.better == "higher")
    return Difference("better" if is_gain else "worse", interval)


def jackknife(one: Measured, other: Measured | None = None) -> Variance | None:
    """Estimate the variance of a metric, or of its difference from another on the same units."""
    values, counted = one.without_each()
    if other:
        theirs, also_counted = other.without_each()
        values, counted = values - theirs, counted | also_counted
    values = values[counted]
    if (groups := len(values)) < FEWEST_GROUPS or not np.isfinite(values).all():
        return None
    return Variance(float((groups - 1) * np.var(values)), groups - 1)


def half_width(variances: Sequence[Variance]) -> float:
    """Compute half the interval for a sum of independent errors, by Welch and Satterthwaite."""
    total = sum(part.value for part in variances)
    if not total:
        return 0.0
    freedom = 1 / sum((part.value / total) ** 2 / part.degrees_of_freedom for part in variances)
    return float(stdtrit(freedom, (1 + LEVEL) / 2) * np.sqrt(total))

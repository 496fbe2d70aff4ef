"""How sure a difference is: metrics made anew from units.csv, and a jackknife over its units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from stagewise.core.console import UserError
from stagewise.core.metric_files import FOLD_COLUMN, POSITION, SCHEMA
from stagewise.core.scores import Counts, Ratio, weighted_sum

FEWEST_UNITS = 5
MOST_WIDENING = 4  # for consecutive units: what six need whose neighbours correlate by 0.85
LEVEL = 0.95
ROUNDING = 1e-6  # of a metric's size: a difference below it is none, however consistent

Columns = Mapping[str, NDArray[np.float64]]


@dataclass(frozen=True)
class LeftOut:
    """A metric whose value is given, with a column of what it would be without each unit."""

    column: str
    better: Literal["higher", "lower"]
    value: float = field(compare=False)

    def of(self, _totals: Counts) -> float:
        return self.value


Reducer = Ratio | LeftOut


def read_reducer(entry: Mapping[str, Any]) -> Reducer:
    if entry["better"] not in ("higher", "lower"):
        raise ValueError
    if entry["reducer"] == "left_out":
        return LeftOut(entry["column"], entry["better"], float(entry["value"]))
    if entry["reducer"] != "ratio":
        raise UserError(f"{SCHEMA}: the reducer {entry['reducer']!r} is unknown; upgrade stagewise")
    above, below = (
        {name: float(weight) for name, weight in entry[part].items()}
        for part in ("numerator", "denominator")
    )
    return Ratio(above, below, entry["better"])


def columns_of(reducer: Reducer) -> list[str]:
    if isinstance(reducer, LeftOut):
        return [reducer.column]
    return [*reducer.numerator, *reducer.denominator]


@dataclass(frozen=True)
class Measured:
    """A metric on some test units. With `replicates`, it is the mean over several seeds' runs."""

    reducer: Reducer
    counts: Columns
    replicates: Sequence["Measured"] = ()

    @property
    def value(self) -> float | None:
        if self.replicates:
            values = [run.value for run in self.replicates]
            return None if None in values else float(np.mean(np.array(values)))
        return self.reducer.of({name: self.counts[name].sum() for name in columns_of(self.reducer)})

    def without_each(self) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Compute the metric without each unit, and mark the units that count towards it."""
        if self.replicates:
            values, counted = zip(*(run.without_each() for run in self.replicates), strict=True)
            return np.mean(values, axis=0), np.any(counted, axis=0)
        if isinstance(self.reducer, LeftOut):
            left_out = self.counts[self.reducer.column]
            return left_out, np.ones(len(left_out), bool)
        parts = self.reducer.numerator, self.reducer.denominator
        terms = np.array([weighted_sum(part, self.counts) for part in parts])
        above, below = terms.sum(axis=1, keepdims=True) - terms
        with np.errstate(divide="ignore", invalid="ignore"):
            return above / below, np.asarray(terms.any(axis=0))


class Variance(NamedTuple):
    value: float
    degrees_of_freedom: float


class Gain(NamedTuple):
    """By how much a metric is better. A loss is negative, whichever way the metric points."""

    value: float
    reach: float | None  # half its 95% interval; None if too few units count

    @property
    def is_clear(self) -> bool:
        return self.reach is not None and abs(self.value) > self.reach


def gain(
    before: Measured, after: Measured, paired: bool = True, more: Sequence[Variance] = ()
) -> Gain | None:
    """Measure `after` against `before`; None if one has no value.

    Sides that are `paired` have the same units. `more` are variances beside that of the test data.
    """
    was, now = before.value, after.value
    if was is None or now is None:
        return None
    change = 0.0 if abs(now - was) <= ROUNDING * abs(was) else now - was
    of_data = [jackknife(before, after)] if paired else [jackknife(before), jackknife(after)]
    reach = half_width([*filter(None, of_data), *more]) if all(of_data) else None
    return Gain(change if after.reducer.better == "higher" else -change, reach)


def jackknife(one: Measured, other: Measured | None = None) -> Variance | None:
    """Estimate the variance of a metric, or of its difference from another on the same units."""
    values, counted = one.without_each()
    if other:
        others, also_counted = other.without_each()
        values, counted = values - others, counted | also_counted
    values = values[counted]
    if (units := len(values)) < FEWEST_UNITS or not np.isfinite(values).all():
        return None
    # Each unit's share in the metric's error.
    errors = (values.mean() - values) * (units - 1) / units
    variance, layout = _by_cluster(errors, np.arange(units)), (other or one).counts
    if FOLD_COLUMN in layout and np.ptp(layout[FOLD_COLUMN][counted]):
        by_fold = _by_cluster(errors, layout[FOLD_COLUMN][counted])
        of_training = by_fold._replace(value=max(by_fold.value - variance.value, 0))
        variance = _sum([variance, of_training])
    if POSITION in (layout := {**one.counts, **layout}):
        by_waves = _by_slow_waves(errors[layout[POSITION][counted].argsort()])
        widest = variance._replace(value=variance.value * MOST_WIDENING**2)
        variance = sorted([variance, by_waves, widest], key=lambda each: half_width([each]))[1]
    return variance


def _by_cluster(errors: NDArray[np.float64], clusters: NDArray[Any]) -> Variance:
    """Take only the clusters for independent, as the units of one fold share a training's luck."""
    sums = np.bincount(np.unique(clusters, return_inverse=True)[1], errors)
    return Variance(float(np.square(sums).sum() * len(sums) / (len(sums) - 1)), len(sums) - 1)


def _by_slow_waves(errors: NDArray[np.float64]) -> Variance:
    """Allow for neighbours being alike, by the equal-weighted cosine estimator.

    The variance of a mean is the power of the slowest waves along the units. The number of waves
    is the rule of Lazarus, Lewis, Stock and Watson (2018).
    """
    waves = max(1, int(0.4 * len(errors) ** (2 / 3)))
    angles = np.pi * (np.arange(len(errors)) + 0.5) / len(errors)
    amplitudes = np.sqrt(2) * np.cos(np.outer(np.arange(1, waves + 1), angles)) @ errors
    return Variance(float(np.square(amplitudes).mean()), waves)


def _sum(variances: Sequence[Variance]) -> Variance:
    """Add independent errors, with the degrees of freedom of Welch and Satterthwaite."""
    if not (total := sum(part.value for part in variances)):
        return Variance(0.0, 1)
    freedom = 1 / sum((part.value / total) ** 2 / part.degrees_of_freedom for part in variances)
    return Variance(total, freedom)


def half_width(variances: Sequence[Variance]) -> float:
    """Compute half the interval for a sum of independent errors."""
    total = _sum(variances)
    return float(stdtrit(total.degrees_of_freedom, (1 + LEVEL) / 2) * np.sqrt(total.value))

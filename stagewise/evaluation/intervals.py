"""How sure a difference is: metrics made anew from units.csv, and a jackknife over its units."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from stagewise.core.console import UserError, counted
from stagewise.core.metric_files import RIVAL, SCHEMA
from stagewise.core.scores import Counts, Ratio, weighted_sum

FEWEST_GROUPS = 5
LEVEL = 0.95
ROUNDING = 1e-6  # of a metric's size: a difference below it is none, however consistent
PLACES = {"better": "ahead of", "no clear change": "level with", "worse": "behind"}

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
    """A metric on some test units."""

    reducer: Reducer
    counts: Columns

    @property
    def value(self) -> float | None:
        return self.reducer.of({name: self.counts[name].sum() for name in columns_of(self.reducer)})

    def without_each(self) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Compute the metric without each unit, and mark the units that count towards it."""
        if isinstance(self.reducer, LeftOut):
            values = self.counts[self.reducer.column]
            return values, np.ones(len(values), bool)
        parts = self.reducer.numerator, self.reducer.denominator
        terms = np.array([weighted_sum(part, self.counts) for part in parts])
        above, below = terms.sum(axis=1, keepdims=True) - terms
        with np.errstate(divide="ignore", invalid="ignore"):
            return above / below, np.asarray(terms.any(axis=0))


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
        others, also_counted = other.without_each()
        values, counted = values - others, counted | also_counted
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


def standing(
    main: str, metrics: Mapping[str, Reducer], counts: Columns, quote: Callable[[str], str] = str
) -> str | None:
    """Judge by the paired interval over the test units; None if the rival has no such metric."""
    if RIVAL + main not in metrics:
        return None
    model, rival = (Measured(metrics[name], counts) for name in (main, RIVAL + main))
    if model.value is None or rival.value is None:
        return f"cannot tell the model from its rival: {quote(main)} has nothing to count"
    figures = f"on {quote(main)}: {_figure(model.value)} against {_figure(rival.value)}"
    if not (lead := difference(rival, model)):
        units = counted(len(next(iter(counts.values()))), "test unit")
        lack = f"{units}, and an interval needs {FEWEST_GROUPS} that count"
        return f"cannot tell the model from its rival {figures}, from {lack}"
    place = PLACES[lead.verdict]
    interval = " to ".join(_figure(end, "+", 2) for end in lead.interval)
    return f"the model is {place} its rival {figures} (95% interval of the difference: {interval})"


def _figure(value: float, sign: str = "", digits: int = 4) -> str:
    """Round to some digits, but write 46,170 and not 4.617e+04."""
    return f"{float(f'{value:.{digits}g}'):{sign}z,.12g}"

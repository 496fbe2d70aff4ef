"""Metrics as schema.json describes them, to be made anew from the columns of units.csv."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stages.console import UserError
from stages.engine.outputs.metric_files import SCHEMA
from stages.engine.scores import Counts, Ratio, weighted_sum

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
        terms = np.array([weighted_sum(it, self.counts) for it in parts])
        above, below = terms.sum(axis=1, keepdims=True) - terms
        with np.errstate(divide="ignore", invalid="ignore"):
            return above / below, np.asarray(terms.any(axis=0))

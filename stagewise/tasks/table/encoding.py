"""How columns become the model's inputs. The encoding is fitted on train, and saved with it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stagewise.tasks.table.cells import (
    FIRST_YEAR,
    NO_VALUE,
    STYLES,
    Missing,
    days_of_numbers,
    label,
    labels,
    parse,
    present,
)
from stagewise.tasks.table.rows import CYCLES, Kind
from stagewise.tasks.table.text import TextModel

LINEAR_WITHIN = 5  # standard deviations; further out, a value counts by its logarithm
CORE = 0.01, 0.99  # the quantiles that a scale is measured between
FAR = 0.5  # of the width of train's range: a value so far beyond it is outside
MISSING_MARKS = frozenset(map(label, NO_VALUE)) - {""}


@dataclass(frozen=True)
class Column:
    """How one column is read and encoded. The manifest and the model file store these fields."""

    name: str
    kind: Kind
    style: str = ""  # for the cells that read in two ways, if training showed one
    # Coded from 1, and any other as 0. They are in lower case, unless only case tells two apart.
    categories: list[str] = field(default_factory=list)
    centre: float = 0.0  # which also stands in for a missing value
    scale: float = 1.0
    has_gaps: bool = False  # then another input says which values were missing
    novelty: float = 0.0  # the share of new rows that is expected to have an unseen category
    has_thousands: bool = False  # whether training separated them, by a comma or a point
    sign: str | None = None  # of currency or percent, or "" for none, if training kept to one
    first_year: int = FIRST_YEAR  # of the hundred that two digits stand for
    clock: str = ""  # how a number gives a date
    gap_share: float | None = None  # of train's rows, that had no value
    limits: list[float] = field(default_factory=list)  # train's lowest and highest number or day
    is_time: bool = False  # then later values than those of train are to be expected
    text: dict[str, Any] = field(default_factory=dict)  # the fields of a `TextModel`

    def missing(self, also: Collection[str]) -> Missing:
        """Say what is missing in new rows. NA is a value wherever it was one in training."""
        return Missing(also, MISSING_MARKS.intersection(map(str.casefold, self.categories)))

    def parse(self, cells: pd.Series, style: str) -> pd.Series:
        """Read filled cells in one style, as numbers or as days."""
        values = parse(cells, self.kind, style or STYLES[self.kind][0], self.first_year)
        if not self.clock:
            return values
        return days_of_numbers(parse(cells, "number", "point"), self.clock).fillna(values)

    def values(self, cells: pd.Series, missing: Missing) -> pd.Series:
        """Read cells as numbers with NaN for a missing one, or else with an empty text for that."""
        filled = present(cells, self.kind, missing)
        if self.kind == "category":
            values, gap = labels(filled, self.categories), ""
        elif self.kind == "text":
            values, gap = filled, ""
        else:
            values, gap = self.parse(filled, self.style), None
            for style in STYLES[self.kind]:  # a cell that only one style reads is in no doubt
                if values.hasnans:
                    values = values.fillna(self.parse(filled[values.isna()], style))
        return values if filled is cells else values.reindex(cells.index, fill_value=gap)

    def codes(self, values: pd.Series) -> NDArray[np.int64]:
        """Number the known categories from 1, and give any other 0."""
        known = pa.array(self.categories, pa.large_string())
        return np.asarray(pc.index_in(pa.array(values.array), known).fill_null(-1)) + 1

    def inputs(self, values: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        """Turn numbers or days into the column's inputs, of which each is an array [row]."""
        scaled = (values - self.centre) / self.scale
        inner = scaled.clip(-LINEAR_WITHIN, LINEAR_WITHIN)
        inputs = [inner + np.arcsinh(scaled - inner)]
        if self.has_gaps:
            inputs.append(np.isnan(values))
        if self.kind == "date":
            for days in CYCLES:
                angle = 2 * np.pi * (values / days % 1)
                inputs += [np.sin(angle), np.cos(angle)]
        return [np.where(np.isnan(numbers), 0, numbers) for numbers in inputs]

    def text_inputs(self, texts: pd.Series) -> list[NDArray[np.float64]]:
        scores = self._text_model.scores(texts.tolist()) / self.scale
        return [*scores.T, *([(texts == "").to_numpy(float)] if self.has_gaps else [])]

    @cached_property
    def _text_model(self) -> TextModel:
        return TextModel(**self.text)

    def is_outside(self, values: pd.Series) -> NDArray[np.bool_]:
        """Mark the values that are far from all of train. An older model knows no limits."""
        if not self.limits:
            return np.zeros(len(values), bool)
        low, high = self.limits
        margin = FAR * ((high - low) or abs(high) or 1)
        return ((values < low - margin) | (values > high + margin)).to_numpy()


def are_gaps(values: pd.Series) -> pd.Series:
    """Mark what `Column.values` found missing."""
    return values.isna() if values.dtype == float else values == ""


def fit_categories(column: Column, train: pd.Series, most: int) -> Column | None:
    """Give a column the commonest categories of train, or return None if train has only one."""
    counts = pa.array(train.array).value_counts()
    if len(counts) < 2:
        return None
    order = pc.sort_indices(counts, [("counts", "descending"), ("values", "ascending")])
    categories = counts.field("values").take(order)[:most].to_pylist()
    sizes = np.asarray(counts.field("counts").take(order))
    # Good and Turing's estimate: a new row is as often unseen as a row of train is alone.
    alone = (sizes[:most] == 1).sum() + sizes[most:].sum()
    return replace(column, categories=categories, novelty=float(alone / len(train)))


def fit_scale(column: Column, train: pd.Series) -> Column | None:
    """Give a column the centre and scale of train, or return None if train has only one value."""
    values = train.to_numpy()
    known = values[~np.isnan(values)]
    has_gaps = len(known) < len(values)
    if not len(known) or not (has_gaps or np.ptp(known)):
        return None
    # A stray 99999 must not squeeze all other values together.
    core = known.clip(*np.quantile(known, CORE, method="nearest"))
    if not np.ptp(core):
        core = known
    scale = float(core.std()) or 1.0
    limits = [float(known.min()), float(known.max())]
    return replace(column, centre=float(core.mean()), scale=scale, has_gaps=has_gaps, limits=limits)


def encode(
    chunk: Mapping[str, pd.Series], columns: Sequence[Column], missing: Collection[str]
) -> NDArray[np.float32]:
    """Encode rows as [row, input]: all the numbers, and then the code of each category."""
    return encode_values(read_values(chunk, columns, missing), columns)


def read_values(
    chunk: Mapping[str, pd.Series], columns: Sequence[Column], missing: Collection[str]
) -> dict[str, pd.Series]:
    return {each.name: each.values(chunk[each.name], each.missing(missing)) for each in columns}


def encode_values(
    by_name: Mapping[str, pd.Series], columns: Sequence[Column]
) -> NDArray[np.float32]:
    numbers, codes = [], []
    for column in columns:
        values = by_name[column.name]
        if column.kind == "category":
            codes.append(column.codes(values))
        elif column.kind == "text":
            numbers += column.text_inputs(values)
        else:
            numbers += column.inputs(values.to_numpy())
    return np.column_stack([*numbers, *codes]).astype(np.float32)

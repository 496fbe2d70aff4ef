"""How columns become the model's inputs. It is fitted on train, and kept with it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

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
from stagewise.tasks.table.rows import CYCLES, Kind, input_count

LINEAR_WITHIN = 5  # standard deviations; further out, a value counts by its logarithm
CORE = 0.01, 0.99  # the quantiles that a scale is measured between
MARKS = frozenset(map(label, NO_VALUE)) - {""}


@dataclass(frozen=True)
class Column:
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

    @property
    def numbers(self) -> int:
        """How many numbers the column gives the model."""
        return 0 if self.kind == "category" else input_count(self.kind, self.has_gaps)

    def missing(self, also: Collection[str]) -> Missing:
        """NA is a value wherever it was one in training, whatever the kind of file."""
        return Missing(also, MARKS.intersection(map(str.casefold, self.categories)))

    def parse(self, cells: pd.Series, style: str) -> pd.Series:
        """Read filled cells in one style, as numbers or as days."""
        values = parse(cells, self.kind, style or STYLES[self.kind][0], self.first_year)
        if not self.clock:
            return values
        return days_of_numbers(parse(cells, "number", "point"), self.clock).fillna(values)

    def values(self, cells: pd.Series, missing: Missing) -> pd.Series:
        """Read cells as numbers with NaN for a missing one, or as categories with an empty text."""
        filled = present(cells, self.kind, missing)
        if self.kind == "category":
            values, gap = labels(filled, self.categories), ""
        else:
            values, gap = self.parse(filled, self.style), None
            for style in STYLES[self.kind]:  # a cell that only one style reads is in no doubt
                if values.hasnans:
                    values = values.fillna(self.parse(filled[values.isna()], style))
        return values if filled is cells else values.reindex(cells.index, fill_value=gap)

    def codes(self, values: pd.Series) -> NDArray[np.int64]:
        known = pa.array(self.categories, pa.large_string())
        return np.asarray(pc.index_in(pa.array(values.array), known).fill_null(-1)) + 1

    def inputs(self, values: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        scaled = (values - self.centre) / self.scale
        inner = scaled.clip(-LINEAR_WITHIN, LINEAR_WITHIN)
        inputs = [inner + np.arcsinh(scaled - inner), *[np.isnan(values)] * self.has_gaps]
        for days in CYCLES if self.kind == "date" else ():
            inputs += [wave(2 * np.pi * (values / days % 1)) for wave in (np.sin, np.cos)]
        return [np.where(np.isnan(it), 0, it) for it in inputs]


def fitted(column: Column, train: pd.Series, max_categories: int) -> Column | None:
    """Fit a column to its values in train, or return None if those are all the same."""
    if column.kind == "category":
        counts = pa.array(train.array).value_counts()
        order = pc.sort_indices(counts, [("counts", "descending"), ("values", "ascending")])
        ranked = counts.field("values").take(order)
        kept = ranked[:max_categories].to_pylist()
        # Good and Turing's estimate: a new row is as often unseen as a row of train is alone.
        sizes = np.asarray(counts.field("counts").take(order))
        alone = (sizes[:max_categories] == 1).sum() + sizes[max_categories:].sum()
        novelty = float(alone / len(train))
        return replace(column, categories=kept, novelty=novelty) if len(ranked) > 1 else None
    known = train.to_numpy()[~np.isnan(train.to_numpy())]
    has_gaps = len(known) < len(train)
    if not len(known) or not (has_gaps or np.ptp(known)):
        return None
    # A stray 99999 must not squeeze all other values together.
    core = known.clip(*np.quantile(known, CORE, method="nearest"))
    core = core if np.ptp(core) else known
    centre, scale = float(core.mean()), float(core.std()) or 1.0
    return replace(column, centre=centre, scale=scale, has_gaps=has_gaps)


def encode(
    chunk: Mapping[str, pd.Series], columns: Sequence[Column], missing: Collection[str]
) -> NDArray[np.float32]:
    """Encode rows as [row, input]: all the numbers, and then the code of each category."""
    numbers, codes = [], []
    for column in columns:
        values = column.values(chunk[column.name], column.missing(missing))
        if column.kind == "category":
            codes.append(column.codes(values))
        else:
            numbers += column.inputs(values.to_numpy())
    return np.column_stack([*numbers, *codes]).astype(np.float32)

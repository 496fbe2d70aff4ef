"""How columns become the model's inputs. It is fitted on train, and kept with it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stages.table.dataset.cells import NO_VALUE, STYLES, Missing, label, labels, parse, present
from stages.table.dataset.rows import CYCLES, Kind, input_count

LINEAR_WITHIN = 5  # standard deviations; further out, a value counts by its logarithm
CORE = 0.01, 0.99  # the quantiles that a scale is measured between
MARKS = frozenset(map(label, NO_VALUE)) - {""}


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    style: str = ""
    categories: list[str] = field(default_factory=list)  # coded from 1, and any other as 0
    centre: float = 0.0  # which also stands in for a missing value
    scale: float = 1.0
    has_gaps: bool = False  # then another input says which values were missing

    @property
    def numbers(self) -> int:
        """How many numbers the column gives the model."""
        return 0 if self.kind == "category" else input_count(self.kind, self.has_gaps)

    def values(self, cells: pd.Series, missing: Missing) -> pd.Series:
        """Read cells as numbers with NaN for a missing one, or as categories with an empty text."""
        filled = present(cells, self.kind, missing)
        if self.kind == "category":
            values, gap = labels(filled), ""
        else:
            values, gap = parse(filled, self.kind, self.style or STYLES[self.kind][0]), None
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
        return Column(column.name, "category", categories=kept) if len(ranked) > 1 else None
    known = train.to_numpy()[~np.isnan(train.to_numpy())]
    has_gaps = len(known) < len(train)
    if not len(known) or not (has_gaps or np.ptp(known)):
        return None
    # A stray 99999 must not squeeze all other values together.
    core = known.clip(*np.quantile(known, CORE, method="nearest"))
    core = core if np.ptp(core) else known
    centre, scale = float(core.mean()), float(core.std()) or 1.0
    return Column(column.name, column.kind, column.style, [], centre, scale, has_gaps)


def encode(
    chunk: Mapping[str, pd.Series], columns: Sequence[Column], missing: Collection[str]
) -> NDArray[np.float32]:
    """Encode rows as [row, input]: all the numbers, and then the code of each category."""
    numbers, codes = [], []
    for column in columns:
        # NA is a value wherever it was one in training, whatever the kind of file.
        spared = MARKS.intersection(column.categories)
        values = column.values(chunk[column.name], Missing(missing, spared))
        if column.kind == "category":
            codes.append(column.codes(values))
        else:
            numbers += column.inputs(values.to_numpy())
    return np.column_stack([*numbers, *codes]).astype(np.float32)

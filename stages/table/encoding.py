"""How each column becomes the model's input: fitted on train, and kept in the model file."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stages.table.cells import STYLES, labels, parse, present
from stages.table.source import Kind

CYCLES = (365.2425, 7.0, 1.0)  # in days
LINEAR_WITHIN = 5  # standard deviations; further out, a value counts by its logarithm
CORE = 0.01, 0.99  # the quantiles that a scale is measured between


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
        """How many it gives the model."""
        cycles = 2 * len(CYCLES) if self.kind == "date" else 0
        return 0 if self.kind == "category" else 1 + self.has_gaps + cycles

    def values(self, cells: pd.Series, missing: Collection[str]) -> pd.Series:
        """Numbers with NaN for a missing one, or categories with the empty text."""
        filled = present(cells, self.kind, missing)
        if self.kind == "category":
            return labels(filled).reindex(cells.index, fill_value="")
        return parse(filled, self.kind, self.style or STYLES[self.kind][0]).reindex(cells.index)

    def codes(self, values: pd.Series) -> NDArray[np.int64]:
        return pd.Index(self.categories, dtype="str").get_indexer(values) + 1

    def inputs(self, values: pd.Series) -> list[pd.Series]:
        scaled = (values - self.centre) / self.scale
        inner = scaled.clip(-LINEAR_WITHIN, LINEAR_WITHIN)
        inputs = [inner + np.arcsinh(scaled - inner), *[values.isna()] * self.has_gaps]
        for days in CYCLES if self.kind == "date" else ():
            inputs += [wave(2 * np.pi * (values / days % 1)) for wave in (np.sin, np.cos)]
        return [it.fillna(0) for it in inputs]


def fitted(column: Column, train: pd.Series, max_categories: int) -> Column | None:
    """To its values in train, or None if those are all the same."""
    if train.nunique(dropna=False) < 2:
        return None
    if column.kind == "category":
        counts = train.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        return Column(column.name, "category", categories=counts.index[:max_categories].tolist())
    # A stray 99999 must not squeeze all other values together.
    core = train.clip(*train.quantile(CORE, interpolation="nearest"))
    core = core if core.nunique() > 1 else train
    centre, scale = float(core.mean()), float(core.std(ddof=0)) or 1.0
    return Column(column.name, column.kind, column.style, [], centre, scale, bool(train.hasnans))


def encode(
    chunk: pd.DataFrame, columns: Sequence[Column], missing: Collection[str]
) -> NDArray[np.float32]:
    """[row, input]: all the numbers, and then the code of each category."""
    numbers, codes = [], []
    for column in columns:
        values = column.values(chunk[column.name], missing)
        if column.kind == "category":
            codes.append(column.codes(values))
        else:
            numbers += column.inputs(values)
    return np.column_stack([*numbers, *codes]).astype(np.float32)

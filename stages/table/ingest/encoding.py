"""How columns become the model's inputs and answers. It is fitted on train, and kept with it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stages.console import UserError, counted, listed, say, warn
from stages.formats.files.names import natural_key
from stages.table.ingest.cells import STYLES, labels, parse, present
from stages.table.ingest.options import Kind

CYCLES = (365.2425, 7.0, 1.0)  # in days
LINEAR_WITHIN = 5  # standard deviations; further out, a value counts by its logarithm
CORE = 0.01, 0.99  # the quantiles that a scale is measured between
MOST_CLASSES = 1000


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
        cycles = 2 * len(CYCLES) if self.kind == "date" else 0
        return 0 if self.kind == "category" else 1 + self.has_gaps + cycles

    def values(self, cells: pd.Series, missing: Collection[str]) -> pd.Series:
        """Read cells as numbers with NaN for a missing one, or as categories with an empty text."""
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
    """Fit a column to its values in train, or return None if those are all the same."""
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
    """Encode rows as [row, input]: all the numbers, and then the code of each category."""
    numbers, codes = [], []
    for column in columns:
        values = column.values(chunk[column.name], missing)
        if column.kind == "category":
            codes.append(column.codes(values))
        else:
            numbers += column.inputs(values)
    return np.column_stack([*numbers, *codes]).astype(np.float32)


def fit_target(
    where: object, cells: pd.Series, values: pd.Series, train: NDArray[np.bool_]
) -> tuple[dict[str, Any], NDArray[Any]]:
    """Describe the target for the model file, and give each row's class or scaled value."""
    name = str(cells.name)
    if values[train].nunique() < 2:
        raise UserError(f"{where}: {name} is the same in all of train; there is nothing to learn")
    if values.dtype == float:
        mean, scale = float(values[train].mean()), float(values[train].std(ddof=0))
        return {"name": name, "mean": mean, "scale": scale}, ((values - mean) / scale).to_numpy()

    keys = sorted(values.unique(), key=natural_key)
    codes = pd.Index(keys).get_indexer(values)
    if len(keys) > min(MOST_CLASSES, max(len(values) / 2, 2)):
        raise UserError(
            f"{where}: {name} has {counted(len(keys), 'different value')} in {len(values):,} rows, "
            f"such as {listed(map(repr, keys[:3]))}: too many for classes. If it is a number, say "
            "so in convert.types"
        )
    # Each class goes by its most common spelling.
    classes = cells.groupby(codes).agg(lambda own: own.mode().iloc[0]).tolist()
    counts = np.bincount(codes[train], minlength=len(keys))
    if absent := [classes[code] for code in np.flatnonzero(counts == 0)]:
        warn(f"{where}: train has no row whose {name} is {listed(absent)}")
    sizes = (f"{label} ({count:,})" for label, count in zip(classes, counts, strict=True))
    say(f"convert: {len(classes):,} classes, with their rows in train: {listed(sizes, 12)}")
    shares = np.maximum(counts, 0.5) / np.maximum(counts, 0.5).sum()  # for a finite log loss
    return {"name": name, "classes": classes, "shares": shares.tolist()}, codes

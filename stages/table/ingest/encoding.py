"""How columns become the model's inputs and answers. It is fitted on train, and kept with it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stages.console import UserError, counted, listed, say, warn
from stages.formats.files.names import natural_key
from stages.table.dataset.rows import CYCLES, input_count
from stages.table.ingest.cells import NO_VALUE, STYLES, Missing, label, labels, parse, present
from stages.table.ingest.options import Kind
from stages.table.ingest.table import Table

LINEAR_WITHIN = 5  # standard deviations; further out, a value counts by its logarithm
CORE = 0.01, 0.99  # the quantiles that a scale is measured between
MOST_CLASSES = 1000
MARKS = frozenset(map(label, NO_VALUE)) - {""}
FARTHEST = 1e18  # standard deviations, whose square float32 still holds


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


def fit_target(
    table: Table,
    cells: pd.Series,
    values: pd.Series,
    train: NDArray[np.bool_],
    positive: str | None,
) -> tuple[dict[str, Any], NDArray[Any]]:
    """Describe the target for the model file, and give each row's class or scaled value."""
    name, where = str(cells.name), table.path
    if values[train].nunique() < 2:
        raise UserError(f"{where}: {name} is the same in all of train; there is nothing to learn")
    if positive is not None and (values.dtype == float or values.nunique() != 2):
        raise UserError(f"params.yaml: convert.positive needs two classes, which {name} has not")
    if values.dtype == float:
        with np.errstate(over="ignore"):
            mean, scale = float(values[train].mean()), float(values[train].std(ddof=0))
            scaled = (values - mean) / scale
        if not np.isfinite(scale) or scaled.abs().max() > FARTHEST:
            row = values.abs().idxmax()
            raise UserError(
                f"{table.where(row)}: {name} is {cells[row]}, so far from the rest that the loss "
                "would not be finite; mend it, or list it in convert.missing"
            )
        return {"name": name, "mean": mean, "scale": scale}, scaled.to_numpy()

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
    target: dict[str, Any] = {"name": name, "classes": classes, "shares": shares.tolist()}
    if len(keys) == 2:
        target["positive"] = int(counts[1] <= counts[0])
        if positive is not None:
            if (key := label(positive)) not in keys:
                known = " or ".join(classes)
                raise UserError(
                    f"params.yaml: convert.positive cannot be {positive!r}: give {known}"
                )
            target["positive"] = keys.index(key)
    return target, codes

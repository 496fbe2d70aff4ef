"""The model's inputs, fitted to train."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.console import UserError, counted, listed, progress, say
from stagewise.core.splits import percent
from stagewise.tasks.table.dataset.cells import spelling
from stagewise.tasks.table.dataset.dates import short_years
from stagewise.tasks.table.dataset.encoding import Column, fitted
from stagewise.tasks.table.ingest.columns import Columns


def fit_features(columns: Columns, train: NDArray[np.bool_]) -> list[Column]:
    """Fit the encoding of each column to train, and print the type of every column."""
    features, lines, kinds = [], [], columns.kinds
    width, most = min(max(map(len, kinds)), 40), columns.settings.max_categories
    for name in progress(columns.table.columns, "columns", len(kinds), "column"):
        kind, remarks = kinds[name], [columns.reasons[name]]
        if name == columns.target:
            remarks.insert(0, f"the target, to {'regress' if kind == 'number' else 'classify'}")
            if kind == "category":
                remarks.append(_merged(columns.table[name], columns.values(name)))
        elif kind != "ignored":
            values = columns.values(name)
            if column := fitted(columns.unfitted(name), values[train], most):
                features.append(column)
                remarks += _remarks(columns, column, values, train)
            else:
                kind, remarks = "ignored", ["the same in all of train"]
        lines.append(f"  {name:{width}}  {kind:8}  {'; '.join(filter(None, remarks))}")
    say("\n".join(line.rstrip() for line in lines))
    if not features:
        raise UserError(f"{columns.table.path}: no column is left to learn from; see convert.types")
    return features


def _remarks(
    columns: Columns, column: Column, values: pd.Series, train: NDArray[np.bool_]
) -> list[str]:
    """Say how a column was read, wherever that could have been done in another way."""
    cells, remarks = columns.table[column.name], []
    if column.kind == "category":
        kept, distinct = len(column.categories), values[train].nunique()
        remarks += [counted(distinct, "value"), _merged(cells, values)]
        if kept < distinct:
            lost = percent(float((column.codes(values) == 0).mean()))
            remarks.append(
                f"convert.max_categories keeps {kept:,}, so {lost} of the rows have none"
            )
    elif column.kind == "date":
        remarks += [column.clock or column.style.replace("_", " ")]
        if len(short_years(cells)):
            remarks.append(f"two-digit years are {column.first_year} to {column.first_year + 99}")
    gaps = int((values.array == "").sum() if column.categories else values.isna().sum())
    return [*remarks, f"{gaps:,} missing" if gaps else ""]


def _merged(cells: pd.Series, values: pd.Series) -> str:
    """Name the spellings that are read as a commoner one."""
    commonest: dict[str, str] = {}
    merged = {}
    for text, value in pd.DataFrame({"text": cells, "value": values}).value_counts().index:
        spelled = spelling(text)
        if value and commonest.setdefault(value, spelled) != spelled:
            merged[spelled] = f"{spelled!r} is {commonest[value]!r}"
    return listed(merged.values(), 2)

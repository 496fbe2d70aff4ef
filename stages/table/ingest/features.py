"""The model's inputs, fitted to train."""

import numpy as np
from numpy.typing import NDArray

from stages.console import UserError, counted, progress, say, warn
from stages.engine.splits import percent
from stages.table.dataset.encoding import Column, fitted
from stages.table.ingest.columns import Columns


def fit_features(columns: Columns, train: NDArray[np.bool_]) -> list[Column]:
    """Fit the encoding of each column to train, and print the type of every column."""
    features, lines, cuts, kinds = [], [], [], columns.kinds
    width, most = min(max(map(len, kinds)), 40), columns.settings.max_categories
    for name in progress(columns.table.columns, "columns", len(kinds), "column"):
        kind, remarks = kinds[name], [columns.reasons[name]]
        if name == columns.target:
            remarks.insert(0, f"the target, to {'regress' if kind == 'number' else 'classify'}")
        elif kind != "ignored":
            values = columns.values(name)
            if column := fitted(columns.unfitted(name), values[train], most):
                features.append(column)
                if column.categories:
                    remarks.append(counted(len(column.categories), "value"))
                if len(column.categories) == most < (distinct := values[train].nunique()):
                    lost = percent(float((column.codes(values) == 0).mean()))
                    cuts.append(
                        f"{name} keeps its {most:,} most frequent of {distinct:,} values, so it "
                        f"says nothing in {lost} of the rows; raise convert.max_categories for more"
                    )
                gaps = int((values.array == "").sum() if column.categories else values.isna().sum())
                remarks.append(f"{gaps:,} missing" if gaps else "")
            else:
                kind, remarks = "ignored", ["the same in all of train"]
        lines.append(f"  {name:{width}}  {kind:8}  {'; '.join(filter(None, remarks))}")
    say("\n".join(line.rstrip() for line in lines))
    for cut in cuts:
        warn(cut)
    if not features:
        raise UserError(f"{columns.table.path}: no column is left to learn from; see convert.types")
    return features

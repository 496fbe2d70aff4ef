"""The column to predict, as classes or as a scaled number."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.console import UserError, counted, listed, say
from stagewise.io.paths import natural_key
from stagewise.tasks.table.dataset.cells import labels
from stagewise.tasks.table.ingest.table import Table

MOST_CLASSES = 1000
FARTHEST = 1e18  # standard deviations, whose square float32 still holds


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
    sizes = (f"{label} ({count:,})" for label, count in zip(classes, counts, strict=True))
    say(f"convert: {len(classes):,} classes, with their rows in train: {listed(sizes, 12)}")
    if absent := [classes[code] for code in np.flatnonzero(counts == 0)]:
        say(f"convert: train has no row of {listed(absent)}, which the model cannot learn")
    shares = np.maximum(counts, 0.5) / np.maximum(counts, 0.5).sum()  # for a finite log loss
    target: dict[str, Any] = {"name": name, "classes": classes, "shares": shares.tolist()}
    if len(keys) == 2:
        target["positive"] = int(counts[1] <= counts[0])
        if positive is not None:
            if (key := labels(pd.Series([positive], dtype="str"), keys)[0]) not in keys:
                known = " or ".join(classes)
                raise UserError(
                    f"params.yaml: convert.positive cannot be {positive!r}: give {known}"
                )
            target["positive"] = keys.index(key)
    return target, codes

"""The column to predict, as classes or as a scaled number."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stages.console import UserError, counted, in_natural_order, listed, say, warn

MOST_CLASSES = 1000


def fit_target(
    where: object, cells: pd.Series, values: pd.Series, train: NDArray[np.bool_]
) -> tuple[dict[str, Any], NDArray[Any]]:
    """Its description for the model file, and each row's class or scaled value."""
    name = str(cells.name)
    if values[train].nunique() < 2:
        raise UserError(
            f"{where}: {name} is the same in all of train, so there is nothing to learn"
        )
    if values.dtype == float:
        mean, scale = float(values[train].mean()), float(values[train].std(ddof=0))
        return {"name": name, "mean": mean, "scale": scale}, ((values - mean) / scale).to_numpy()

    keys = sorted(values.unique(), key=in_natural_order)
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

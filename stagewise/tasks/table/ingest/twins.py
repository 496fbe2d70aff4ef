"""Rows with the same inputs, and whether chance explains them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.splits import TEST, TRAIN, VALID, Sides, Twins
from stagewise.tasks.table.ingest.columns import Columns

MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Repeats:
    sets: NDArray[np.int64]  # a number for each row, which those with the same inputs share
    by_chance: bool  # whether independent columns would repeat nearly as many

    def twins(self, sides: Sides) -> Twins:
        has_twin = np.isin(self.sets, self.sets[sides == TRAIN])
        valid, test = (float(has_twin[sides == side].mean()) for side in (VALID, TEST))
        return Twins(valid, test, self.by_chance and bool(valid or test))


def input_names(columns: Columns) -> list[str]:
    used = (name for name, kind in columns.kinds.items() if kind != "ignored")
    return [name for name in used if name != columns.target]


def repeats_of(columns: Columns, group: NDArray[np.uint64] | None = None) -> Repeats:
    """Find the twins. Those within one `group` are no sign that the table holds copies."""

    def inputs(rows: NDArray[np.bool_] | slice) -> Iterator[NDArray[Any]]:
        return (columns.values(name).to_numpy()[rows] for name in input_names(columns))

    repeats = _compared_with_chance(inputs(slice(None)), len(columns.table))
    if group is None or repeats.by_chance:
        return repeats
    once = ~pd.DataFrame({"group": group, "set": repeats.sets}).duplicated().to_numpy()
    return replace(repeats, by_chance=_compared_with_chance(inputs(once), once.sum()).by_chance)


def _compared_with_chance(columns: Iterable[NDArray[Any]], rows: int) -> Repeats:
    """Group the rows by their values, and compare with columns that are shuffled one by one."""
    rng, (real, shuffled) = np.random.default_rng(0), np.zeros((2, rows), np.uint64)
    for values in columns:
        if not _numbers_the_rows(values):
            codes = pd.factorize(values)[0].astype(np.uint64)
            real = pd.util.hash_array(real * MIXER + codes)
            shuffled = pd.util.hash_array(shuffled * MIXER + rng.permutation(codes))
    found, expected = (int(pd.Series(it).duplicated(keep=False).sum()) for it in (real, shuffled))
    # Far more is three times as many, or another quarter of the rows, and well beyond the noise.
    far_more = min(3 * expected, expected + rows / 4) + 4 * expected**0.5
    return Repeats(pd.factorize(real)[0], by_chance=found <= far_more)


def _numbers_the_rows(values: NDArray[Any]) -> bool:
    """Tell a serial number, which is an id wherever it starts and whatever it is called."""
    if values.dtype != float or not np.ptp(values) < 1.1 * len(values) or (values % 1).any():
        return False
    return len(pd.unique(values)) == len(values)

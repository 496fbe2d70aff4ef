"""Telling whole numbers that name classes from those that count or measure."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.tasks.table.ingest.target import MOST_CLASSES

FEWEST_ROWS = 4  # of a value, to know what its rows are like
FEWEST_VALUES = 12
SHORT_LIST = 200  # values
MOST_ROWS = 50_000
MOST_CATEGORIES = 30  # of one input
UNORDERED = 0.6  # neighbouring values differ by this share of what any two do
CLEARLY = 6  # standard errors


def are_class_codes(target: pd.Series, inputs: Iterable[pd.Series]) -> bool:
    """Tell whether the inputs set the target's values apart, but 7 is no more like 8 than like 20.

    This is von Neumann's ratio, of each input's mean by the target's value, less the noise.
    """
    if (target % 1 != 0).any() or target.nunique() > MOST_CLASSES:
        return False
    sampled = target.sample(min(len(target), MOST_ROWS), random_state=0)
    common = sampled[sampled.map(sampled.value_counts()) >= FEWEST_ROWS]
    values, codes, sizes = np.unique(common, return_inverse=True, return_counts=True)
    if len(values) < FEWEST_VALUES or len(common) < 0.8 * len(sampled) or not _may_be_codes(values):
        return False
    adjacent, overall, variance = 0.0, 0.0, 0.0
    # A list of prices follows the article's name in no order either.
    is_price_list = np.isin(values % 10, (0, 5, 9)).mean() > 0.8 and np.ptp(np.diff(values)) > 0
    for column in inputs:
        if is_price_list and column.dtype != float:
            continue
        for feature in _features(column[common.index]):
            means = np.bincount(codes, feature) / sizes
            within = np.square(feature - means[codes]).sum() / (len(codes) - len(values))
            noise = within / sizes  # the variance of each mean
            pairs = noise[1:] + noise[:-1]
            # Inputs that say nothing of the target would only add their noise.
            between = (sizes * np.square(means - feature.mean())).sum() / (len(values) - 1)
            if between <= within * (1 + 3 * np.sqrt(2 / len(values))):
                continue
            adjacent += np.mean(np.square(np.diff(means)) - pairs)
            overall += 2 * (means.var(ddof=1) - noise.mean())
            variance += 3 * np.square(pairs).mean() / len(pairs)
    return bool(adjacent > max(UNORDERED * overall, CLEARLY * np.sqrt(variance)))


def _may_be_codes(values: NDArray[np.float64]) -> bool:
    """Codes are counted off, or else they are a short list with one number of digits."""
    if len(values) > np.ptp(values) / 2:
        return True
    digits = np.bincount([len(f"{value:.0f}") for value in values])
    return bool(values[0] > 0 and len(values) <= SHORT_LIST and digits.max() >= 0.8 * len(values))


def _features(column: pd.Series) -> Iterator[NDArray[np.float64]]:
    """Yield a number's ranks, or a flag for each category. A column's variance is at most 1."""
    if column.dtype == float:
        yield (column.rank(pct=True).fillna(0.5) * np.sqrt(12)).to_numpy()
    else:
        for category in column.value_counts().index[:MOST_CATEGORIES]:
            yield (column == category).to_numpy(float)

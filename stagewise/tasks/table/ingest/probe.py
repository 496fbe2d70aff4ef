"""A quick model on some of the rows, which shows what a way of splitting is worth."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.splits import TEST, TRAIN, Samples, split_samples
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.rows import CYCLES

Array = NDArray[Any]
Fold = tuple[NDArray[np.bool_], NDArray[np.bool_]]  # the known rows, and those that are asked
FOLDS = 3
LATE = 0.3  # the share of the rows that a split by time asks
MOST_ROWS, FEWEST_GROUPS = 6000, 100
TREES = 30
MOST_FEATURES = 16  # that a tree tries at each branch
MOST_CLASSES = 20  # the rarer ones count as one
# For target encoding, in which a row gets its category's mean answer:
FEWEST_CATEGORIES = 5
MOST_ENCODED_CLASSES = 3
PARTS = 10  # of the rows; those of a row's own part do not count for its means


def draw_rows(count: int, group: Array | None) -> NDArray[np.intp]:
    """Draw the rows to probe, and as far as can be whole groups."""
    rows = np.arange(count)
    if group is not None and count > MOST_ROWS:
        groups = np.unique(group)  # which are hashes, so the first are a random choice
        last = max(np.sort(group)[MOST_ROWS], groups[:FEWEST_GROUPS][-1])
        rows = rows[group <= last]
    return np.sort(np.random.default_rng(0).permutation(rows)[:MOST_ROWS])


def folds_of(samples: Samples, dropped: float = 0) -> list[Fold]:
    """Divide the rows as the splitter would, three times, so that as many as can be are asked.

    A random share of `dropped` teaches nothing, as the latest rows do not in a split by time.
    """
    count = len(samples.given)
    rng = np.random.default_rng(0)
    units: Array = np.arange(count)
    if samples.group is not None:
        units = samples.group
    elif samples.twins is not None:
        units = samples.twins
    distinct, codes = np.unique(units, return_inverse=True)
    fold = rng.permutation(len(distinct))[codes] % FOLDS
    known, asked = rng.random(count) >= dropped, np.ones(count, bool)
    if samples.time is not None:
        by_time = split_samples(replace(samples, group=None), 0, LATE)
        known, asked = by_time == TRAIN, by_time == TEST
    return [(known & (fold != number), asked & (fold == number)) for number in range(FOLDS)]


def read_inputs(columns: Columns, rows: NDArray[np.intp]) -> pd.DataFrame:
    """Read those rows' inputs as numbers: a category as a code, and a gap as the least value."""
    inputs = {}
    for name in columns.inputs:
        values = columns.values(name).iloc[rows]
        numbers = values.to_numpy() if values.dtype == float else values.factorize(sort=True)[0]
        least = np.nanmin(numbers, initial=0)
        inputs[name] = np.nan_to_num(numbers, nan=2 * least - 1).astype(float)
    return pd.DataFrame(inputs, rows)


def corrected_by_group(residuals: Array, group: Array) -> Array:
    """Correct each residual by the others of its group, as a model that is given the id can."""
    by_group = pd.DataFrame(residuals).groupby(group)
    others = by_group.transform("sum").to_numpy() - residuals
    return np.asarray(residuals - others / by_group.transform("count").to_numpy().clip(1))


def least_errors(tries: list[Array]) -> Array:
    """Give each row's squared error, for classes Brier's, of the residuals that do best."""
    errors = [np.square(residuals).sum(axis=1) for residuals in tries]
    return np.asarray(min(errors, key=np.nansum))


class Probe:
    """Randomised trees, which learn what can be learnt and remember the rest.

    A network has an embedding for each category, so the trees get each category's mean answer.
    """

    def __init__(self, columns: Columns, rows: NDArray[np.intp]) -> None:
        inputs = read_inputs(columns, rows)
        seasons, self.categories = [], []
        for name, values in inputs.items():
            if columns.kinds[name] == "date":
                seasons += [values % cycle for cycle in CYCLES]
            elif columns.kinds[name] == "category" and values.max() >= FEWEST_CATEGORIES:
                self.categories.append(values.to_numpy(int))
        self.inputs = pd.concat([inputs, *seasons], axis=1).rank(pct=True).to_numpy(np.float32)

        target = columns.values(columns.target).iloc[rows]
        self.is_number = target.dtype == float
        if self.is_number:
            self.answers = target.clip(*target.quantile([0.01, 0.99])).to_numpy()[:, None]
        else:
            common = target.value_counts().index[:MOST_CLASSES]
            self.answers = np.column_stack([target == name for name in common]).astype(float)
        self.variance = float(self.answers.var(axis=0).sum())

    def residuals_of_mean(self, folds: list[Fold]) -> Array:
        """Always answer the mean, which beats trees that learn only noise."""
        residuals = np.full(self.answers.shape, np.nan)
        for known, asked in folds:
            if known.any():
                residuals[asked] = self.answers[asked] - self.answers[known].mean(axis=0)
        return residuals

    def residuals(self, folds: list[Fold], with_trend: bool = False) -> Array:
        """Give each row's answer less the trees', as [row, class], or NaN if it is not asked.

        Trees cannot carry a steady trend on in time, as a network can. With `with_trend`, they
        learn only what a linear model leaves.
        """
        # Imported here, as it takes a second, which most tables are spared.
        from sklearn.ensemble import ExtraTreesRegressor
        from sklearn.linear_model import Ridge

        answers = self.answers
        residuals = np.full(answers.shape, np.nan)
        for known, asked in folds:
            if not (known.any() and asked.any()):
                continue
            inputs = np.column_stack([self.inputs, *self._category_means(known)])
            trend = np.zeros_like(answers)
            if with_trend:
                linear = Ridge().fit(inputs[known], answers[known])
                trend = linear.predict(inputs).reshape(answers.shape)
                if not self.is_number:
                    trend = trend.clip(0, 1)
            features = min(inputs.shape[1], MOST_FEATURES)
            trees = ExtraTreesRegressor(
                TREES, min_samples_leaf=2, max_features=features, random_state=0
            )
            trees.fit(inputs[known], (answers - trend)[known].squeeze())
            predicted = trend[asked] + trees.predict(inputs[asked]).reshape(asked.sum(), -1)
            residuals[asked] = answers[asked] - predicted
        return residuals

    def _category_means(self, known: NDArray[np.bool_]) -> Iterator[Array]:
        """Give each row the mean answer of other known rows in its category, shrunk to 0."""
        centred = (self.answers - self.answers[known].mean(axis=0))[:, :MOST_ENCODED_CLASSES]
        parts = np.random.default_rng(0).integers(PARTS, size=len(known))
        for codes in self.categories:
            sums = np.zeros((codes.max() + 1, PARTS, centred.shape[1]))
            counts = np.zeros((codes.max() + 1, PARTS, 1))
            np.add.at(sums, (codes[known], parts[known]), centred[known])
            np.add.at(counts, (codes[known], parts[known]), 1)
            others_sum = sums.sum(axis=1)[codes] - sums[codes, parts]
            others_count = counts.sum(axis=1)[codes] - counts[codes, parts]
            yield others_sum / (others_count + 1)

"""A quick rival on some of the rows, which shows what a way of splitting is worth."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.splits import TEST, TRAIN, Samples, split_samples
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.splits import input_names
from stagewise.tasks.table.rows import CYCLES

Array = NDArray[Any]
Fold = tuple[NDArray[np.bool_], NDArray[np.bool_]]  # the rows to learn from, and those to answer
FOLDS, LATE = 3, 0.3
MOST_ROWS, FEWEST_GROUPS = 6000, 100
TREES, MOST_TRIED = 30, 16  # the latter are inputs, at each branch
FEWEST_ENCODED, MOST_ENCODED = 5, 3  # categories in a column, and classes
PARTS = 10  # of the rows; those of a row's own part do not count for its means
MOST_CLASSES = 20  # the rarer ones count as one


def some_rows(count: int, group: Array | None) -> NDArray[np.intp]:
    """Draw rows, and as far as can be whole groups."""
    rows = np.arange(count)
    if group is not None and count > MOST_ROWS:
        names = np.unique(group)  # which are hashes, so the first are a random choice
        last = max(np.sort(group)[MOST_ROWS], names[:FEWEST_GROUPS][-1])
        rows = rows[group <= last]
    return np.sort(np.random.default_rng(0).permutation(rows)[:MOST_ROWS])


def folds_of(samples: Samples, dropped: float = 0) -> list[Fold]:
    """Divide the rows as the splitter would, three times, so that as many as can be are answered.

    A random share of `dropped` teaches nothing, as the latest rows do not in a split by time.
    """
    count, rng = len(samples.given), np.random.default_rng(0)
    units = next(by for by in (samples.group, samples.twins, np.arange(count)) if by is not None)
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
    for name in input_names(columns):
        values = columns.values(name).iloc[rows]
        numbers = values.to_numpy() if values.dtype == float else values.factorize(sort=True)[0]
        least = np.nanmin(numbers, initial=0)
        inputs[name] = np.nan_to_num(numbers, nan=2 * least - 1).astype(float)
    return pd.DataFrame(inputs, rows)


def looked_up(residuals: Array, group: Array) -> Array:
    """Correct each residual by the others of its group, as a model that is given the id can."""
    by_group = pd.DataFrame(residuals).groupby(group)
    others = by_group.transform("sum").to_numpy() - residuals
    return np.asarray(residuals - others / by_group.transform("count").to_numpy().clip(1))


def least_errors(tries: list[Array]) -> Array:
    """Give each row's squared error, for classes Brier's, of the residuals that do best."""
    return np.asarray(min((np.square(tried).sum(axis=1) for tried in tries), key=np.nansum))


class Probe:
    """Randomised trees, which learn what can be learnt and remember the rest.

    A network has an embedding for each category, so the trees get each category's mean answer.
    """

    def __init__(self, columns: Columns, rows: NDArray[np.intp]) -> None:
        inputs, target = read_inputs(columns, rows), columns.values(columns.target).iloc[rows]
        days = [inputs[name] for name in inputs if columns.kinds[name] == "date"]
        seasons = [values % cycle for values in days for cycle in CYCLES]
        self.inputs = pd.concat([inputs, *seasons], axis=1).rank(pct=True).to_numpy(np.float32)
        categories = (name for name in inputs if columns.kinds[name] == "category")
        coded = (inputs[name].to_numpy(int) for name in categories)
        self.categories = [codes for codes in coded if codes.max() >= FEWEST_ENCODED]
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
        for known, asked in (fold for fold in folds if fold[0].any()):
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

        answers, residuals = self.answers, np.full(self.answers.shape, np.nan)
        trees = ExtraTreesRegressor(TREES, min_samples_leaf=2, random_state=0)
        for known, asked in (fold for fold in folds if fold[0].any() and fold[1].any()):
            inputs = np.column_stack([self.inputs, *self._category_means(known)])
            said = np.zeros_like(answers)
            if with_trend:
                linear = Ridge().fit(inputs[known], answers[known])
                said = linear.predict(inputs).reshape(said.shape)
                said = said if self.is_number else said.clip(0, 1)
            trees.set_params(max_features=min(inputs.shape[1], MOST_TRIED))
            trees.fit(inputs[known], (answers - said)[known].squeeze())
            said = said[asked] + trees.predict(inputs[asked]).reshape(asked.sum(), -1)
            residuals[asked] = answers[asked] - said
        return residuals

    def _category_means(self, known: NDArray[np.bool_]) -> Iterator[Array]:
        """Give each row the mean answer of other known rows in its category, shrunk to 0."""
        centred = (self.answers - self.answers[known].mean(axis=0))[:, :MOST_ENCODED]
        parts = np.random.default_rng(0).integers(PARTS, size=len(known))
        for codes in self.categories:
            sums = np.zeros((codes.max() + 1, PARTS, centred.shape[1]))
            counts = np.zeros((codes.max() + 1, PARTS, 1))
            np.add.at(sums, (codes[known], parts[known]), centred[known])
            np.add.at(counts, (codes[known], parts[known]), 1)
            others = [by.sum(axis=1)[codes] - by[codes, parts] for by in (sums, counts)]
            yield others[0] / (others[1] + 1)

"""Cross-validation: how one fold divides the samples, so that the folds test each of them once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stagewise.core import params
from stagewise.core.console import UserError, counted
from stagewise.core.fold_paths import FOLD, VARIABLE
from stagewise.core.splits import (
    GAP,
    MANY_UNITS,
    SPLITS,
    TEST,
    TEST_UNITS,
    TRAIN,
    VALID,
    Samples,
    Sides,
    hashes,
    kept_apart,
    one_period_each,
    split_samples,
)

Numbers = NDArray[np.intp]  # one for each sample


@dataclass
class Fold:
    """One of `count` folds. `place` counts from 0."""

    place: int
    count: int
    # What a user's task has asked of it:
    has_divided: bool = False
    tested: Sequence[int] = ()  # the test's places among the user's samples
    test_units: Sequence[int] = ()  # for each of those: a bucket of groups, or a block of time
    is_in_time: bool = False

    def indices(
        self, split: str, groups: Iterable[object], times: ArrayLike | None = None
    ) -> list[int]:
        """Choose the samples of this fold's train, valid or test, by their places in `groups`.

        `groups` names each sample's patient, run or the like; for independent samples it is
        `range(count)`. With `times`, each fold is tested on what came after its train.
        """
        names = hashes(map(str, groups))
        samples = Samples(np.full(len(names), TRAIN, np.int8), group=names)
        if times is not None:
            if np.shape(times) != names.shape:
                raise UserError(f"fold.indices: got {len(names):,} groups, but not as many times")
            samples = replace(samples, time=np.unique(times, return_inverse=True)[1])
        sides = self.split(samples, 0.15)
        test = samples[sides == TEST]
        self.tested = np.flatnonzero(sides == TEST).tolist()
        self.is_in_time = times is not None and len(set(names)) == len(names)
        keys = test.time if self.is_in_time else test.group
        distinct, ranks = np.unique(np.asarray(keys), return_inverse=True)
        self.test_units = (ranks * min(TEST_UNITS, len(distinct)) // len(distinct)).tolist()
        return np.flatnonzero(sides == SPLITS.index(split)).tolist()

    def split(
        self, samples: Samples, valid: float, *, gap: int = 0, seed: int = 0, many: int = MANY_UNITS
    ) -> Sides:
        """Give each sample a side, as `split_samples` does for the project's own model."""
        sides, is_free = without_given_test(samples)
        rest = samples[is_free]
        if rest.time is None:
            given = np.where(self._dealt(rest, seed) == self.place, TEST, TRAIN)
        else:
            given = self._expanding_window(rest, gap)
        rest = replace(rest, given=given)
        sides[is_free] = split_samples(rest, valid, 0, gap=gap, seed=seed, many=many)
        return self._checked(sides)

    def split_in_blocks(self, samples: Samples, valid: float) -> Sides:
        """Test one block of consecutive slices, and validate on its neighbours to either side."""
        sides, is_free = without_given_test(samples)
        rest = samples[is_free]
        assert rest.time is not None
        distinct, steps = np.unique(rest.time, return_inverse=True)
        self._require(len(distinct), "slice")
        block = np.array_split(np.arange(len(distinct)), self.count)[self.place]
        distances = np.abs(np.arange(len(distinct)) - block.mean())
        nearest = np.argsort(distances, kind="stable")
        by_step = np.full(len(distinct), TRAIN)
        by_step[nearest[: len(block) + max(1, round(valid * (len(distinct) - len(block))))]] = VALID
        by_step[block] = TEST
        sides[is_free] = kept_apart(rest, by_step[steps])
        return self._checked(sides)

    def _dealt(self, samples: Samples, seed: int) -> Numbers:
        """Deal the groups, or else the sets of twins, to the folds in turn, class by class."""
        together = samples.twins if samples.group is None else samples.group
        if together is None:
            together = np.arange(len(samples.given))
        _, firsts, unit_of = np.unique(together, return_index=True, return_inverse=True)
        self._require(len(firsts), "independent sample" if samples.group is None else "group")
        names = samples.names if samples.group is None else samples.group
        keys = np.random.default_rng([seed, 2]).random(len(together)) if names is None else names
        strata = np.zeros(len(together)) if samples.strata is None else samples.strata
        turns = np.lexsort((keys[firsts], strata[firsts])).argsort()
        return turns[unit_of] % self.count

    def _expanding_window(self, samples: Samples, gap: int) -> Sides:
        """Cut each series into one period more than there are folds, and test one of the later."""
        assert samples.time is not None
        periods, is_gap = np.zeros(len(samples.time), int), np.zeros(len(samples.time), bool)
        series = np.zeros(len(periods)) if samples.series is None else samples.series
        first = 2 + 3 * gap  # the times that the first fold needs for its train and valid
        most = 0
        for name in np.unique(series):
            members = np.flatnonzero((series == name) & ~np.isnan(samples.time))
            distinct, steps = np.unique(samples.time[members], return_inverse=True)
            most = max(most, len(distinct) - first)
            if len(distinct) >= first + self.count:
                starts = self._starts(steps, first)
                periods[members] = np.searchsorted(starts, steps, "right")
                is_gap[members] = (starts[self.place] - gap <= steps) & (steps < starts[self.place])
        self._require(most, "later time")
        is_unused = is_gap | (periods > self.place + 1)
        if samples.group is not None:
            is_unused |= one_period_each(samples.group, periods, self.count + 1) != periods
        return np.select([is_unused, periods == self.place + 1], [GAP, TEST], TRAIN).astype(np.int8)

    def _starts(self, steps: Numbers, first: int) -> list[int]:
        """Find the step at which each fold's test begins, so that the tests are of like sizes."""
        ordered = np.sort(steps)
        untested = max(len(steps) // (self.count + 1), int((steps < first).sum()))
        starts = [first - 1]
        for fold, place in enumerate(np.linspace(untested, len(steps), self.count + 1)[:-1]):
            latest = ordered[-1] + 1 - (self.count - fold)
            starts.append(int(np.clip(ordered[int(place)], starts[-1] + 1, latest)))
        return starts[1:]

    def _require(self, available: int, noun: str) -> None:
        if available < self.count:
            raise UserError(
                f"params.yaml: {self.count} folds each need something to test, and the data have "
                f"{counted(max(available, 0), noun)}; list fewer `folds`, or none"
            )

    def _checked(self, sides: NDArray[Any]) -> Sides:
        self.has_divided = True
        for side, split in enumerate(SPLITS):
            if side not in sides:
                raise UserError(
                    f"params.yaml: with {self.count} `folds`, the data leave nothing for the "
                    f"{split} split of one; choose another number of them, or none"
                )
        return sides


def without_given_test(samples: Samples) -> tuple[Sides, NDArray[np.bool_]]:
    """Leave out the user's own test, with its twins and groups, and mark what is left."""
    is_free = kept_apart(samples, np.where(samples.given == TEST, TEST, TRAIN)) == TRAIN
    return np.full(len(is_free), GAP, np.int8), is_free


@cache
def current_fold() -> Fold | None:
    """Return the fold that this process works on, or None for the project's own model."""
    if not FOLD:
        return None
    names = list(map(str, params.load_project().folds))
    if FOLD not in names:
        raise UserError(f"{VARIABLE} is {FOLD}, which is not among the `folds` of params.yaml")
    return Fold(names.index(FOLD), len(names))

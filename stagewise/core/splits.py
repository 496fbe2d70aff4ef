"""Train, valid and test, and the one splitter that divides samples among them."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from stagewise.core.console import counted
from stagewise.core.params import Section

Split = Literal["train", "valid", "test"]
SPLITS: tuple[Split, ...] = ("train", "valid", "test")

# What people call them, in lower case.
SPLIT_NAMES: Mapping[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev", "eval"), "valid"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
IN_FILE_NAME = re.compile(
    rf"(?:.*[-_.= ])?({'|'.join(SPLIT_NAMES)})(?:[-_. ]?(?:\d.*|set|data))?\W*"
)
NEW_WORD = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")  # as in KDDTrain
TEST_UNITS = 20  # into which a test split without units of its own is cut, for a report's intervals


class Shares(Section):
    """A section with the shares of the data that go to validation and to the test."""

    share_keys: ClassVar[tuple[str, str]] = "valid", "test"

    @model_validator(mode="after")
    def _leave_some_for_training(self) -> Self:
        if sum(getattr(self, key) for key in self.share_keys) >= 1:
            raise ValueError("the shares for validation and test leave nothing to train on")
        return self


@dataclass(frozen=True)
class Twins:
    """The shares of the valid and test samples whose inputs, without any id, are in train too."""

    valid: float
    test: float
    by_chance: bool = False  # as in a table of few categories, where it is no leak


def named_split(names: Iterable[str]) -> Split | None:
    """Read a split from the names of a file's folders and its stem. The last that has one wins."""
    spaced = (NEW_WORD.sub("_", name).lower() for name in names)
    found = [match[1] for name in spaced if (match := IN_FILE_NAME.fullmatch(name))]
    return SPLIT_NAMES[found[-1]] if found else None


def percent(share: float) -> str:
    """Write a share so that a small one is not 0%."""
    return f"{share:.0%}" if share >= 0.1 or not share else f"{100 * share:.2g}%"


def id_hash(name: str) -> int:
    """Hash a name to 64 bits that are the same on every machine."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])


Sides = NDArray[np.int8]
# The first three are places in SPLITS. The others say why a sample is in no split.
TRAIN, VALID, TEST, GAP, TWIN, STRADDLING = range(6)
MANY_UNITS = 30
RANGES = 10  # of a number, to stratify by


@dataclass(frozen=True)
class Samples:
    """What is known of each sample. Every array has one entry a sample."""

    given: Sides  # the user's own split; TRAIN where they name none
    # By chance, samples are dealt out within `strata`, or else by `names`, which are hashes.
    names: NDArray[np.uint64] | None = None
    strata: NDArray[Any] | None = None
    twins: NDArray[Any] | None = None  # a number that copies and near copies share
    group: NDArray[np.uint64] | None = None  # the hash of a name, such as a patient's
    time: NDArray[Any] | None = None
    series: NDArray[Any] | None = None  # such as a run; each is cut in time by itself

    def __getitem__(self, chosen: NDArray[Any]) -> Self:
        known = {name: array for name, array in vars(self).items() if array is not None}
        return replace(self, **{name: array[chosen] for name, array in known.items()})


def hashes(names: Iterable[str]) -> NDArray[np.uint64]:
    return np.fromiter(map(id_hash, names), np.uint64)


def split_samples(
    samples: Samples,
    valid: float,
    test: float,
    *,
    gap: int = 0,
    seed: int = 0,
    many: int = MANY_UNITS,
) -> Sides:
    """Give each sample a side, so that no group and no twins are on two.

    A held-out side that the user did not give is taken from train: by time if there is one, with
    `gap` unused steps before it, or else by group, or else by chance. A side stays empty if its
    share is 0, or if there is too little to divide. From `many` units on, a unit's side follows
    from its name alone.
    """
    sides = kept_apart(samples, samples.given)
    given, free = [side for side in (VALID, TEST) if side in sides], sides == TRAIN
    if given == [VALID, TEST] or not free.any():
        return sides
    rest = samples[free]
    if rest.time is not None:
        dealt = _by_time(rest.time, rest.series, valid, test, gap)
    elif rest.group is not None:
        dealt = _by_name(rest.group, valid, test, many)
    else:
        dealt = _by_chance(rest, valid, test, seed, many)
    dealt[np.isin(dealt, given)] = TRAIN
    if rest.time is not None and rest.group is not None:
        dealt = np.where(one_period_each(rest.group, dealt, GAP) == dealt, dealt, STRADDLING)
    sides[free] = dealt
    return kept_apart(samples, sides)


def left_out(sides: Sides, noun: str) -> str:
    """Count the samples that would have leaked, as the end of a stage's summary line."""
    reasons = {
        TWIN: "with a twin or their group in a held-out split",
        STRADDLING: "from outside the period of their group's split",
    }
    summary = ""
    for code, reason in reasons.items():
        if count := int((sides == code).sum()):
            summary += f"; left out {counted(count, noun)} {reason}"
    return summary


def kept_apart(samples: Samples, sides: Sides) -> Sides:
    """Leave the test as it is. Take its twins out of the rest, and valid's out of train."""
    sides = sides.astype(np.int8)
    for held_out in (TEST, VALID):
        for shared in (samples.twins, samples.group):
            if shared is not None:
                sides[(sides < held_out) & np.isin(shared, shared[sides == held_out])] = TWIN
    return sides


def _by_chance(samples: Samples, valid: float, test: float, seed: int, many: int) -> Sides:
    """Deal out the first of each set of twins, and send the others after it."""
    twins = np.arange(len(samples.given)) if samples.twins is None else samples.twins
    _, firsts, sets = np.unique(twins, return_index=True, return_inverse=True)
    firsts, sets, sizes = np.unique(firsts[sets], return_inverse=True, return_counts=True)
    if samples.strata is not None:
        sides = _within_strata(samples.strata[firsts], valid, test, seed)
    else:
        assert samples.names is not None
        sides = _by_name(samples.names[firsts], valid, test, many)
    # Such as the rows with every cell empty, which would be most of the test if they fell there.
    half = min(filter(None, (valid, test)), default=1) * len(twins) / 2
    sides[sizes > max(half, 10 * np.median(sizes))] = TRAIN
    return sides[sets]


def _within_strata(strata: NDArray[Any], valid: float, test: float, seed: int) -> Sides:
    """Deal out each class, or each range of a float, by the shares.

    A sample's random key follows from its place, so that appended ones move few others across.
    """
    if strata.dtype == float:
        ranks = (np.sort(strata).searchsorted(strata) + 1) / len(strata)
        strata = ranks * min(RANGES, len(strata) // 20) // 1.0001
    _, codes, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    keys = np.random.default_rng(seed).random(len(codes))
    places = np.lexsort((-keys, codes)).argsort() - (sizes.cumsum() - sizes)[codes]
    sides = _side_at(1 - (places + 0.5) / sizes[codes], valid, test)
    sides[places == 0] = TRAIN  # so that train has every class
    return sides


def _by_name(names: NDArray[np.uint64], valid: float, test: float, many: int) -> Sides:
    """Split by hashes, so that added data moves nothing across.

    With few, chance would miss the shares, so they are dealt out in the order of their hashes.
    """
    units, unit_of = np.unique(names, return_inverse=True)
    sizes = _sizes(len(units), valid, test)
    sides = _side_at(units / 2.0**64, valid, test)
    if len(units) < many or len(np.unique(sides)) < np.count_nonzero(sizes):
        sides = np.repeat([TRAIN, VALID, TEST], sizes)[::-1].astype(np.int8)
    return sides[unit_of]


def _side_at(draws: NDArray[Any], valid: float, test: float) -> Sides:
    """Choose sides from numbers that are uniform between 0 and 1."""
    return np.select([draws < test, draws < test + valid], [TEST, VALID], TRAIN).astype(np.int8)


def _by_time(
    times: NDArray[Any], series: NDArray[Any] | None, valid: float, test: float, gap: int
) -> Sides:
    """Cut each series, with its latest samples as the test. Those of one time stay together.

    A sample whose time is NaN trains, as it cannot be shown to be later than any other.
    """
    sides = np.full(len(times), TRAIN, np.int8)
    series = np.zeros(len(times)) if series is None else series
    for name in np.unique(series):
        members = np.flatnonzero((series == name) & ~np.isnan(times))
        distinct, steps = np.unique(times[members], return_inverse=True)
        _, *sizes = _sizes(len(steps) - 2 * gap, valid, test)
        if len(distinct) <= np.count_nonzero(sizes):
            continue
        ordered, place, end = np.sort(steps), len(steps), len(distinct)
        for side, size in ((TEST, sizes[1]), (VALID, sizes[0])):
            if size:
                sides_before = 2 if side == TEST and sizes[0] else 1  # each needs a time of its own
                start = np.clip(ordered[place - size], sides_before, end - 1)
                sides[members[(start <= steps) & (steps < end)]] = side
                sides[members[(start - gap <= steps) & (steps < start)]] = GAP
                place, end = place - size - gap, start - gap
    return sides


def one_period_each(group: NDArray[np.uint64], periods: NDArray[Any], count: int) -> NDArray[Any]:
    """Choose for each sample's group the period, of those that it spans, with the least share kept.

    Periods from `count` on are gaps.
    """
    _, codes = np.unique(group, return_inverse=True)
    counts = np.zeros((codes.max() + 1, count + 1), int)
    np.add.at(counts, (codes, periods.clip(max=count)), 1)
    counts = counts[:, :count]
    chosen, has_choice = counts.argmax(axis=1), np.count_nonzero(counts, axis=1) > 1
    kept, whole = counts[~has_choice].sum(axis=0), counts.sum(axis=0).clip(1)
    for code in np.flatnonzero(has_choice):
        side = chosen[code] = np.where(counts[code], kept / whole, np.inf).argmin()
        kept[side] += counts[code, side]
    return chosen[codes]


def _sizes(count: int, valid: float, test: float) -> tuple[int, int, int]:
    """Size the sides as near to the shares as they can be, with none empty that has a share."""
    if count <= bool(valid) + bool(test):
        return max(count, 0), 0, 0
    tested = min(max(bool(test), round(count * test)), count - 1 - bool(valid))
    validated = min(max(bool(valid), round(count * valid)), count - tested - 1)
    return count - tested - validated, int(validated), int(tested)

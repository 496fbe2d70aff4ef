"""Rows with the same inputs, and whether chance explains them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.console import Question, UserError, counted, listed
from stagewise.core.splits import (
    SPLITS,
    TEST,
    TEST_UNITS,
    TRAIN,
    VALID,
    Samples,
    Sides,
    Twins,
    hashes,
    left_out,
    named_split,
    split_samples,
)
from stagewise.io.split_files import SPLIT_COLUMNS, file_split
from stagewise.io.text import letters
from stagewise.tasks.table.ingest.columns import Columns, wanted_columns
from stagewise.tasks.table.ingest.kinds import GLANCE
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.readers import PER_PART
from stagewise.tasks.table.ingest.table import Table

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


SIDE_OF: dict[str, int] = {split: side for side, split in enumerate(SPLITS)}
FLAGS = {"istrain": (TRAIN, TEST), "istest": (TEST, TRAIN)}  # the sides for yes, and for no
YES, NO = ("1", "true", "yes"), ("0", "false", "no")
MOST_WORDS = 12


def with_split_column(table: Table, settings: Convert) -> Convert:
    """Fill in `convert.split`, if a column that no parameter names says train and test."""
    if settings.split:
        return settings
    taken, first = set(map(letters, wanted_columns(settings))), next(table.chunks())
    found = [
        name
        for name in table.columns
        if letters(name) not in taken
        and _sides_in(first[name].head(GLANCE)).notna().any()
        and _names_splits(table[name])
    ]
    if len(found) > 1:
        answers = {f"to split by {name}": f"convert.split: {name}" for name in found}
        raise Question(f"{table.path}: {listed(found)} each say train, valid or test", answers)
    return settings.model_copy(update={"split": found[0]}) if found else settings


def _sides_in(cells: pd.Series) -> pd.Series:
    """Read each cell's side, or NaN. A column such as is_test says yes or no."""
    words = cells.unique()
    if len(words) > MOST_WORDS:
        return pd.Series(np.nan, cells.index)
    if flag := FLAGS.get(letters(str(cells.name))):
        return cells.str.lower().map(dict.fromkeys(YES, flag[0]) | dict.fromkeys(NO, flag[1]))
    return cells.map({word: SIDE_OF.get(named_split([word]) or "", np.nan) for word in words})


def _names_splits(cells: pd.Series) -> bool:
    sides = _sides_in(cells)[cells != ""]
    is_plain = sides.notna().all() or letters(str(cells.name)) in SPLIT_COLUMNS
    return bool(is_plain and (sides == TRAIN).any() and (sides != TRAIN).any())


def given_sides(columns: Columns) -> tuple[Sides, str]:
    """Read each row's given side, and say where it is given. Without one, it is train."""
    table = columns.table
    if columns.settings.split:
        cells = table[name := columns.found[columns.settings.split]]
        if (unnamed := (given := _sides_in(cells)).isna()).any():
            row = unnamed.idxmax()
            raise UserError(
                f"{table.where(row)}: {name} is {cells[row]!r}, and the split needs train, valid "
                "or test; write one of those, or take such rows out. If that column is no split, "
                "name it in convert.types"
            )
        return given.to_numpy(np.int8), f"as the column {name} says"
    named = {part: file_split(table.path, table.path / part) for part in table.parts}
    splits = [split or "train" for split in named.values()]
    if "train" not in splits or set(splits) == {"train"}:
        return np.full(len(table), TRAIN, np.int8), ""
    if "train" in named.values() and (others := [part for part in named if not named[part]]):
        raise UserError(
            f"{table.path}: its files name the split, but not {listed(others)}; put train, valid "
            "or test in each name, or move the file away"
        )
    sides = np.array([SIDE_OF[split] for split in splits], np.int8)
    return sides[table[columns.target].index // PER_PART], "as its parts are named"


Codes = NDArray[np.int64]


@dataclass(frozen=True)
class RowSplit:
    samples: Samples
    sides: Sides
    repeats: Repeats
    how: str

    @property
    def units(self) -> Codes:
        """Number the independent parts of the test: sets of groups, or blocks of time, or any."""
        samples, tested = self.samples, self.sides == TEST
        if samples.group is not None:
            return np.unique(samples.group[tested]).searchsorted(samples.group) % TEST_UNITS
        if samples.time is not None and TEST not in samples.given:
            times = np.unique(samples.time[tested])
            return times.searchsorted(samples.time) * TEST_UNITS // len(times)
        return (np.arange(len(tested)) if samples.twins is None else samples.twins) % TEST_UNITS


def split_rows(columns: Columns) -> RowSplit:
    settings, target = columns.settings, columns.values(columns.target)
    given, source = given_sides(columns)
    ways, group, time = [source] if source else [], None, None
    if settings.group:
        group = group_hashes(columns, name := columns.found[settings.group])
        ways.append(f"by {name}")
    if settings.time:
        time = _times(columns, name := columns.found[settings.time])
        undated = int(np.isnan(time).sum())
        ways.append(f"in order of {name}" + f" ({undated:,} without one train)" * bool(undated))
    repeats = repeats_of(columns, group)
    samples = Samples(
        given,
        strata=target.to_numpy() if target.dtype == float else target.factorize()[0],
        twins=repeats.sets if settings.group_twins and not repeats.by_chance else None,
        group=group,
        time=time,
    )
    # By time, the latest rows of train are then for whichever side the user did not give.
    valid = 0 if time is not None and VALID in given else settings.valid
    test = 0 if time is not None and TEST in given else settings.test
    sides = split_samples(samples, valid, test, seed=settings.seed)
    how = f"split {' and '.join(ways) or 'at random'}"
    for side in (side for side in (TRAIN, VALID, TEST) if side not in sides):
        rows = counted(len(sides), "row")
        raise UserError(
            f"{columns.table.path}: of {rows}, {how}, {SPLITS[side]} gets none"
            + left_out(sides, "row")
        )
    return RowSplit(samples, sides, repeats, how)


def group_hashes(columns: Columns, name: str) -> NDArray[np.uint64]:
    """Hash each row's group. A row without one is a group by itself."""
    values = columns.values(name, "category")
    codes, names = values.mask(values == "", " " + values.index.astype(str)).factorize()
    return hashes(names)[codes]


def _times(columns: Columns, name: str) -> NDArray[np.float64]:
    if columns.kinds[name] not in ("number", "date"):
        raise UserError(
            f"{columns.table.path}: {name} (convert.time) must be a date or a number; say which "
            "in convert.types"
        )
    return columns.values(name).to_numpy()


def undersampled(classes: Codes, ratio: float, seed: int) -> NDArray[np.bool_]:
    """Mark the rows to keep, so that no class has more than `ratio` times the rarest."""
    keys = pd.Series(np.random.default_rng([seed, 1]).random(len(classes))).groupby(classes)
    return (keys.rank(method="first") <= ratio * keys.size().min()).to_numpy()

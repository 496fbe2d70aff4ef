"""Splitting the rows: as the user did, by group, by time or at random, with twins together."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.console import Question, UserError, counted, listed
from stagewise.core.folds import current_fold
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
from stagewise.io.split_files import SPLIT_COLUMNS
from stagewise.io.text import letters
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.kinds import GLANCE
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.readers import PER_PART, Table

SIDE_OF: dict[str | None, int] = {split: side for side, split in enumerate(SPLITS)}
FLAG_COLUMNS = {"istrain": (TRAIN, TEST), "istest": (TEST, TRAIN)}  # the sides for yes, and for no
YES, NO = ("1", "true", "yes"), ("0", "false", "no")
MOST_WORDS = 12  # in a column that gives the split
LONG_TEXT = 20  # characters, which are seldom written alike by chance
FEW_COPIES, STOCK_PHRASE = 20, 0.01  # rows, and their share: a text in more than both is no copy
MIXER = np.uint64(0x9E3779B97F4A7C15)  # which makes a row's hash depend on the order of its values


@dataclass(frozen=True)
class Repeats:
    """Which rows have the same inputs, and whether chance explains that."""

    sets: NDArray[np.int64]  # a number for each row, which those with the same inputs share
    by_chance: bool  # whether independent columns would repeat nearly as many

    def twins(self, sides: Sides) -> Twins:
        has_twin = np.isin(self.sets, self.sets[sides == TRAIN])
        valid, test = float(has_twin[sides == VALID].mean()), float(has_twin[sides == TEST].mean())
        return Twins(valid, test, self.by_chance and bool(valid or test))


@dataclass(frozen=True)
class RowSplit:
    samples: Samples
    sides: Sides
    repeats: Repeats
    how: str  # such as "split by patient"

    @property
    def is_in_time(self) -> bool:
        """Tell whether the test's units are consecutive blocks of time."""
        return self.samples.time is not None and self.samples.group is None

    @property
    def units(self) -> NDArray[np.int64]:
        """Number the independent parts of the test: sets of groups, or blocks of time, or any."""
        samples, is_test = self.samples, self.sides == TEST
        if samples.group is not None:
            return np.unique(samples.group[is_test]).searchsorted(samples.group) % TEST_UNITS
        if samples.time is not None:
            times = np.unique(samples.time[is_test])
            return times.searchsorted(samples.time) * TEST_UNITS // len(times)
        if samples.twins is not None:
            return samples.twins % TEST_UNITS
        return np.arange(len(is_test)) % TEST_UNITS


def split_rows(columns: Columns) -> RowSplit:
    """Give each row its side, and stop if train, valid or test would be empty."""
    settings = columns.settings
    given, given_how = _given_sides(columns)
    ways = [given_how] if given_how else []
    group = time = None
    valid, test = settings.valid, settings.test
    if settings.group:
        name = columns.found[settings.group]
        group = group_hashes(columns, name)
        ways.append(f"by {name}")
    if settings.time:
        name = columns.found[settings.time]
        if columns.kinds[name] not in ("number", "date"):
            raise UserError(
                f"{columns.table.path}: {name} (convert.time) must be a date or a number; say "
                "which in convert.types"
            )
        time = columns.values(name).to_numpy()
        undated = int(np.isnan(time).sum())
        remark = f" ({undated:,} without one train)" if undated else ""
        ways.append(f"in order of {name}{remark}")
        # The latest rows of train are for whichever side the user did not give.
        valid = 0 if VALID in given else valid
        test = 0 if TEST in given else test

    repeats = find_repeats(columns, group)
    target = columns.values(columns.target)
    samples = Samples(
        given,
        strata=target.to_numpy() if target.dtype == float else target.factorize()[0],
        twins=repeats.sets if settings.group_twins and not repeats.by_chance else None,
        group=group,
        time=time,
    )
    if fold := current_fold():
        ways = [way for way in ways if way != given_how]
        sides = fold.split(samples, settings.valid, seed=settings.seed)
    else:
        sides = split_samples(samples, valid, test, seed=settings.seed)
    how = f"split {' and '.join(ways) or 'at random'}"
    for side, split in enumerate(SPLITS):
        if side not in sides:
            raise UserError(
                f"{columns.table.path}: of {counted(len(sides), 'row')}, {how}, {split} gets none"
                + left_out(sides, "row")
            )
    return RowSplit(samples, sides, repeats, how)


def group_hashes(columns: Columns, name: str) -> NDArray[np.uint64]:
    """Hash each row's group. A row without one is a group by itself."""
    values = columns.values(name, "category")
    codes, groups = values.mask(values == "", " " + values.index.astype(str)).factorize()
    return hashes(groups)[codes]


# The user's own split, in a column or in the names of the table's parts


def with_split_column(table: Table, settings: Convert) -> Convert:
    """Fill in `convert.split`, if a column that no parameter names says train and test."""
    if settings.split:
        return settings
    taken = set(map(letters, settings.named_columns))
    first_rows = next(table.chunks())  # which rule out most columns, at little cost
    found = [
        name
        for name in table.columns
        if letters(name) not in taken
        and _sides_in(first_rows[name].head(GLANCE)).notna().any()
        and _is_split_column(table[name])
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
    if sides := FLAG_COLUMNS.get(letters(str(cells.name))):
        if_yes, if_no = sides
        return cells.str.lower().map(dict.fromkeys(YES, if_yes) | dict.fromkeys(NO, if_no))
    return cells.map({word: SIDE_OF.get(named_split([word]), np.nan) for word in words})


def _is_split_column(cells: pd.Series) -> bool:
    sides = _sides_in(cells)[cells != ""]
    is_meant = sides.notna().all() or letters(str(cells.name)) in SPLIT_COLUMNS
    return bool(is_meant and (sides == TRAIN).any() and (sides != TRAIN).any())


def _given_sides(columns: Columns) -> tuple[Sides, str]:
    """Read each row's given side, and say where it is given. Without one, it is train."""
    table = columns.table
    if columns.settings.split:
        name = columns.found[columns.settings.split]
        cells = table[name]
        given = _sides_in(cells)
        table.refuse(
            cells[given.isna()],
            "and the split needs train, valid or test; write one of those, or take such rows out. "
            "If that column is no split, name it in convert.types",
        )
        return given.to_numpy(np.int8), f"as the column {name} says"

    splits = [split or "train" for split in table.split_of.values()]
    if "train" not in splits or set(splits) == {"train"}:
        return np.full(len(table), TRAIN, np.int8), ""
    unnamed = [part for part, split in table.split_of.items() if not split]
    if unnamed and "train" in table.split_of.values():
        raise UserError(
            f"{table.path}: its files name the split, but not {listed(unnamed)}; put train, valid "
            "or test in each name, or move the file away"
        )
    sides = np.array([SIDE_OF[split] for split in splits], np.int8)
    return sides[table.index // PER_PART], "as its parts are named"


# Twins


def find_repeats(columns: Columns, group: NDArray[np.uint64] | None = None) -> Repeats:
    """Find the twins. Those within one `group` are no sign that the table holds copies."""
    repeats = _repeats_of_values(columns, group)
    if not columns.texts:
        return repeats
    shortest = LONG_TEXT if columns.inputs else 1
    sets = [_copies_of_text(columns.values(name), shortest) for name in columns.texts]
    if columns.inputs and not repeats.by_chance:
        sets.append(repeats.sets)
    joined = _joined(sets)
    has_copies = joined.max() + 1 < len(joined)
    return Repeats(joined, by_chance=False) if has_copies or not columns.inputs else repeats


def _copies_of_text(texts: pd.Series, shortest: int) -> NDArray[np.int64]:
    """Number the rows, alike if they share a text of some length that is no stock phrase."""
    codes, _ = texts.str.lower().factorize()
    is_rare = np.bincount(codes)[codes] <= max(FEW_COPIES, STOCK_PHRASE * len(codes))
    is_copy = is_rare & (texts.str.len() >= shortest).to_numpy()
    return np.where(is_copy, codes, len(codes) + np.arange(len(codes)))


def _joined(numberings: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Number the rows alike that any of the numberings does, also by way of other rows."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count, firsts = len(numberings[0]), []
    for numbers in numberings:
        _, places, codes = np.unique(numbers, return_index=True, return_inverse=True)
        firsts.append(places[codes])
    pairs = np.tile(np.arange(count), len(firsts)), np.concatenate(firsts)
    graph = coo_array((np.ones(len(pairs[0])), pairs), (count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _repeats_of_values(columns: Columns, group: NDArray[np.uint64] | None) -> Repeats:
    inputs = (columns.values(name).to_numpy() for name in columns.inputs)
    repeats = _compared_with_chance(inputs, len(columns.table))
    if group is None or repeats.by_chance:
        return repeats
    is_first = ~pd.DataFrame({"group": group, "set": repeats.sets}).duplicated().to_numpy()
    inputs = (columns.values(name).to_numpy()[is_first] for name in columns.inputs)
    across_groups = _compared_with_chance(inputs, is_first.sum())
    return replace(repeats, by_chance=across_groups.by_chance)


def _compared_with_chance(columns: Iterable[NDArray[Any]], rows: int) -> Repeats:
    """Group the rows by their values, and compare with columns that are shuffled one by one."""
    rng = np.random.default_rng(0)
    real, shuffled = np.zeros((2, rows), np.uint64)  # a hash of each row
    for values in columns:
        if not _is_serial_number(values):
            codes = pd.factorize(values)[0].astype(np.uint64)
            real = pd.util.hash_array(real * MIXER + codes)
            shuffled = pd.util.hash_array(shuffled * MIXER + rng.permutation(codes))
    found, expected = _count_repeated(real), _count_repeated(shuffled)
    # Far more is three times as many, or another quarter of the rows, and well beyond the noise.
    far_more = min(3 * expected, expected + rows / 4) + 4 * expected**0.5
    return Repeats(pd.factorize(real)[0], by_chance=found <= far_more)


def _count_repeated(row_hashes: NDArray[np.uint64]) -> int:
    return int(pd.Series(row_hashes).duplicated(keep=False).sum())


def _is_serial_number(values: NDArray[Any]) -> bool:
    """Tell a serial number, which is an id wherever it starts and whatever it is called."""
    if values.dtype != float:
        return False
    is_dense = np.ptp(values) < 1.1 * len(values)
    return bool(is_dense and not (values % 1).any() and len(pd.unique(values)) == len(values))

"""Which split each row is in, and within test, which unit. Splits are coded by place in SPLITS."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stages.console import UserError, counted
from stages.engine.splits import (
    SPLIT_NAMES,
    SPLITS,
    TEST_UNITS,
    id_hash,
    split_in_time,
    split_units,
)
from stages.table.ingest.columns import Columns
from stages.table.ingest.leaks import Repeats, find_repeats
from stages.table.ingest.options import Convert

Codes = NDArray[np.int64]
TRAIN, VALID, TEST = range(3)
RANGES = 10  # of a target that is a number, to stratify by


def stratified(target: pd.Series, settings: Convert) -> tuple[Codes, Codes]:
    """Deal each class, or each range of a number, out by the shares.

    A row's random key follows from its place, so that appended rows move few others across.
    """
    keys = pd.Series(np.random.default_rng(settings.seed).random(len(target)), target.index)
    if target.dtype == float:
        target = target.rank(pct=True, method="min").mul(min(RANGES, len(target) // 20)) // 1.0001
    strata = keys.groupby(target)
    # Counted from the top, so that a class's first row trains.
    place = strata.rank(ascending=False, method="first")
    draws = 1 - (place - 0.5) / strata.transform("size")
    cases = [place == 1, draws < settings.test, draws < settings.test + settings.valid]
    splits = np.select(cases, [TRAIN, TEST, VALID], TRAIN)
    return splits, _anyhow(len(target))


def stratified_with_twins(
    target: pd.Series, groups: Codes, settings: Convert
) -> tuple[Codes, Codes]:
    """Deal out the first row of each group of twins, and send the others after it."""
    _, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
    splits, units = stratified(target.iloc[firsts], settings)
    # Such as the rows with every cell empty, which would be most of the test if they fell there.
    half = min(settings.valid, settings.test) * len(target) / 2
    splits[sizes > max(half, 10 * np.median(sizes))] = TRAIN
    return splits[groups], units[groups]


def by_group(groups: pd.Series, settings: Convert) -> tuple[Codes, Codes]:
    codes, names = _distinct(groups, settings)
    split_of = split_units(names, settings.valid, settings.test)
    tested = sorted((name for name in names if split_of[name] == "test"), key=id_hash)
    unit_of = {name: place % TEST_UNITS for place, name in enumerate(tested)}
    splits, units = np.array([(SPLITS.index(split_of[n]), unit_of.get(n, 0)) for n in names]).T
    return splits[codes], units[codes]


def by_time(times: pd.Series, settings: Convert) -> tuple[Codes, Codes]:
    """Split with the latest rows as the test. Rows of one time stay together."""
    codes, distinct = _distinct(times, settings)
    blocks = split_in_time(len(codes), settings.valid, settings.test, gap=0)
    ordered = np.sort(codes)
    # The first time of each, which leaves at least one to the splits before it.
    test = max(ordered[blocks["test"].start], 2)
    valid = np.clip(ordered[blocks["valid"].start], 1, test - 1)
    return np.digitize(codes, [valid, test]), (codes - test) * TEST_UNITS // (len(distinct) - test)


def as_named(names: pd.Series, target: pd.Series, settings: Convert) -> tuple[Codes, Codes]:
    """Split as a column says. Valid or test is taken from train, if no row names it."""
    splits = names.map({name: SPLITS.index(it) for name, it in SPLIT_NAMES.items()}).to_numpy(int)
    splits, train = splits.copy(), splits == TRAIN
    dealt = stratified(target[train], settings)[0]
    splits[train] = np.where(np.isin(dealt, splits), TRAIN, dealt)
    return splits, _anyhow(len(names))


def undersampled(classes: Codes, ratio: float, seed: int) -> NDArray[np.bool_]:
    """Mark the rows to keep, so that no class has more than `ratio` times the rarest."""
    keys = pd.Series(np.random.default_rng([seed, 1]).random(len(classes))).groupby(classes)
    return (keys.rank(method="first") <= ratio * keys.size().min()).to_numpy()


def _anyhow(rows: int) -> Codes:
    return np.arange(rows) % TEST_UNITS


def _distinct(values: pd.Series, settings: Convert) -> tuple[Codes, list[str]]:
    codes, distinct = values.factorize(sort=True)
    if len(distinct) < len(SPLITS):
        raise UserError(
            f"{settings.source}: {values.name} has {counted(len(distinct), 'value')}, too few to "
            "split by"
        )
    return codes, distinct.tolist()


def repeats_of(columns: Columns) -> Repeats:
    inputs = (name for name, kind in columns.kinds.items() if kind != "ignored")
    values = (columns.values(name).to_numpy() for name in inputs if name != columns.target)
    return find_repeats(values, len(columns.table))


def split_rows(columns: Columns, target: pd.Series, repeats: Repeats) -> tuple[Codes, Codes]:
    """Decide each row's split and unit."""
    settings = columns.settings
    if not (key := settings.group or settings.time or settings.split):
        if settings.group_twins and not repeats.by_chance:
            return stratified_with_twins(target, repeats.groups, settings)
        return stratified(target, settings)
    name = columns.found[key]
    if settings.time and columns.kinds[name] not in ("number", "date"):
        raise UserError(
            f"{columns.table.path}: {name} (convert.time) must be a date or a number; say which "
            "in convert.types"
        )
    values = columns.values(name, None if settings.time else "category")
    unusable = ~values.isin(SPLIT_NAMES) if settings.split else values.isna() | values.eq("")
    if unusable.any():
        row, needed = unusable.idxmax(), "train, valid or test" if settings.split else "a value"
        raise UserError(
            f"{columns.table.where(row)}: {name} is {columns.table[name][row]!r}, and the split "
            f"needs {needed}"
        )
    if settings.split:
        return as_named(values, target, settings)
    return (by_time if settings.time else by_group)(values, settings)

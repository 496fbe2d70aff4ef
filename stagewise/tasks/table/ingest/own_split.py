"""The user's own split, in a column or in the names of a folder's files."""

import numpy as np
import pandas as pd

from stagewise.core.console import Question, UserError, listed
from stagewise.core.splits import SPLITS, TEST, TRAIN, Sides, named_split
from stagewise.io.split_files import SPLIT_COLUMNS, file_split
from stagewise.io.text import letters
from stagewise.tasks.table.ingest.columns import Columns, wanted_columns
from stagewise.tasks.table.ingest.kinds import GLANCE
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.parts import PER_PART
from stagewise.tasks.table.ingest.table import Table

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

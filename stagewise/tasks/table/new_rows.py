"""Reading new rows as training did, and stopping where the answers would be wrong.

A cell's value follows from the cell, the model and the flags; other rows can only stop the command.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from stagewise.core.console import Question, listed, note
from stagewise.tasks.table.cells import SIGN, STYLES, Missing, are_durations, present
from stagewise.tasks.table.encoding import LINEAR_WITHIN, Column, are_gaps
from stagewise.tasks.table.ingest.readers import (
    Table,
    find_column,
)
from stagewise.tasks.table.ingest.styles import (
    AS_FLAG,
    DOTTED,
    PARAMETERS,
    answers_for,
    refuse_bare_numbers,
)
from stagewise.tasks.table.rows import Facts
from stagewise.tasks.table.spec import PredictFlags

BY_CHANCE = 0.01
PERCENT_POINTS = 2  # a column of larger numbers holds no shares
FEWEST_ROWS = 3  # with fewer, what all of them have says nothing of their column
SPARSE = 0.9  # a column with this share of gaps in train may well be empty
ALL_BY_CHANCE = 0.001
MOST_NAMED = 6  # columns in a message


@dataclass(frozen=True)
class StyleEvidence:
    """The cells of a column of numbers or dates that bear on its style."""

    column: Column
    only_in: dict[str, pd.Series]  # by style, the first cell, if any, that no other style reads
    ambiguous: pd.Series  # of the cells that read in two ways, the first with a dot and without


def columns_for(table: Table, facts: Facts, flags: PredictFlags) -> list[Column]:
    """Match the trained columns to this table's names, and stop at cells that would be misread."""
    columns, evidence, unseen = [], [], []
    for trained in facts["columns"]:
        name = find_column(table.path, table.columns, trained["name"])
        column = Column(**trained | {"name": name})
        columns.append(column)
        if column.kind == "text":
            continue
        if column.kind == "category":
            if not flags.allow_unseen and (count := _count_unseen(table, column, facts["missing"])):
                unseen.append(f"{count:,} in {name}")
            continue
        cells = present(table[name], column.kind, Missing(facts["missing"]))
        evidence.append(_style_evidence(table, column, cells))
        if trained["name"] in facts.get("durations", ()):
            refuse_bare_numbers(table, cells)
        elif column.kind == "number":
            _check_sign(table, column, cells)
        elif column.clock:
            _check_clock(table, column, cells)
    if unseen:
        note(f"{table.path}: some categories were not seen in training: {listed(unseen)}")

    styles = {found.column.name: _style(table, found, evidence, flags) for found in evidence}
    columns = [replace(column, style=styles.get(column.name, column.style)) for column in columns]
    _check_ranges(table, columns, facts, flags.allow_outside)
    return columns


def _style_evidence(table: Table, column: Column, cells: pd.Series) -> StyleEvidence:
    """Read the cells in both styles, and stop at one that neither reads."""
    first_style, second_style = STYLES[column.kind]
    first, second = column.parse(cells, first_style), column.parse(cells, second_style)
    table.refuse(
        cells[first.isna() & second.isna()],
        f"which is no {column.kind} like those in training; mend it, or leave it empty",
    )
    only_in = {first_style: cells[second.isna()].head(1), second_style: cells[first.isna()].head(1)}
    ambiguous = cells[(first - second).abs() > 0]
    return StyleEvidence(column, only_in, ambiguous[~ambiguous.str.match(DOTTED).duplicated()])


def _style(
    table: Table, found: StyleEvidence, evidence: Sequence[StyleEvidence], flags: PredictFlags
) -> str:
    """Choose the style for the cells that read in two ways, such as 1,234 or 01/02/2024."""
    column, ambiguous = found.column, found.ambiguous
    # A file with types has real numbers, which were spelled with a point when they were read.
    has_real_numbers = column.kind == table.stated.get(column.name) == "number"
    is_typed = has_real_numbers and ambiguous.str.match(DOTTED).any()
    given = getattr(flags, PARAMETERS[column.kind])
    if ambiguous.empty or given == "point" or (given and not is_typed):
        return given or column.style

    doubt = f"{table.quote(ambiguous)}, which can be read in two ways"
    styles = {_usual_style(table, column, cell, is_typed) for cell in ambiguous}
    if len(styles) == 1 and "" not in styles:
        (style,) = styles
        (other,) = set(STYLES[column.kind]) - styles
        witnesses = [found] if is_typed else [found, *_alike(table, column, evidence, other)]
        contrary = [witness.only_in[other] for witness in witnesses if len(witness.only_in[other])]
        if given or not contrary:
            return style
        doubt += f", and {contrary[0].name} {contrary[0].iloc[0]!r} is not written as in training"
    raise Question(doubt, answers_for(column.kind, ambiguous.iloc[0], AS_FLAG))


def _usual_style(table: Table, column: Column, cell: str, is_typed: bool) -> str:
    """Give the trained style, unless the kind of file speaks against it. "" is no answer."""
    is_dotted = bool(re.match(DOTTED, cell))
    if column.kind == "date":
        return column.style or ("day_first" if is_dotted else "")
    if is_typed and is_dotted:
        return "point"
    if column.has_thousands:
        return column.style
    if not is_dotted:
        return "" if column.style == "point" and table.separator == ";" else column.style
    if table.separator in (",", None):
        return "point"
    return column.style or ("" if table.separator == ";" else "point")


def _alike(
    table: Table, column: Column, evidence: Sequence[StyleEvidence], other_style: str
) -> list[StyleEvidence]:
    """Pick the columns of this kind that would have the other style only if the whole file had."""
    return [
        found
        for found in evidence
        if found.column.kind == column.kind
        and found.column.style != other_style
        and table.stated.get(found.column.name) != "number"
    ]


def _check_sign(table: Table, column: Column, cells: pd.Series) -> None:
    """Stop at numbers in another unit: a duration, another currency, or 12 for 12%."""
    if column.sign is None:
        return
    trained = f"had the sign {column.sign}" if column.sign else "were plain numbers"
    cause = f"but in training its values {trained}; write it as they were"
    table.refuse(cells[are_durations(cells)], cause)
    has_sign = cells.str.contains(SIGN)
    size = abs(column.centre) + column.scale
    if column.sign:
        table.refuse(cells[has_sign & ~cells.str.contains(column.sign, regex=False)], cause)
    elif size > PERCENT_POINTS:
        table.refuse(cells[cells.str.endswith("%")], cause)
    if column.sign == "%":  # 0.12 is how a spreadsheet stores 12%, but 12 is not
        bare = cells[~has_sign]
        is_large = column.parse(bare, column.style).abs() > max(1, LINEAR_WITHIN * size)
        table.refuse(bare[is_large], cause)


def _check_clock(table: Table, column: Column, cells: pd.Series) -> None:
    """Stop at numbers in a larger unit than in training, which all fall on the first days."""
    if column.centre > max(LINEAR_WITHIN * column.scale, 365):
        is_early = column.parse(cells, column.style).between(0, 365, "neither")
        cause = f"but in training its dates were {column.clock}; write it as they were"
        table.refuse(cells[is_early & cells.str.isdigit()], cause)


def _count_unseen(table: Table, column: Column, missing: Collection[str]) -> int:
    """Count the rows of new categories. Stop if training makes so many of them unlikely."""
    cells = table[column.name]
    values = column.values(cells, column.missing(missing))
    filled = values[values != ""]
    unseen = filled[column.codes(filled) == 0]
    are_most = len(unseen) > len(filled) * (1 + column.novelty) / 2
    if are_most and column.novelty ** unseen.nunique() < BY_CHANCE:
        new = listed(map(repr, cells[unseen.drop_duplicates().index]))
        known = listed((repr(category) for category in column.categories if category), 6)
        raise Question(
            f"{table.path}: in {len(unseen):,} of {len(filled):,} rows, {column.name} has "
            f"categories that training never had: {new}",
            {
                "if they are other names for the trained ones": f"write them as {known}",
                f"if they are new, to predict without knowing {column.name}": "--allow-unseen",
            },
        )
    return len(unseen)


def _check_ranges(table: Table, columns: Sequence[Column], facts: Facts, is_allowed: bool) -> None:
    """Name the columns with values far outside train's. Stop at one that has nothing else."""
    outside, unusable = [], []
    for column in columns:
        cells = table[column.name]
        values = column.values(cells, column.missing(facts["missing"]))
        is_filled, is_outside = ~are_gaps(values), column.is_outside(values)
        if not is_filled.any() and _is_seldom_empty(column, len(cells)):
            unusable.append(f"{column.name} is missing in all {len(cells):,} rows")
        if is_outside.any():
            low, high = (_written(column, limit) for limit in column.limits)
            example = f"such as {cells[is_outside].iloc[0]!r}, where training had {low} to {high}"
            outside.append(f"{is_outside.sum():,} in {column.name}, {example}")
            is_later = column.is_time and values.min() > column.limits[0]
            if is_outside.sum() == is_filled.sum() >= FEWEST_ROWS and not is_later:
                unusable.append(f"every {column.name} is far outside what was trained, {example}")
    if unusable and not is_allowed:
        raise Question(
            f"{table.path}: {'; '.join(unusable[:MOST_NAMED])}",
            {
                "if columns were swapped, lost or put in other units": "mend the file",
                "to predict all the same, though the answers may be far off": "--allow-outside",
            },
        )
    if outside:
        more = f"; and {len(outside) - MOST_NAMED:,} more" if len(outside) > MOST_NAMED else ""
        shown = "; ".join(outside[:MOST_NAMED])
        note(f"{table.path}: some values lie far outside those of training: {shown}{more}")


def _is_seldom_empty(column: Column, rows: int) -> bool:
    """Tell whether training makes it unlikely that so many rows all lack a value."""
    share = column.gap_share
    if share is None:  # an older model knows only whether there were gaps
        share = float(column.has_gaps or "" in column.categories)
    return rows >= FEWEST_ROWS and share < SPARSE and share**rows < ALL_BY_CHANCE


def _written(column: Column, value: float) -> str:
    return str(np.datetime64(int(value), "D")) if column.kind == "date" else f"{value:,.6g}"

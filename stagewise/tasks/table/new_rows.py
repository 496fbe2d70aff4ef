"""Reading new rows as training did.

A cell's value follows from the cell, the model and the flags. Other rows can only stop the command.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from stagewise.core.console import Question, UserError, listed, note
from stagewise.tasks.table.cells import SIGN, STYLES, Missing, are_durations, present
from stagewise.tasks.table.encoding import LINEAR_WITHIN, Column
from stagewise.tasks.table.ingest.styles import DOTTED, PARAMETERS, answers_for, refuse_bare_numbers
from stagewise.tasks.table.ingest.table import Table, find_column
from stagewise.tasks.table.spec import PredictFlags

NEEDED_AS = "the model needs it"
BY_CHANCE = 0.01
PERCENT_POINTS = 2  # a column of larger numbers holds no shares


def columns_for(table: Table, facts: Mapping[str, Any], flags: PredictFlags) -> list[Column]:
    """Match the trained columns to this table's names, and stop at cells that would be misread."""
    columns, read, unseen = [], {}, {}
    for trained in facts["columns"]:
        name = find_column(table.path, table.columns, trained["name"], NEEDED_AS)
        columns.append(column := Column(**trained | {"name": name}))
        if column.kind == "category":
            if not flags.allow_unseen:
                unseen[name] = _count_unseen(table, column, facts["missing"])
            continue
        cells = present(table[name], column.kind, Missing(facts["missing"]))
        read[name] = _telling_cells(table, column, cells)
        if column.kind == "number":
            _check_units(table, column, cells, trained["name"] in facts.get("durations", ()))
        elif column.clock:
            _check_clock(table, column, cells)
    if counts := [f"{count:,} in {name}" for name, count in unseen.items() if count]:
        note(f"{table.path}: some categories were not seen in training: {listed(counts)}")
    return [
        replace(column, style=_style(table, column, columns, read, flags))
        if column.name in read
        else column
        for column in columns
    ]


def _telling_cells(table: Table, column: Column, cells: pd.Series) -> dict[str, pd.Series]:
    """Pick a cell that only one style reads, under that style, and under "" those that both do."""
    styles = STYLES[column.kind]
    first, second = (column.parse(cells, style) for style in styles)
    _refuse(
        table,
        cells[first.isna() & second.isna()],
        f"which is no {column.kind} like those in training; mend it, or leave it empty",
    )
    doubtful = cells[(first - second).abs() > 0]
    return {
        styles[0]: cells[second.isna()].iloc[:1],
        styles[1]: cells[first.isna()].iloc[:1],
        "": doubtful[~doubtful.str.match(DOTTED).duplicated()],
    }


def _style(
    table: Table,
    column: Column,
    columns: Collection[Column],
    read: Mapping[str, Mapping[str, pd.Series]],
    flags: PredictFlags,
) -> str:
    """Choose the style for the cells that read in two ways, such as 1,234 or 01/02/2024."""
    kind, doubtful = column.kind, read[column.name][""]
    is_typed = kind == table.stated.get(column.name) == "number"
    is_typed = is_typed and doubtful.str.match(DOTTED).any()  # as the file's own numbers are
    given = getattr(flags, PARAMETERS[kind])
    if doubtful.empty or given == "point" or (given and not is_typed):
        return given or column.style
    styles = [_usual_style(table, column, cell, is_typed) for cell in doubtful]
    doubt = f"{table.where(doubtful.index[0])}: {column.name} is {doubtful.iloc[0]!r}"
    doubt += ", which can be read in two ways"
    if all(styles) and len(set(styles)) == 1:
        (other,) = set(STYLES[kind]) - set(styles)
        witnesses = [column] if is_typed else _written_alike(table, column, columns, other)
        contrary = [read[witness.name][other] for witness in witnesses]
        cells = next((cells for cells in contrary if len(cells)), None)
        if cells is None or given:
            return styles[0]
        doubt += f", and {cells.name} {cells.iloc[0]!r} is not written as in training"
    raise Question(doubt, answers_for(kind, doubtful.iloc[0], "--{} {}"))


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


def _written_alike(
    table: Table, column: Column, columns: Collection[Column], other_style: str
) -> Iterator[Column]:
    """Yield the column, and those that would have the other style only if the whole file had."""
    yield column
    for witness in columns:
        is_text = table.stated.get(witness.name) != "number"
        if witness.kind == column.kind and witness.style != other_style and is_text:
            yield witness


def _check_units(table: Table, column: Column, cells: pd.Series, is_duration: bool) -> None:
    if is_duration:
        refuse_bare_numbers(table, cells)
    if is_duration or column.sign is None:
        return
    trained = f"had the sign {column.sign}" if column.sign else "were plain numbers"
    cause = f"but in training its values {trained}; write it as they were"
    _refuse(table, cells[are_durations(cells)], cause)
    has_sign, size = cells.str.contains(SIGN), abs(column.centre) + column.scale
    if column.sign:
        _refuse(table, cells[has_sign & ~cells.str.contains(column.sign, regex=False)], cause)
    elif size > PERCENT_POINTS:
        _refuse(table, cells[cells.str.endswith("%")], cause)
    if column.sign == "%":  # 0.12 is how a spreadsheet stores 12%, but 12 is not
        bare = column.parse(cells[~has_sign], column.style).abs()
        _refuse(table, cells[bare.index[bare > max(1, LINEAR_WITHIN * size)]], cause)


def _check_clock(table: Table, column: Column, cells: pd.Series) -> None:
    """Stop at numbers in a larger unit than in training, which all fall on the first days."""
    days = column.parse(cells, column.style)
    if column.centre > max(LINEAR_WITHIN * column.scale, 365):
        cause = f"but in training its dates were {column.clock}; write it as they were"
        _refuse(table, cells[days.between(0, 365, "neither") & cells.str.isdigit()], cause)


def _count_unseen(table: Table, column: Column, missing: Collection[str]) -> int:
    """Count the rows of new categories. Stop if training makes so many of them unlikely."""
    cells = table[column.name]
    values = column.values(cells, column.missing(missing))
    filled = values[values != ""]
    unseen = filled[column.codes(filled) == 0]
    are_most = len(unseen) > len(filled) * (1 + column.novelty) / 2
    if are_most and column.novelty ** unseen.nunique() < BY_CHANCE:
        new = listed(map(repr, cells[unseen.drop_duplicates().index]))
        known = listed(map(repr, filter(None, column.categories)), 6)
        raise Question(
            f"{table.path}: in {len(unseen):,} of {len(filled):,} rows, {column.name} has "
            f"categories that training never had: {new}",
            {
                "if they are other names for the trained ones": f"write them as {known}",
                f"if they are new, to predict without knowing {column.name}": "--allow-unseen",
            },
        )
    return len(unseen)


def _refuse(table: Table, cells: pd.Series, cause: str) -> None:
    if len(cells):
        raise UserError(
            f"{table.where(cells.index[0])}: {cells.name} is {cells.iloc[0]!r}, {cause}"
        )

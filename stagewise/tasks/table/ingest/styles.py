"""How a column to train on is written: what 1,234 is, and when 01/02/65 or 1670706912 was."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from stagewise.core.console import Question, UserError
from stagewise.tasks.table.cells import (
    CLOCKS,
    CURRENCY,
    DIGITS,
    FIRST_YEAR,
    SIGN,
    STYLES,
    Missing,
    are_durations,
    days_of_numbers,
    parse,
    present,
    short_years,
)
from stagewise.tasks.table.encoding import Column
from stagewise.tasks.table.ingest.kinds import glance_at
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.table import Table
from stagewise.tasks.table.rows import Kind

PARAMETERS = {"number": "decimal", "date": "dates"}
REMEDY = "mend it, list it in convert.missing, or give the column another type in convert.types"
DOTTED = r"[^/:]*\d\.\d"  # a number or a date, and not just its seconds
DOUBTFUL_YEARS = range(40, 70)  # two digits that are as likely of one century as of the other
CLEAR_GAP = 8  # years
USUAL_DAYS = 100, 50_000  # from 1970, of a column's median; no two clocks share such a number


def settle_styles(
    table: Table, kinds: Mapping[str, Kind], settings: Convert, first_years: Mapping[str, int]
) -> dict[str, Column]:
    """Settle how each column of numbers or dates is read. Every cell must be readable.

    A style that the settings give holds. Otherwise the column's cells decide, and then the other
    columns. If none does and it makes no difference, the style is "".
    """
    columns: dict[str, Column] = {}
    doubts, shown = {}, {kind: set[str]() for kind in STYLES}
    for name, kind in kinds.items():
        if kind not in STYLES:
            continue
        cells = present(table[name], kind, Missing(settings.missing))
        if kind == "date":
            if settings.dates == "auto":
                _refuse_short_years_first(table, cells)
            first_year = first_years.get(name) or _first_year(table, cells)
            column = Column(name, kind, first_year=first_year, clock=_clock(cells))
        else:
            column = Column(name, kind, sign=_sign(table, cells))
        given = getattr(settings, PARAMETERS[kind])
        tried = STYLES[kind] if given == "auto" else [given]
        if table.stated.get(name) == kind == "number" and not cells.str.contains(",").any():
            tried = ["point"]  # as the file's own numbers were spelled when they were read
        read = _readings(table, column, cells, tried)
        first, *second = read.values()
        if not second:
            shown[kind].add(min(read))
        elif (differ := first != second[0]).any():
            doubts[name] = cells[differ].iloc[:1]
        columns[name] = replace(column, style="" if second else min(read))
    if not table.separator:  # only in a text file does one program write all the numbers
        shown["number"].clear()
    for name, column in columns.items():
        style = column.style
        if not style and len(shown[column.kind]) == 1:
            (style,) = shown[column.kind]
        elif name in doubts:
            style = _by_custom(table, column.kind, doubts[name])
        separator = r"\d,\d" if style == "point" else r"\d\.\d"
        has_thousands = column.kind == "number" and table[name].str.contains(separator).any()
        columns[name] = replace(column, style=style, has_thousands=bool(has_thousands))
    return columns


def answers_for(kind: Kind, cell: str, form: str) -> dict[str, str]:
    """Give each reading of a cell with the parameter or flag for it, written in that `form`."""
    answers = {}
    for style in STYLES[kind]:
        value = parse(pd.Series([cell], dtype="str"), kind, style).iloc[0]
        meaning = f"{value:g}" if kind == "number" else style.replace("_", " ")
        answers[f"if it is {meaning}"] = form.format(PARAMETERS[kind], style)
    return answers


def refuse_bare_numbers(table: Table, cells: pd.Series) -> None:
    """Stop at a number among durations: pandas writes days to xlsx, and milliseconds to JSON."""
    bare = cells[~are_durations(cells) & cells.str.contains("[1-9]")]
    if len(bare):
        raise UserError(
            f"{table.where(bare.index[0])}: {cells.name} is {bare.iloc[0]!r}, which has no unit "
            "among durations; write it as they are, such as 01:30:00 or 2 days"
        )


def _by_custom(table: Table, kind: Kind, doubtful: pd.Series) -> str:
    """Choose the usual style for a column that reads in two ways, if nothing shows which."""
    cell = doubtful.iloc[0]
    if re.match(DOTTED, cell) and (kind == "date" or table.separator != ";"):
        return STYLES[kind][0]
    raise Question(
        f"{table.where(doubtful.index[0])}: {doubtful.name} is {cell!r}, which can be read in "
        "two ways",
        answers_for(kind, cell, "convert.{}: {}"),
    )


def _readings(
    table: Table, column: Column, cells: pd.Series, styles: Collection[str]
) -> dict[str, pd.Series]:
    """Parse the cells in each style that reads all of them."""
    first = cells.iloc[:100]  # which rule most wrong styles out, at little cost
    likely = [style for style in styles if not column.parse(first, style).hasnans] or styles
    read = {style: column.parse(cells, style) for style in likely}
    if whole := {style: values for style, values in read.items() if not values.hasnans}:
        return whole
    row = min((values.isna() for values in read.values()), key=pd.Series.sum).idxmax()
    remedy = REMEDY
    if row == cells.index[0]:
        remedy += ". If that row is a second one of the header, delete it"
    raise UserError(
        f"{table.where(row)}: {cells.name} is {cells[row]!r}, which is no {column.kind} like the "
        f"others; {remedy}"
    )


def _sign(table: Table, cells: pd.Series) -> str | None:
    """Find the sign of currency or percent that the numbers have. Two currencies are an error."""
    if not cells.str.contains(r"[^-+\d.,eE]").any():  # the usual case
        return ""
    if are_durations(cells).any():
        refuse_bare_numbers(table, cells)
        return None
    signed = cells[cells.str.contains(SIGN)]
    if signed.empty:
        return ""
    sign = re.findall(SIGN, signed.iloc[0])[0]
    others = signed[~signed.str.contains(sign, regex=False)]
    if len(others) and signed.str.contains(CURRENCY).any():
        raise UserError(
            f"{table.where(others.index[0])}: {cells.name} is {others.iloc[0]!r}, where others "
            f"have the sign {sign}; {REMEDY}"
        )
    if sign == "%" and len(signed) < len(cells):
        sizes = parse(cells.str.replace(",", "."), "number", "point").abs()
        bare = sizes.drop(signed.index)
        for row in bare.index[bare > max(1, sizes[signed.index].max())][:1]:
            raise UserError(
                f"{table.where(row)}: {cells.name} is {cells[row]!r}, where others have the sign "
                f"%; {REMEDY}"
            )
        return None
    return sign


def _clock(cells: pd.Series) -> str:
    """Find how a column of numbers gives its dates, or return "" for text."""
    numbers = parse(glance_at(cells), "number", "point")
    if not numbers.count() > len(numbers) / 2:
        return ""
    if days_of_numbers(numbers, DIGITS).count() > 0.8 * numbers[numbers != 0].count():
        return DIGITS
    median = numbers[numbers != 0].abs().median()
    if 10_000 < median < 80_000:
        return "Excel days"
    for clock, (per_day, zero) in CLOCKS.items():
        # Eight digits that are no YYYYMMDD are sooner DDMMYYYY than seconds of 1970.
        if not zero and median > 1e8 and USUAL_DAYS[0] < median / per_day < USUAL_DAYS[1]:
            return clock
    return ""


def _refuse_short_years_first(table: Table, cells: pd.Series) -> None:
    """Stop at dates such as 21-03-15, if their last part runs through the days of a month."""
    short = cells[cells.str.match(r"\d\d[-/.]\d\d[-/.]\d\d\b")]
    first, middle, last = short.str[:2], short.str[3:5], short.str[6:8]
    fits = middle.between("01", "12").all() and last.between("01", "31").all()
    if fits and last.nunique() > max(first.nunique(), 27):
        raise Question(
            f"{table.where(short.index[0])}: {cells.name} is {short.iloc[0]!r}, and the others "
            "suggest that its year comes first",
            {"if so": "write the years with four digits"}
            | answers_for("date", short.iloc[0], "convert.{}: {}"),
        )


def _first_year(table: Table, cells: pd.Series) -> int:
    """Choose the hundred years for two-digit ones, so that the column's years are one stretch."""
    short = short_years(cells)
    years = np.unique(short)
    if not np.isin(years, DOUBTFUL_YEARS).any():
        return FIRST_YEAR
    gaps = np.diff(years, append=years[0] + 100)
    widest, second = np.sort(np.append(gaps, 0))[[-1, -2]]
    first = int(years[(gaps.argmax() + 1) % len(years)])
    # A stretch that reaches the seventies starts in the 1900s.
    if widest >= max(CLEAR_GAP, 2 * second) and first + 100 - widest >= DOUBTFUL_YEARS.stop:
        return 1900 + first - int(widest) // 2
    row = short.isin(DOUBTFUL_YEARS).idxmax()
    line = f"convert.first_year: {{{json.dumps(cells.name, ensure_ascii=False)}: "
    past = 1900 + min(first, 30)
    raise Question(
        f"{table.where(row)}: {cells.name} is {cells[row]!r}, and the other years do not show its "
        "century",
        {f"if the years are {year} to {year + 99}": f"{line}{year}}}" for year in (past, 2000)},
    )

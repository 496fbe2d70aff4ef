"""How a column to train on is written: what 1,234 is, and when 01/02/65 or 1670706912 was."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from stagewise.core.console import Question, UserError
from stagewise.tasks.table.cells import (
    CLOCKS,
    CURRENCY,
    FIRST_YEAR,
    SIGN,
    STYLES,
    YYYYMMDD,
    Missing,
    are_durations,
    days_of_numbers,
    parse,
    present,
    short_years,
)
from stagewise.tasks.table.encoding import Column
from stagewise.tasks.table.ingest.kinds import glance_at
from stagewise.tasks.table.ingest.options import Convert, line_for_column
from stagewise.tasks.table.ingest.readers import Table
from stagewise.tasks.table.rows import Kind

PARAMETERS = {"number": "decimal", "date": "dates"}  # that give each kind's style
AS_PARAMETER, AS_FLAG = "convert.{}: {}", "--{} {}"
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
    columns, ambiguous = {}, {}
    shown = {kind: set[str]() for kind in STYLES}  # the styles of the columns that have only one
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

        readings = _readings(table, column, cells, _possible_styles(table, column, cells, settings))
        if len(readings) == 1:
            (style,) = readings
            column = replace(column, style=style)
            shown[kind].add(style)
        else:
            first, second = readings.values()
            if (first != second).any():
                ambiguous[name] = cells[first != second].head(1)
        columns[name] = column

    if not table.separator:  # only in a text file does one program write all the numbers
        shown["number"].clear()
    for name, column in columns.items():
        style = column.style
        if not style and len(shown[column.kind]) == 1:
            (style,) = shown[column.kind]
        elif name in ambiguous:
            style = _customary_style(table, column.kind, ambiguous[name])
        grouped = r"\d,\d" if style == "point" else r"\d\.\d"
        has_thousands = column.kind == "number" and table[name].str.contains(grouped).any()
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


def _possible_styles(
    table: Table, column: Column, cells: pd.Series, settings: Convert
) -> Sequence[str]:
    has_real_numbers = column.kind == table.stated.get(column.name) == "number"
    if has_real_numbers and not cells.str.contains(",").any():
        return ["point"]  # as the file's own numbers were spelled when they were read
    given = getattr(settings, PARAMETERS[column.kind])
    return STYLES[column.kind] if given == "auto" else [given]


def _readings(
    table: Table, column: Column, cells: pd.Series, styles: Sequence[str]
) -> dict[str, pd.Series]:
    """Parse the cells in each style that reads all of them, and stop if none does."""
    first = cells.head(100)  # which rule most wrong styles out, at little cost
    likely = [style for style in styles if not column.parse(first, style).hasnans] or styles
    readings = {style: column.parse(cells, style) for style in likely}
    if whole := {style: values for style, values in readings.items() if not values.hasnans}:
        return whole

    best = max(readings.values(), key=pd.Series.count)
    unread = cells[best.isna()]
    message = f"{table.quote(unread)}, which is no {column.kind} like the others; {REMEDY}"
    if unread.index[0] == cells.index[0]:
        message += ". If that row is a second one of the header, delete it"
    raise UserError(message)


def _customary_style(table: Table, kind: Kind, ambiguous: pd.Series) -> str:
    """Choose the usual style for a column that reads in two ways, if nothing shows which."""
    cell = ambiguous.iloc[0]
    if re.match(DOTTED, cell) and (kind == "date" or table.separator != ";"):
        return STYLES[kind][0]
    raise Question(
        f"{table.quote(ambiguous)}, which can be read in two ways",
        answers_for(kind, cell, AS_PARAMETER),
    )


# The unit of numbers


def _sign(table: Table, cells: pd.Series) -> str | None:
    """Find the numbers' sign of currency or percent: "" for none, and None for no single one.

    Two currencies are an error.
    """
    if not cells.str.contains(r"[^-+\d.,eE]").any():  # the usual case
        return ""
    if are_durations(cells).any():
        refuse_bare_numbers(table, cells)
        return None
    has_sign = cells.str.contains(SIGN)
    signed = cells[has_sign]
    if signed.empty:
        return ""

    sign = re.findall(SIGN, signed.iloc[0])[0]
    cause = f"where others have the sign {sign}; {REMEDY}"
    if signed.str.contains(CURRENCY).any():
        table.refuse(signed[~signed.str.contains(sign, regex=False)], cause)
    if sign == "%" and not has_sign.all():  # 0.12 may stand beside 12%, but 12 may not
        sizes = parse(cells.str.replace(",", "."), "number", "point").abs()
        table.refuse(cells[~has_sign & (sizes > max(1, sizes[has_sign].max()))], cause)
        return None
    return sign


def refuse_bare_numbers(table: Table, cells: pd.Series) -> None:
    """Stop at a number among durations: pandas writes days to xlsx, and milliseconds to JSON."""
    table.refuse(
        cells[~are_durations(cells) & cells.str.contains("[1-9]")],
        "which has no unit among durations; write it as they are, such as 01:30:00 or 2 days",
    )


# The clock and the century of dates


def _clock(cells: pd.Series) -> str:
    """Find how a column of numbers gives its dates, or return "" for text."""
    numbers = parse(glance_at(cells), "number", "point")
    if numbers.count() <= len(numbers) / 2:
        return ""
    nonzero = numbers[numbers != 0]
    if days_of_numbers(numbers, YYYYMMDD).count() > 0.8 * nonzero.count():
        return YYYYMMDD
    median = nonzero.abs().median()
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
            f"{table.quote(short)}, and the others suggest that its year comes first",
            {
                "if so": "write the years with four digits",
                **answers_for("date", short.iloc[0], AS_PARAMETER),
            },
        )


def _first_year(table: Table, cells: pd.Series) -> int:
    """Choose the hundred years for two-digit ones, so that the column's years are one stretch."""
    short = short_years(cells)
    is_doubtful = short.isin(DOUBTFUL_YEARS)
    if not is_doubtful.any():
        return FIRST_YEAR
    # On a circle of a hundred years, the stretch starts after the widest gap.
    years = np.unique(short)
    gaps = np.diff(years, append=years[0] + 100)
    second_widest, widest = np.sort(np.append(gaps, 0))[-2:]
    first = int(years[(gaps.argmax() + 1) % len(years)])
    last = first + 100 - widest
    # A stretch that reaches the seventies starts in the 1900s.
    if widest >= max(CLEAR_GAP, 2 * second_widest) and last >= DOUBTFUL_YEARS.stop:
        return 1900 + first - int(widest) // 2

    doubtful = cells[short.index[is_doubtful]]
    raise Question(
        f"{table.quote(doubtful)}, and the other years do not show its century",
        {
            f"if the years are {year} to {year + 99}": line_for_column(
                "first_year", cells.name, year
            )
            for year in (1900 + min(first, 30), 2000)
        },
    )

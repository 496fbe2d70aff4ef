"""Text cells as categories, numbers or dates. What cannot be read becomes NaN.

A cell is read by itself, whatever stands in the others. Arrow is called directly, because pandas'
cost per call is most of the time of a wide table.
"""

import re
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stagewise.tasks.table.rows import Kind

TEXT = pd.StringDtype("pyarrow", np.nan)
# The two ways in which each of these kinds is written.
STYLES: dict[Kind, tuple[str, ...]] = {
    "number": ("point", "comma"),
    "date": ("day_first", "month_first"),
}

NO_VALUE = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?")
# These are missing only among numbers or dates. As a category, `none` or `-` can mean something.
NO_NUMBER = (
    *("none", "missing", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "#div/0!", "#value!"),
    *("unknown", "#num!", "#ref!", "inf", "-inf", "infinity", "-infinity"),
)
MISSING_CATEGORY = pa.array(NO_VALUE)
MISSING_NUMBER = pa.array(NO_VALUE + NO_NUMBER)
NEEDLESS_ENDING = re.compile(r"^(-?\d+)[.,]00?$|(\w)\.$", re.ASCII)

SPACERS = (
    "[ '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}]"
)
CURRENCY = "[$€£¥₹]"
SIGN = f"{CURRENCY}|%"
NUMBER = r"[-+]?(\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})?({mark}\d*)?([eE][-+]?\d+)?"
# As pandas prints one or writes it to JSON, or a time of day.
DURATION = r"^-?(\d+ days?|(\d+ days? \+?)?\d+:\d\d:\d\d(\.\d+)?|P-?\d+DT\d+H\d+M[\d.]+S)$"
# Quick to check, and true of all that NUMBER would read, with any sign.
LIKE_A_NUMBER = r"^[^A-Za-z/]*\d[^A-DF-Za-df-z/]*$"

FIRST_YEAR = 1970  # of the hundred that two digits stand for, unless a column shows otherwise
MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
SHORT_DATE = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b"
DAY_AND_MONTH = rf"(?:\d[a-z]*[- ]{MONTH}|{MONTH}\.? \d\d?[a-z]*),?[- ]"
LONG_DATE = rf"(?i).*{DAY_AND_MONTH}.*\d{{4}}.*"
YEAR_FIRST = r"\d{4}[-/.](0?[1-9]|1[0-2])([-/.]\d\d?([T ].*)?)?"
SHORT_YEAR = (
    rf"(?i)^(?P<before>\d\d?[-/.]\d\d?[-/.]|.*{DAY_AND_MONTH})(?P<year>\d\d)(?P<after>[ ,T].*|)$"
)
YEAR = r"((?:1[5-9]|2[01])\d\d)"
WEEK = rf"^{YEAR}-?W(\d\d)$"
MONTH_AND_SHORT_YEAR = rf"(?i)^({MONTH})-(\d\d)$"  # as Excel shows a month
QUARTERS = {1: "01", 2: "04", 3: "07", 4: "10"}  # with their first months
# Other spellings, each with a usual one. A month or a quarter stands for its first day.
RESPELLED = {
    rf"(?i)^(\d\d?)({MONTH})(\d{{4}}|\d\d)(?:[: ](\d\d?:.*))?$": r"\1 \2 \3 \4",  # of SAS
    MONTH_AND_SHORT_YEAR: r"1 \1 \2",
    rf"(?i)^({MONTH})[- ]{YEAR}$": r"1 \1 \2",
    **{rf"(?i)^{YEAR}[- ]?Q{quarter}$": rf"\1-{month}" for quarter, month in QUARTERS.items()},
    **{rf"(?i)^Q{quarter}[- /]{YEAR}$": rf"\1-{month}" for quarter, month in QUARTERS.items()},
}
# Quick to check, and true of all that the patterns of dates would read.
LIKE_A_DATE = rf"(?i)^\d{{4}}([-/.]|[- ]?[QW])\d|^Q\d.\d{{4}}|^\d+[-/.]\d+[-/.]\d|{MONTH}.*\d"

YYYYMMDD = "YYYYMMDD"  # the digits may end after the year or the month, or go on to the second
# For each way to count time: its units in a day, and the day of its zero.
CLOCKS = {
    "Excel days": (1, -25_569),
    "Unix seconds": (86_400, 0),
    "Unix milliseconds": (86_400e3, 0),
    "Unix microseconds": (86_400e6, 0),
    "Unix nanoseconds": (86_400e9, 0),
}
CALENDAR = -719_162, 2_932_897  # the days of the years 1 to 9999


@dataclass(frozen=True)
class Missing:
    """How a column differs from the usual ways to write a missing value."""

    also: Collection[str] = ()
    spared: Collection[str] = ()  # such as NA, where it is a category; it is never a number


def present(cells: pd.Series, kind: Kind, missing: Missing) -> pd.Series:
    if kind in STYLES:
        marks = MISSING_NUMBER
    elif missing.spared:
        spared = set(map(label, missing.spared)) - {""}
        marks = pa.array([mark for mark in NO_VALUE if label(mark) not in spared])
    else:
        marks = MISSING_CATEGORY
    absent = np.asarray(pc.is_in(pc.utf8_lower(_text(cells)), marks))
    if missing.also:
        absent = absent | np.isin(labels(cells).to_numpy(), list(map(label, missing.also)))
    return cells[~absent] if absent.any() else cells


def parse(cells: pd.Series, kind: Kind, style: str, first_year: int = FIRST_YEAR) -> pd.Series:
    """Read the cells as numbers, with a duration in seconds, or as dates in days since 1970."""
    if kind == "number":
        return pd.Series(_numbers(_text(cells), style), cells.index, name=cells.name)
    if _any_matches(_text(cells), LIKE_A_DATE):
        return _days_of_text(cells, style, first_year)
    return pd.Series(np.nan, cells.index, name=cells.name)


def as_cells(text: pa.Array | pa.ChunkedArray, index: pd.Index, name: Hashable) -> pd.Series:
    """Wrap Arrow's text in a Series, without a copy."""
    return pd.Series(pd.arrays.ArrowStringArray(text, dtype=TEXT), index, name=name, copy=False)


def _text(cells: pd.Series) -> pa.Array:
    text = pa.array(cells.array)
    return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text


def _any_matches(text: pa.Array, pattern: str) -> bool:
    return bool(np.asarray(pc.match_substring_regex(text, pattern)).any())


# Categories


def labels(cells: pd.Series, known: Sequence[str] = ()) -> pd.Series:
    """Give each cell's category: a `known` one, or the first of them in any case, or its label."""
    coded = _text(cells).dictionary_encode()
    texts = coded.dictionary.to_pylist()
    names = list(map(label, texts))
    if any(name != name.casefold() for name in known):
        exact = set(known)
        in_any_case = {name.casefold(): name for name in reversed(known)}
        names = [
            spelled if spelled in exact else in_any_case.get(name, name)
            for spelled, name in zip(map(spelling, texts), names, strict=True)
        ]
    return as_cells(pa.array(names, pa.large_string()).take(coded.indices), cells.index, cells.name)


def label(text: str) -> str:
    """Spell a category one way: `New  York` is `new york`, `2.0` is `2`, and `Yes.` is `yes`."""
    return _tidied(normalize("NFKC", text).casefold())


def spelling(text: str) -> str:
    """Spell a category as `label` does, but in its own case."""
    return _tidied(normalize("NFKC", text))


def _tidied(text: str) -> str:
    return NEEDLESS_ENDING.sub(r"\1\2", " ".join(text.split()))


# Numbers


def are_durations(cells: pd.Series) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(_text(cells), DURATION))


def _numbers(text: pa.Array, style: str) -> NDArray[np.float64]:
    if style == "point" or not _any_matches(text, "[.,]"):
        with suppress(pa.ArrowInvalid):  # the usual case, and ten times as fast
            return _finite(text)

    is_duration = pc.fill_null(pc.match_substring_regex(text, DURATION), False)
    if np.any(is_duration):
        values = _numbers(pc.if_else(is_duration, "", text), style)
        durations = pd.to_timedelta(text.filter(is_duration).to_pylist(), errors="coerce")
        values[np.asarray(is_duration)] = durations / pd.Timedelta(seconds=1)
        return values
    if not _any_matches(text, LIKE_A_NUMBER):
        return np.full(len(text), np.nan)

    divisors = 1
    if _any_matches(text, r"[^-+\d.,eE]|-$"):
        text, divisors = _without_signs(text)
    mark, group = (".", ",") if style == "point" else (",", ".")
    shape = NUMBER.format(mark=f"[{mark}]", group=f"([{group}]|{SPACERS})")
    has_shape = pc.match_substring_regex(text, f"^{shape}$")
    has_digits = pc.match_substring_regex(text, r"^[-+]?[.,]?\d")
    text = pc.if_else(pc.and_(has_shape, has_digits), text, None)
    text = pc.replace_substring_regex(text, f"[{group}]|{SPACERS}", "")
    return _finite(pc.replace_substring(text, ",", ".")) / divisors


def _without_signs(text: pa.Array) -> tuple[pa.Array, Any]:
    """Take off signs of currency and percent, and give what each number is to be divided by."""
    replaced = pc.replace_substring_regex
    text = replaced(text, "[\N{MINUS SIGN}\N{EN DASH}]", "-")
    text = replaced(text, f"{SPACERS}?{CURRENCY}{SPACERS}?", "")
    text = replaced(text, r"^\((.+)\)$|^([\d.,]+)-$", r"-\1\2")  # as accountants write -7
    return replaced(text, f"{SPACERS}?%$", ""), np.where(pc.ends_with(text, "%"), 100, 1)


def _finite(text: pa.Array) -> NDArray[np.float64]:
    values = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)


# Dates


def days_of_numbers(numbers: pd.Series, clock: str) -> pd.Series:
    """Read numbers as days since 1970, by the digits YYYYMMDD or by one of the CLOCKS."""
    if clock == YYYYMMDD:
        digits = numbers.where(numbers % 1 == 0).map("{:.0f}".format).astype("str")
        digits = digits.where(digits.str.fullmatch(r"(1[5-9]|2[01]|99)\d\d(\d\d){0,5}"))
        digits = digits.mask(digits.str.len() == 4, digits + "01")
        digits = digits.mask(digits.str.len() == 6, digits + "01").str.ljust(14, "0")
        return _since_1970(digits.str[:8] + "T" + digits.str[8:], "ISO8601")
    per_day, zero = CLOCKS[clock]
    days = numbers / per_day + zero
    return days.where(days.between(*CALENDAR))


def short_years(cells: pd.Series) -> pd.Series:
    """Give the year of each date that has only two digits for it."""
    text = _respelled(cells)
    short = text[text.str.match(SHORT_YEAR)]
    return short.str.replace(SHORT_YEAR, r"\2", regex=True).astype(int)


def may_lack_years(cells: pd.Series) -> bool:
    """Tell whether the numbers in dates such as Jan-19 run as the days of a month do."""
    short = cells[cells.str.match(MONTH_AND_SHORT_YEAR)]
    months, numbers = short.str[:3], short.str[-2:]
    return numbers.between("01", "31").all() and numbers.nunique() > min(3 * months.nunique(), 27)


def _days_of_text(cells: pd.Series, order: str, first_year: int) -> pd.Series:
    """Read dates. `order` is day_first or month_first, for those such as 01/02/2024."""
    codes, distinct = cells.factorize()
    text = _with_centuries(_respelled(pd.Series(distinct)), first_year)
    year_first = r"\3-\2-\1" if order == "day_first" else r"\3-\1-\2"
    text = text.str.replace(SHORT_DATE, year_first, regex=True)
    # One date with nanoseconds would put the far years of all others out of range.
    text = text.str.replace(r"(:\d\d\.\d{6})\d+", r"\1", regex=True)
    is_ordered = text.str.fullmatch(YEAR_FIRST)
    days = _since_1970(text.where(is_ordered), "ISO8601")

    # Dates with a month's name, or with AM or PM, are read one by one, which is slow.
    has_words = text.str.fullmatch(LONG_DATE) | (is_ordered & text.str.contains("(?i)[ap]m"))
    is_left = days.isna() & has_words
    days[is_left] = _since_1970(text[is_left], "mixed")

    weeks = text[text.str.match(WEEK)].str.replace(WEEK, r"\1 \2 1", regex=True)
    days = days.fillna(_since_1970(weeks, "%G %V %u"))
    return pd.Series(days.to_numpy(float)[codes], cells.index, name=cells.name)


def _respelled(text: pd.Series) -> pd.Series:
    if text.str.match(r"(?i)\d*[- ]?[a-z]").any():  # which spares the usual dates the work
        for form, usual in RESPELLED.items():
            text = text.str.replace(form, usual, regex=True)
    return text.str.rstrip()


def _with_centuries(text: pd.Series, first_year: int) -> pd.Series:
    """Write the years in full, which dateutil would do by today's date."""
    short = text[text.str.match(SHORT_YEAR)]
    if short.empty:
        return text
    parts = short.str.extract(SHORT_YEAR)
    years = first_year + (parts["year"].astype(int) - first_year) % 100
    in_full = parts["before"] + years.astype("str") + parts["after"]
    return in_full.reindex(text.index).fillna(text)


def _since_1970(text: pd.Series, form: str) -> pd.Series:
    times = pd.to_datetime(text, format=form, errors="coerce", utc=True).dt.as_unit("us")
    # In nanoseconds, a date such as 9999-12-31 would overflow.
    return (times - pd.Timestamp(0, tz="UTC").as_unit("us")) / pd.Timedelta(days=1)

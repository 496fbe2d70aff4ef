"""Dates as days since 1970, from text or from numbers. What is no date becomes NaN."""

import pandas as pd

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
# Other spellings, each with a usual one. A month or a quarter stands for its first day.
RESPELLED = {
    rf"(?i)^(\d\d?)({MONTH})(\d{{4}}|\d\d)(?:[: ](\d\d?:.*))?$": r"\1 \2 \3 \4",  # of SAS
    MONTH_AND_SHORT_YEAR: r"1 \1 \2",
    rf"(?i)^({MONTH})[- ]{YEAR}$": r"1 \1 \2",
    **{rf"(?i)^{YEAR}[- ]?Q{n + 1}$": rf"\1-{3 * n + 1:02}" for n in range(4)},
    **{rf"(?i)^Q{n + 1}[- /]{YEAR}$": rf"\1-{3 * n + 1:02}" for n in range(4)},
}
# Quick to check, and true of all that the patterns above would read.
LIKE_A_DATE = rf"(?i)^\d{{4}}([-/.]|[- ]?[QW])\d|^Q\d.\d{{4}}|^\d+[-/.]\d+[-/.]\d|{MONTH}.*\d"

DIGITS = "YYYYMMDD"  # which may end after the year or the month, or go on to the second
# For each way to count time: its units in a day, and the day of its zero.
CLOCKS = {
    "Excel days": (1, -25_569),
    "Unix seconds": (86_400, 0),
    "Unix milliseconds": (86_400e3, 0),
    "Unix microseconds": (86_400e6, 0),
    "Unix nanoseconds": (86_400e9, 0),
}
CALENDAR = -719_162, 2_932_897  # the days of the years 1 to 9999


def days_of_text(cells: pd.Series, order: str, first_year: int) -> pd.Series:
    """Read dates. `order` is day_first or month_first, for those such as 01/02/2024."""
    codes, distinct = cells.factorize()
    text = _with_centuries(_respelled(pd.Series(distinct)), first_year)
    year_first = r"\3-\2-\1" if order == "day_first" else r"\3-\1-\2"
    text = text.str.replace(SHORT_DATE, year_first, regex=True)
    # One date with nanoseconds would put the far years of all others out of range.
    text = text.str.replace(r"(:\d\d\.\d{6})\d+", r"\1", regex=True)
    ordered = text.str.fullmatch(YEAR_FIRST)
    days = _since_1970(text.where(ordered), "ISO8601")
    # One by one, which is slow: with a month's name, or with AM or PM.
    rest = days.isna() & (text.str.fullmatch(LONG_DATE) | ordered & text.str.contains("(?i)[ap]m"))
    days[rest] = _since_1970(text[rest], "mixed")
    weeks = text[text.str.match(WEEK)].str.replace(WEEK, r"\1 \2 1", regex=True)
    days = days.fillna(_since_1970(weeks, "%G %V %u"))
    return pd.Series(days.to_numpy(float)[codes], cells.index, name=cells.name)


def days_of_numbers(numbers: pd.Series, clock: str) -> pd.Series:
    """Read numbers as DIGITS, or by one of the CLOCKS."""
    if clock == DIGITS:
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
    return (parts["before"] + years.astype("str") + parts["after"]).reindex(text.index).fillna(text)


def _since_1970(text: pd.Series, form: str) -> pd.Series:
    times = pd.to_datetime(text, format=form, errors="coerce", utc=True).dt.as_unit("us")
    # In nanoseconds, a date such as 9999-12-31 would overflow.
    return (times - pd.Timestamp(0, tz="UTC").as_unit("us")) / pd.Timedelta(days=1)

"""Text cells as numbers, dates or categories. What cannot be read becomes NaN."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from stages.table.ingest.options import Kind

# As a category, `none` or `-` can mean something.
NO_VALUE = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?")
NO_NUMBER = (
    *("none", "missing", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "#div/0!", "#value!"),
    *("#num!", "#ref!", "inf", "-inf", "infinity", "-infinity"),
)
STYLES = {"number": ("point", "comma"), "date": ("day_first", "month_first")}

SPACERS = (
    "[ '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}]"
)
CURRENCY = "[$€£¥₹]"
DIGITS = r"[-+]?(\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})?({mark}\d*)?([eE][-+]?\d+)?"
SHORT_DATE = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b"
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
LONG_DATE = rf"(?i).*(\d[a-z]*[- ]{MONTH}|{MONTH}\.? \d\d?[a-z]*),?[- ]\d\d.*"
YEAR_FIRST = r"\d{4}[-/.]\d\d?([-/.]\d\d?([T ].*)?)?"


def present(cells: pd.Series, kind: Kind, also_missing: Collection[str]) -> pd.Series:
    """Keep the cells that are not missing."""
    absent = cells.str.lower().isin([*NO_VALUE, *(NO_NUMBER if kind in STYLES else ())])
    if also_missing:
        absent |= labels(cells).isin(labels(pd.Series(list(also_missing), dtype="str")))
    return cells[~absent]


def parse(cells: pd.Series, kind: Kind, style: str) -> pd.Series:
    """Read the cells as numbers, or as dates in days since 1970."""
    return _numbers(cells, style) if kind == "number" else _days(cells, style)


def labels(cells: pd.Series) -> pd.Series:
    """Spell categories one way: `New  York` is `new york`, `2.0` is `2`, and `Yes.` is `yes`."""
    codes, distinct = cells.factorize()
    plain = distinct.str.normalize("NFKC").str.casefold().str.split().str.join(" ")
    plain = plain.astype("str").str.replace(r"^(-?\d+)[.,]00?$|(\w)\.$", r"\1\2", regex=True)
    return pd.Series(plain[codes], cells.index, name=cells.name)


def _numbers(cells: pd.Series, style: str) -> pd.Series:
    mark, group = (".", ",") if style == "point" else (",", ".")
    if style == "point":
        try:  # the usual case, and ten times as fast
            return _finite(cells)
        except ValueError:
            pass
    text = cells.str.replace("[\N{MINUS SIGN}\N{EN DASH}]", "-", regex=True)
    for priced in text[text.str.contains(CURRENCY)].iloc[:1]:  # another currency stays unread
        sign = re.findall(CURRENCY, priced)[0]
        text = text.str.replace(f"{SPACERS}?[{sign}]{SPACERS}?", "", regex=True)
    text = text.str.replace(r"^\((.+)\)$|^([\d.,]+)-$", r"-\1\2", regex=True)  # as accountants do
    percent = text.str.endswith("%")
    text = text.str.replace(f"{SPACERS}?%$", "", regex=True)
    shape = DIGITS.format(mark=f"[{mark}]", group=f"([{group}]|{SPACERS})")
    fits = text.str.fullmatch(shape) & text.str.match(r"[-+]?[.,]?\d")
    text = text[fits].str.replace(f"[{group}]|{SPACERS}", "", regex=True).str.replace(",", ".")
    return _finite(text).reindex(cells.index) / np.where(percent, 100, 1)


def _finite(text: pd.Series) -> pd.Series:
    values = text.astype("float64[pyarrow]").astype(float)
    return values.where(np.isfinite(values))


def _days(cells: pd.Series, style: str) -> pd.Series:
    codes, distinct = cells.factorize()
    text = pd.Series(distinct)
    year_first = r"\3-\2-\1" if style == "day_first" else r"\3-\1-\2"
    text = text.str.replace(SHORT_DATE, year_first, regex=True)
    for years, century in (("[7-9]", "19"), ("[0-6]", "20")):
        text = text.mask(text.str.match(years + r"\d-\d\d?-\d"), century + text)
        short_year = rf"^(\d\d?[- ][A-Za-z]+[- ])({years}\d)( |$)"
        text = text.str.replace(short_year, rf"\g<1>{century}\2\3", regex=True)
    ordered = text.str.fullmatch(YEAR_FIRST)
    days = _since_1970(text.where(ordered), "ISO8601")
    # One by one, which is slow: with a month's name, or with AM or PM.
    rest = days.isna() & (text.str.fullmatch(LONG_DATE) | ordered & text.str.contains("(?i)[ap]m"))
    days[rest] = _since_1970(text[rest], "mixed")
    return pd.Series(days.to_numpy(float)[codes], cells.index, name=cells.name)


def _since_1970(text: pd.Series, form: str) -> pd.Series:
    times = pd.to_datetime(text, format=form, errors="coerce", utc=True)
    return (times - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)

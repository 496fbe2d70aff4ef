"""Text cells as numbers, dates or categories. What cannot be read becomes NaN.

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

from stagewise.tasks.table.dataset.dates import FIRST_YEAR, LIKE_A_DATE, days_of_text
from stagewise.tasks.table.dataset.rows import Kind

# As a category, `none` or `-` can mean something.
NO_VALUE = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?")
NO_NUMBER = (
    *("none", "missing", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "#div/0!", "#value!"),
    *("unknown", "#num!", "#ref!", "inf", "-inf", "infinity", "-infinity"),
)
ABSENT = pa.array(NO_VALUE), pa.array(NO_VALUE + NO_NUMBER)
TEXT = pd.StringDtype("pyarrow", np.nan)
STYLES: dict[Kind, tuple[str, ...]] = {
    "number": ("point", "comma"),
    "date": ("day_first", "month_first"),
}

SPACERS = (
    "[ '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}]"
)
CURRENCY = "[$€£¥₹]"
SIGN = f"{CURRENCY}|%"
DIGITS = r"[-+]?(\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})?({mark}\d*)?([eE][-+]?\d+)?"
# As pandas prints one or writes it to JSON, or a time of day.
DURATION = r"^-?(\d+ days?|(\d+ days? \+?)?\d+:\d\d:\d\d(\.\d+)?|P-?\d+DT\d+H\d+M[\d.]+S)$"
# Quick to check, and true of all that the patterns above would read.
LIKE_A_NUMBER = r"^[^A-Za-z/]*\d[^A-DF-Za-df-z/]*$"
NEEDLESS_ENDING = re.compile(r"^(-?\d+)[.,]00?$|(\w)\.$", re.ASCII)


@dataclass(frozen=True)
class Missing:
    """How a column differs from the usual ways to write a missing value."""

    also: Collection[str] = ()
    spared: Collection[str] = ()  # such as NA, where it is a category; it is never a number


def present(cells: pd.Series, kind: Kind, missing: Missing) -> pd.Series:
    """Keep the cells that are not missing."""
    marks = ABSENT[kind in STYLES]
    if missing.spared and kind not in STYLES:
        spared = set(map(label, missing.spared)) - {""}
        marks = pa.array([it for it in NO_VALUE if label(it) not in spared])
    absent = np.asarray(pc.is_in(pc.utf8_lower(_text(cells)), marks))
    if missing.also:
        absent = absent | np.isin(labels(cells).to_numpy(), list(map(label, missing.also)))
    return cells[~absent] if absent.any() else cells


def parse(cells: pd.Series, kind: Kind, style: str, first_year: int = FIRST_YEAR) -> pd.Series:
    """Read the cells as numbers, with a duration in seconds, or as dates in days since 1970."""
    if kind == "number":
        return pd.Series(_numbers(_text(cells), style), cells.index, name=cells.name)
    if _any(_text(cells), LIKE_A_DATE):
        return days_of_text(cells, style, first_year)
    return pd.Series(np.nan, cells.index, name=cells.name)


def are_durations(cells: pd.Series) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(_text(cells), DURATION))


def labels(cells: pd.Series, known: Sequence[str] = ()) -> pd.Series:
    """Give each cell's category: a `known` one, or the first of them in any case, or its label."""
    coded = _text(cells).dictionary_encode()
    texts = coded.dictionary.to_pylist()
    names = list(map(label, texts))
    if any(name != name.casefold() for name in known):
        exact, in_any_case = set(known), {name.casefold(): name for name in reversed(known)}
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


def as_cells(text: pa.Array | pa.ChunkedArray, index: pd.Index, name: Hashable) -> pd.Series:
    return pd.Series(pd.arrays.ArrowStringArray(text, dtype=TEXT), index, name=name, copy=False)


def _text(cells: pd.Series) -> pa.Array:
    text = pa.array(cells.array)
    return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text


def _any(text: pa.Array, pattern: str) -> bool:
    return bool(np.asarray(pc.match_substring_regex(text, pattern)).any())


def _numbers(text: pa.Array, style: str) -> NDArray[np.float64]:
    mark, group = (".", ",") if style == "point" else (",", ".")
    if style == "point" or not _any(text, "[.,]"):
        with suppress(pa.ArrowInvalid):  # the usual case, and ten times as fast
            return _finite(text)
    timed = pc.fill_null(pc.match_substring_regex(text, DURATION), False)
    if np.any(timed):
        values = _numbers(pc.if_else(timed, "", text), style)
        durations = pd.to_timedelta(text.filter(timed).to_pylist(), errors="coerce")
        values[np.asarray(timed)] = durations / pd.Timedelta(seconds=1)
        return values
    if not _any(text, LIKE_A_NUMBER):
        return np.full(len(text), np.nan)
    scale = 1
    if _any(text, r"[^-+\d.,eE]|-$"):
        text, scale = _undecorated(text)
    shape = DIGITS.format(mark=f"[{mark}]", group=f"([{group}]|{SPACERS})")
    fits = (pc.match_substring_regex(text, it) for it in (f"^{shape}$", r"^[-+]?[.,]?\d"))
    text = pc.replace_substring_regex(
        pc.if_else(pc.and_(*fits), text, None), f"[{group}]|{SPACERS}", ""
    )
    return _finite(pc.replace_substring(text, ",", ".")) / scale


def _undecorated(text: pa.Array) -> tuple[pa.Array, Any]:
    """Take off signs of currency and percent, and give what each number is to be divided by."""
    replaced = pc.replace_substring_regex
    text = replaced(text, "[\N{MINUS SIGN}\N{EN DASH}]", "-")
    text = replaced(text, f"{SPACERS}?{CURRENCY}{SPACERS}?", "")
    text = replaced(text, r"^\((.+)\)$|^([\d.,]+)-$", r"-\1\2")  # as accountants do
    return replaced(text, f"{SPACERS}?%$", ""), np.where(pc.ends_with(text, "%"), 100, 1)


def _finite(text: pa.Array) -> NDArray[np.float64]:
    values = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)

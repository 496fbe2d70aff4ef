"""A list as Python, numpy, R, Spark, Postgres or Stack Exchange prints it into a cell."""

import ast
import csv
import json
import re
from contextlib import suppress
from warnings import catch_warnings

from stagewise.io.text import BadRecord

BRACKETED = re.compile(
    r"""\[(.*)]|\{(.*)}|\((['"\d][^,]*,.*|)\)|c\((.*)\)|(?:set\(|character\(0)()\)""", re.DOTALL
)
NUMPY_SCALAR = re.compile(r"""\bnp\.\w+\(('[^']*'|"[^"]*"|[^()]*)\)""")
USUAL_SEPARATOR = ";"
NULLS = "None", "nan", "NULL", "null"
R_MISSING = re.compile(r"(^|, )NA(?=,|$)")
# A string, with the spaces that numpy prints for a comma; or a missing item.
ITEM = re.compile(
    rf"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(\s+(?=['"]))?|\b(?:{"|".join(NULLS)})\b"""
)
NUMBERS = re.compile(r"(\s*([-+]?\d[\d.e+-]*+|True|False|\.\.\.))++\s*")
ANGLED = re.compile(r"(<[^<>]+>)+")
LOOKUP = re.compile(r"\d+;#\d*[^\d;][^;]*(;#\d+;#[^;]+)*")  # SharePoint's, with an id before each
SPARSE = re.compile(r"\((\d{1,5}), ?\[([\d, ]*)], ?\[([\d., ]*)]\)")  # a vector of Spark's


def parsed(text: str, separator: str | None) -> object:
    """Read a cell as the list or object that a program printed, or else split it."""
    separator = separator or USUAL_SEPARATOR
    if ANGLED.fullmatch(text):
        return text[1:-1].split("><")
    if sparse := SPARSE.fullmatch(text):
        size, *parts = sparse.groups()
        values = dict(zip(*(re.findall(r"[\d.]+", it) for it in parts), strict=False))
        return [_plain(values.get(str(place), "0")) for place in range(int(size))]
    if not (match := BRACKETED.fullmatch(text)):
        return _split(text, separator)
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    inner = NUMPY_SCALAR.sub(r"\1", match[match.lastindex or 0])
    if text[0] == "c":
        inner = R_MISSING.sub(r"\1NULL", inner)
    if text[0] == "{" and inner[:1] != "'" and not re.match(r"""("[^"]*"|\d+): """, inner):
        with suppress(csv.Error):  # as Postgres has it, where 250.10 may be a code
            cells = next(csv.reader([inner], escapechar="\\", skipinitialspace=True))
            return [it for it in cells if it not in NULLS]
    if NUMBERS.fullmatch(inner):
        if "..." in inner:
            raise BadRecord("numpy left out part of its tags, as `...`; save them as a list")
        return list(map(_plain, inner.split()))
    python = ITEM.sub(lambda it: (it[1] or "None") + "," * bool(it[2]), inner)
    errors = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    for spelling in (f"[{python}]", f"{{{python}}}"):
        with suppress(*errors), catch_warnings(action="ignore"):
            return ast.literal_eval(spelling)
    if text[0] == "(" or {*inner} & {*"[]{}"}:
        return _split(text, separator)
    items = (it.strip(' "') for it in inner.split(separator if separator in inner else ","))
    return [it for it in items if it not in NULLS]


def is_printed_list(text: str) -> bool:
    return bool(ANGLED.fullmatch(text) or BRACKETED.fullmatch(text))


def _split(text: str, separator: str) -> list[str]:
    """Split a text. `[a];[b]` gives what `[a]` and `[b]` do by themselves."""
    items = text.split(separator)
    if separator == ";#" and LOOKUP.fullmatch(text):
        return items[1::2]
    return [re.sub(r"^\s*\[([^][]+)]\s*$", r"\1", it) for it in items] if "[" in text else items


def _plain(number: str) -> str:
    return re.sub(r"\.0*$", "", number)

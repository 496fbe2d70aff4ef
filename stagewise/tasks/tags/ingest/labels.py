"""A list as Python, numpy, R, Spark, Postgres or Stack Exchange prints it into a cell."""

import ast
import csv
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from warnings import catch_warnings

from stagewise.io.records import Record
from stagewise.io.text import BadRecord
from stagewise.tasks.tags.ingest.settings import Fields, as_text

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


# How programs write a missing value into a text file.
NO_VALUE = frozenset(["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"])
SWITCHES = dict.fromkeys(["1", "true", "t", "yes", "y", "x"], True)
SWITCHES |= dict.fromkeys(["0", "false", "f", "no", "n", ""], False)


@dataclass(frozen=True)
class Marked:
    """A cell of a text file that stands for a missing value."""

    text: str


def marked_reason(mark: str) -> str:
    return f"with {mark} for tags"


def labels_of(record: Record, fields: Fields) -> list[str] | None:
    """Return the tags, each once, or None if nobody tagged the record."""
    if not isinstance(name := fields.labels, str):
        return _switched_on({it: record[it] for it in switch_fields(record, fields)}, fields)
    value = record.get(name)
    if isinstance(value, str):
        value = parsed(value.strip(), fields.separator)
    if value is None or value != value or isinstance(value, Marked):
        return None
    if isinstance(value, dict):
        return _switched_on({as_text(tag, name): it for tag, it in value.items()}, fields)
    items = [as_text(it, name) for it in (value if isinstance(value, list) else [value])]
    if fields.vectors:
        return _from_vector(places(items), fields)
    if fields.missing and any(items):
        return [it for it in dict.fromkeys(items) if it and it not in fields.missing] or None
    return list(dict.fromkeys(filter(None, items)))


def switch_fields(record: Record, fields: Fields) -> tuple[str, ...]:
    """List the record's fields that `convert.labels` names or matches."""
    others = "_key", "id", fields.id or "id", fields.year, *fields.text
    return _matching(tuple(record), tuple(fields.label_fields), others)


def switch(value: object) -> bool | None:
    """Read 0 or 1, however it is spelled, or else return None."""
    text = "" if value is None or value != value else str(value)
    return SWITCHES.get(re.sub(r"(?<=\d)[.,]0*$", "", text.strip().lower()))


def places(items: list[str]) -> list[str]:
    """Split a vector that came as one text, such as `1 0 1` or `101`."""
    if len(items) != 1:
        return items
    return list(items[0]) if items[0].isdigit() else re.split(r"[\s,;|]+", items[0])


@lru_cache
def _matching(
    names: tuple[str, ...], wanted: tuple[str, ...], others: tuple[str, ...]
) -> tuple[str, ...]:
    patterns = [it for it in wanted if "*" in it]
    matched = {it for it in names if any(fnmatchcase(it, p) for p in patterns)} - {*others}
    return tuple(name for name in names if name in wanted or name in matched)


def _switched_on(values: dict[str, object], fields: Fields) -> list[str] | None:
    """List the names with a 1. If all are blank, nobody has tagged the record."""
    tags, is_known = [], False
    for name, value in values.items():
        if (is_on := switch(value)) is None:
            if (text := str(value).strip()) in NO_VALUE or text.removesuffix(
                ".0"
            ) in fields.missing:
                return None
            raise BadRecord(f"{name} is {str(value)[:40]!r}, where a tag needs 0 or 1")
        tags += [name] * is_on
        is_known |= bool(as_text(value, name))
    return tags if is_known else None


def _from_vector(items: list[str], fields: Fields) -> list[str] | None:
    names = fields.vectors if isinstance(fields.vectors, list) else [*map(str, range(len(items)))]
    if not any(items):
        return None
    if len(names) != len(items):
        raise BadRecord(f"its vector has {len(items)} places, and convert.vectors {len(names)}")
    try:
        return _switched_on(dict(zip(names, items, strict=True)), fields)
    except BadRecord as error:
        raise BadRecord(f"in its vector, place {error}") from None

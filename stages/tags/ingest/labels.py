"""A record's tags, from a list, a text, a vector, or a field for each tag."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from warnings import catch_warnings

from stages.formats.text.broken import BadRecord
from stages.tags.ingest.fields import Fields, Record, as_text

# How programs write a missing value into a text file.
NO_VALUE = frozenset(["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"])
SWITCHES = dict.fromkeys(["1", "true", "t", "yes", "y", "x"], True)
SWITCHES |= dict.fromkeys(["0", "false", "f", "no", "n", ""], False)
# As Python, numpy, Postgres and R print a list.
BRACKETED = re.compile(
    r"""\[(.*)]|\{(.*)}|\((['"\d][^,]*,.*|)\)|c\((.*)\)|(?:set\(|character\(0)()\)""", re.DOTALL
)
NUMPY_SCALAR = re.compile(r"""\bnp\.\w+\(('[^']*'|"[^"]*"|[^()]*)\)""")
QUOTED = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(\s+(?=['"]))?""")
NUMBERS = re.compile(r"(\s*([-+]?\d[\d.e+-]*+|True|False|\.\.\.))++\s*")
ANGLED = re.compile(r"(<[^<>]+>)+")  # as Stack Exchange has them


@dataclass(frozen=True)
class Marked:
    """A cell of a text file that stands for a missing value."""

    text: str


def labels_of(record: Record, fields: Fields) -> list[str] | None:
    """Return the tags, each once, or None if nobody tagged the record."""
    if not isinstance(name := fields.labels, str):
        return _switched_on((name, record[name]) for name in switch_fields(record, fields))
    value = record.get(name)
    if isinstance(value, str):
        value = parsed(value.strip(), fields.separator)
    if value is None or value != value or isinstance(value, Marked):
        return None
    if isinstance(value, dict):
        return _switched_on((as_text(tag, name), it) for tag, it in value.items())
    items = [as_text(it, name) for it in (value if isinstance(value, list) else [value])]
    if fields.vectors:
        return _from_vector(places(items), fields)
    if fields.missing and any(items):
        return [it for it in dict.fromkeys(items) if it and it not in fields.missing] or None
    return list(dict.fromkeys(filter(None, items)))


def switch_fields(record: Record, fields: Fields) -> tuple[str, ...]:
    """List the record's fields that `convert.labels` names or matches."""
    others = "_key", "id", fields.id, fields.year, *fields.text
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


def parsed(text: str, separator: str) -> object:
    """Read a cell as the list or object that a program printed, or else split it."""
    if ANGLED.fullmatch(text):
        return text[1:-1].split("><")
    if not (match := BRACKETED.fullmatch(text)):
        return text.split(separator)
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    inner = NUMPY_SCALAR.sub(r"\1", match[match.lastindex or 0])
    if NUMBERS.fullmatch(inner):
        if "..." in inner:
            raise BadRecord("numpy left out part of its tags, as `...`; save them as a list")
        return [re.sub(r"\.0*$", "", it) for it in inner.split()]
    with_commas = QUOTED.sub(lambda it: it[1] + "," * bool(it[2]), inner)  # numpy prints none
    errors = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    for spelling in (f"[{with_commas}]", text):
        with suppress(*errors), catch_warnings(action="ignore"):
            if isinstance(value := ast.literal_eval(spelling), list | dict):
                return value
    if text[0] == "(" or {*inner} & {*"[]{}"}:
        return text.split(separator)
    return [it.strip(' "') for it in inner.split(separator if separator in inner else ",")]


@lru_cache
def _matching(
    names: tuple[str, ...], wanted: tuple[str, ...], others: tuple[str, ...]
) -> tuple[str, ...]:
    patterns = [it for it in wanted if "*" in it]
    matched = {it for it in names if any(fnmatchcase(it, p) for p in patterns)} - {*others}
    return tuple(name for name in names if name in wanted or name in matched)


def _switched_on(values: Iterable[tuple[str, object]]) -> list[str] | None:
    tags, is_known = [], False
    for name, value in values:
        if (is_on := switch(value)) is None:
            if str(value).strip() in NO_VALUE:
                return None
            raise BadRecord(f"{name} is {str(value)[:40]!r}, where a tag needs 0 or 1")
        tags += [name] * is_on
        is_known |= value is not None and value == value
    return tags if is_known else None


def _from_vector(items: list[str], fields: Fields) -> list[str] | None:
    names = fields.vectors if isinstance(fields.vectors, list) else [*map(str, range(len(items)))]
    if not any(items):
        return None
    if len(names) != len(items):
        raise BadRecord(f"its vector has {len(items)} places, and convert.vectors {len(names)}")
    try:
        return _switched_on(zip(names, items, strict=True))
    except BadRecord as error:
        raise BadRecord(f"in its vector, place {error}") from None

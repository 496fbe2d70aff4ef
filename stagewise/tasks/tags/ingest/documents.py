"""Documents, from the records of the user's files: their ids, texts and tags.

Tags may come as a list, a text, a vector, or a field for each tag. A cell may hold a list as
Python, numpy, R, Spark, Postgres or Stack Exchange prints one.
"""

import ast
import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar
from warnings import catch_warnings

import msgspec

from stagewise.core.console import UserError, listed, note
from stagewise.core.nesting import TooDeep, parse_json
from stagewise.core.splits import SPLITS, Split, id_hash
from stagewise.io import delimited
from stagewise.io.paths import PARQUET, WORKBOOK, files_below, refuse_delta
from stagewise.io.records import JSON_SUFFIXES, Grid, Reading, Record, open_records
from stagewise.io.split_files import file_split, split_sheets, with_other_splits
from stagewise.io.text import (
    NO_HEADER,
    PACKED_SUFFIXES,
    BadRecord,
    Dialect,
    Rejects,
    letters,
    likeness,
    plain_name,
    text_of,
    whole_letters,
)
from stagewise.tasks.tags.ingest.settings import Convert, Fields

TEXT_SUFFIXES = (*JSON_SUFFIXES, *delimited.SUFFIXES)
YEAR = re.compile(r"(?<!\d)(1[5-9]|20)\d\d(?=\D|\Z|[01]\d[0-3]\d\Z)")
NO_ID = re.compile(r"|nan|-?inf|n/?a|null|none|#n/a|#[a-z/0]+[!?]|\\n|<na>", re.IGNORECASE)
USUAL_SEPARATOR = ";"
# How programs write a missing value into a text file, and into a printed list.
NO_VALUE = frozenset(["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"])
NULLS = "None", "nan", "NULL", "null"
BOOLEANS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "x"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n", ""], False),
}

# [a, b], {a, b}, ('a', 'b'), R's c("a", "b"), and the empty set() and character(0).
BRACKETED = re.compile(
    r"""\[(.*)]|\{(.*)}|\((['"\d][^,]*,.*|)\)|c\((.*)\)|(?:set\(|character\(0)()\)""", re.DOTALL
)
ANGLED = re.compile(r"(<[^<>]+>)+")  # Stack Exchange's
LOOKUP = re.compile(r"\d+;#\d*[^\d;][^;]*(;#\d+;#[^;]+)*")  # SharePoint's, with an id before each
SPARSE = re.compile(r"\((\d{1,5}), ?\[([\d, ]*)], ?\[([\d., ]*)]\)")  # a vector of Spark's
NUMPY_SCALAR = re.compile(r"""\bnp\.\w+\(('[^']*'|"[^"]*"|[^()]*)\)""")
NUMPY_NUMBERS = re.compile(r"(\s*([-+]?\d[\d.e+-]*+|True|False|\.\.\.))++\s*")
R_MISSING = re.compile(r"(^|, )NA(?=,|$)")
PYTHON_BRACES = re.compile(r"""'|("[^"]*"|\d+): """)  # how a set or a dict starts
# A string, with the spaces that numpy prints for a comma; or a missing item.
ITEM = re.compile(
    rf"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(\s+(?=['"]))?|\b(?:{"|".join(NULLS)})\b"""
)
LITERAL_ERRORS = ValueError, SyntaxError, TypeError, RecursionError, MemoryError

T = TypeVar("T")
Files = dict[Path, Split | None]  # with the splits that they name


class Document(NamedTuple):
    id: str
    text: str
    labels: list[str] | None  # None if nobody tagged it
    year: int | None

    def line(self) -> bytes:
        return msgspec.json.encode(self._asdict())


def to_document(record: Record, fields: Fields) -> Document:
    name, text = id_and_text(record, fields)
    year = YEAR.search(str(record.get(fields.year)))
    return Document(name, text, labels_of(record, fields), int(year[0]) if year else None)


def id_and_text(record: Record, fields: Fields) -> tuple[str, str]:
    """Join the record's texts by line breaks, and find its id, or else make one of the text."""
    parts = [as_text(record.get(field), field) for field in fields.text]
    text = "\n".join(filter(None, parts))
    if fields.id:
        for field in (fields.id, "id"):
            name = as_text(record.get(field), field)
            if not NO_ID.fullmatch(name):
                return name, text
    return f"{id_hash(text):016x}", text


def resembles(name: str, other: str) -> bool:
    """Tell whether one field may be the other renamed, as abstract is abstractText."""
    short, long = sorted([letters(name), letters(other)], key=len)
    return (len(short) > 3 and short in long) or SequenceMatcher(None, short, long).ratio() > 0.8


def read_records(
    path: Path,
    fields: Fields,
    convert: Callable[[Record], T],
    rejects: Rejects,
    dialect: Dialect | None = None,
) -> Iterator[T]:
    """Convert each record of a file. In delimited text, tags such as `NA` become a MissingMark."""
    reading = Reading(
        fields.names, dialect or fields.dialect, rejects, key=fields.key, classes=fields.tag_column
    )
    records = open_records(path, reading)
    if not isinstance(records, Grid):
        return records.map(convert)
    table = records.table
    if not likeness(table.header, fields.names)[0]:
        start = (table.separator or ",").join(table.header)[:200]
        hint = f"; {NO_HEADER}" if table.line else ""
        raise UserError(
            f"{path}: has none of the columns {listed(fields.names, 8)}; it starts {start!r}. "
            f"Name its own in convert.text and in convert.labels{hint}"
        )
    # A workbook has a missing value of its own, and only text has no other way to say so.
    if not table.separator or not isinstance(fields.labels, str):
        return records.map(convert)
    column, marks = fields.labels, NO_VALUE.difference(fields.not_missing)

    def convert_marked(record: Record) -> T:
        cell = record.get(column, "").strip()
        if cell in marks:
            record[column] = MissingMark(cell)
        return convert(record)

    return records.map(convert_marked)


def data_files(source: Path) -> list[Path]:
    """List a folder's text files or, if it has none, its Parquet files or else its workbooks.

    A split that those lack is taken in any format.
    """
    if not source.is_dir():
        return [source]
    refuse_delta(source)
    files = [path for path in files_below(source) if _may_hold_data(source, path)]
    found = [path for path in files if _is_text(path)]
    for suffixes in (PARQUET, WORKBOOK):
        found = found or [path for path in files if path.suffix.lower() in suffixes]
    found = with_other_splits(source, found, files)
    if not found:
        raise UserError(f"{source}: holds no JSON, JSON Lines, CSV, TSV, Parquet or xlsx file")
    return found


def _may_hold_data(folder: Path, path: Path) -> bool:
    is_hidden = any(part.startswith("~$") for part in path.relative_to(folder).parts)
    if is_hidden or not path.is_file():
        return False
    return path.stat().st_size > 0 or not path.name.startswith("part")  # Spark leaves empty ones


def _is_text(path: Path) -> bool:
    if path.suffix.lower() not in (*TEXT_SUFFIXES, *PACKED_SUFFIXES):
        return False
    return plain_name(path).suffix in TEXT_SUFFIXES


def source_files(settings: Convert) -> Files:
    """List the files with the splits that they name. Test is first, so it keeps a repeated id."""
    source = Path(settings.source)
    if not source.is_dir():
        if titles := split_sheets(source):
            raise UserError(
                f"{source}: its sheets {listed(titles)} name a split, and only one is read; save "
                "each as a file of that name in a folder, and give the folder as convert.source"
            )
        return {source: None}

    files = data_files(source)
    named = {path: split for path in files if (split := file_split(source, path))}
    if "train" not in named.values():
        if len(named) in (0, len(files)) or settings.split == "year":
            return dict.fromkeys(files)
        named = {path: named.get(path, "train") for path in files}
    if settings.split == "year":
        raise UserError(f"{source}: its files name the split, so convert.split cannot be year")
    if others := [path.name for path in files if path not in named]:
        note(f"{source}: passed over {listed(others)}, which name no split")
    test_first = sorted(named, key=lambda path: -SPLITS.index(named[path]))
    return {path: named[path] for path in test_first}


@dataclass(frozen=True)
class MissingMark:
    """A cell of a text file that stands for a missing value, such as `NA`."""

    text: str

    @property
    def reason(self) -> str:
        """Say why its record is left out."""
        return f"with {self.text} for tags"


def labels_of(record: Record, fields: Fields) -> list[str] | None:
    """Return the tags, each once, or None if nobody tagged the record."""
    if not isinstance(fields.labels, str):
        others = "_key", "id", fields.id or "id", fields.year, *fields.text
        columns = _matching_columns(tuple(record), tuple(fields.labels), others)
        return _from_indicators({column: record[column] for column in columns}, fields)

    value = record.get(fields.labels)
    if isinstance(value, str):
        value = parse_cell(value.strip(), fields.separator)
    if _is_null(value) or isinstance(value, MissingMark):
        return None
    if isinstance(value, dict):
        indicators = {as_text(tag, fields.labels): flag for tag, flag in value.items()}
        return _from_indicators(indicators, fields)

    values = value if isinstance(value, list) else [value]
    items = [as_text(item, fields.labels) for item in values]
    if fields.vectors:
        return _from_vector(split_vector(items), fields)
    tags = [tag for tag in dict.fromkeys(items) if tag]
    if tags and fields.missing:
        return [tag for tag in tags if tag not in fields.missing] or None
    return tags


def as_text(value: object, field: str) -> str:
    """Write any value of a record as text, without outer spaces. A missing one is empty."""
    if isinstance(value, str):
        return whole_letters(value).strip()
    if isinstance(value, list):
        parts = [as_text(part, field) for part in value]
        return " ".join(filter(None, parts))
    if isinstance(value, dict):
        raise BadRecord(f"{field} holds an object, where text is expected")
    if isinstance(value, bytes):
        return text_of(value).strip()
    if _is_null(value):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_boolean(value: object) -> bool | None:
    """Read 0 or 1, however it is spelled, or else return None."""
    text = "" if _is_null(value) else str(value).strip().lower()
    return BOOLEANS.get(re.sub(r"(?<=\d)[.,]0*$", "", text))


def _is_null(value: object) -> bool:
    return value is None or value != value  # pandas writes NaN for null


def split_vector(items: list[str]) -> list[str]:
    """Split a vector that came as one text, such as `1 0 1` or `101`."""
    if len(items) != 1:
        return items
    return list(items[0]) if items[0].isdigit() else re.split(r"[\s,;|]+", items[0])


@lru_cache
def _matching_columns(
    names: tuple[str, ...], wanted: tuple[str, ...], others: tuple[str, ...]
) -> tuple[str, ...]:
    """Pick the names that are wanted, or that match a wanted pattern and are none of `others`."""
    patterns = [pattern for pattern in wanted if "*" in pattern]
    columns = []
    for name in names:
        is_matched = any(fnmatchcase(name, pattern) for pattern in patterns)
        if name in wanted or (is_matched and name not in others):
            columns.append(name)
    return tuple(columns)


def _from_indicators(values: dict[str, object], fields: Fields) -> list[str] | None:
    """List the names with a 1. If all are blank, nobody has tagged the record."""
    tags = []
    for name, value in values.items():
        is_on = as_boolean(value)
        if is_on is None:
            text = str(value).strip()
            if text in NO_VALUE or text.removesuffix(".0") in fields.missing:
                return None
            raise BadRecord(f"{name} is {str(value)[:40]!r}, where a tag needs 0 or 1")
        if is_on:
            tags.append(name)
    return tags if any(as_text(value, name) for name, value in values.items()) else None


def _from_vector(items: list[str], fields: Fields) -> list[str] | None:
    if not any(items):
        return None
    places = [str(place) for place in range(len(items))]
    names = fields.vectors if isinstance(fields.vectors, list) else places
    if len(names) != len(items):
        raise BadRecord(f"its vector has {len(items)} places, and convert.vectors {len(names)}")
    try:
        return _from_indicators(dict(zip(names, items, strict=True)), fields)
    except BadRecord as error:
        raise BadRecord(f"in its vector, place {error}") from None


def is_printed_list(text: str) -> bool:
    return bool(ANGLED.fullmatch(text) or BRACKETED.fullmatch(text))


def parse_cell(text: str, separator: str | None) -> object:
    """Read a cell as the list or object that a program printed, or else split it."""
    separator = separator or USUAL_SEPARATOR
    if ANGLED.fullmatch(text):
        return text[1:-1].split("><")
    if sparse := SPARSE.fullmatch(text):
        return _dense_vector(*sparse.groups())
    if bracketed := BRACKETED.fullmatch(text):
        return _parse_bracketed(text, bracketed[bracketed.lastindex or 0], separator)
    return _split(text, separator)


def _parse_bracketed(text: str, inner: str, separator: str) -> object:
    """Try each program's way to print a list, from the strictest to the loosest."""
    try:
        return parse_json(text)
    except TooDeep as error:
        raise BadRecord(f"its tags are {error}") from None
    except ValueError:
        pass  # it is no JSON

    inner = NUMPY_SCALAR.sub(r"\1", inner)
    if text.startswith("c"):
        inner = R_MISSING.sub(r"\1NULL", inner)
    if text.startswith("{") and not PYTHON_BRACES.match(inner):
        with suppress(csv.Error):  # as Postgres has it, where 250.10 may be a code
            cells = next(csv.reader([inner], escapechar="\\", skipinitialspace=True))
            return [cell for cell in cells if cell not in NULLS]

    if NUMPY_NUMBERS.fullmatch(inner):
        if "..." in inner:
            raise BadRecord("numpy left out part of its tags, as `...`; save them as a list")
        return [_without_zero_decimals(number) for number in inner.split()]

    python = ITEM.sub(_as_python_item, inner)
    for literal in (f"[{python}]", f"{{{python}}}"):
        with suppress(*LITERAL_ERRORS), catch_warnings(action="ignore"):
            return ast.literal_eval(literal)

    if text.startswith("(") or set(inner) & set("[]{}"):
        return _split(text, separator)
    items = [item.strip(' "') for item in inner.split(separator if separator in inner else ",")]
    return [item for item in items if item not in NULLS]


def _as_python_item(match: re.Match[str]) -> str:
    string, spaces = match.groups()
    return (string or "None") + ("," if spaces else "")


def _dense_vector(size: str, places: str, values: str) -> list[str]:
    by_place = dict(zip(re.findall(r"\d+", places), re.findall(r"[\d.]+", values), strict=False))
    return [_without_zero_decimals(by_place.get(str(place), "0")) for place in range(int(size))]


def _split(text: str, separator: str) -> list[str]:
    """Split a text. `[a];[b]` gives what `[a]` and `[b]` do by themselves."""
    items = text.split(separator)
    if separator == ";#" and LOOKUP.fullmatch(text):
        return items[1::2]
    if "[" in text:
        return [re.sub(r"^\s*\[([^][]+)]\s*$", r"\1", item) for item in items]
    return items


def _without_zero_decimals(number: str) -> str:
    return re.sub(r"\.0*$", "", number)

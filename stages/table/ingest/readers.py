"""A table file as chunks of text cells, each indexed by its place in the file."""

import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import pyarrow as pa

from stages.console import UserError, counted, explaining, listed, note, warn
from stages.formats.json.columns import table_records
from stages.formats.json.layout import LINE_SUFFIXES
from stages.formats.json.records import read_json
from stages.formats.text.broken import BadRecord
from stages.formats.text.decoding import plain_name, text_of, whole_letters
from stages.formats.text.delimited import read_delimited
from stages.formats.text.header import NO_HEADER, Dialect, Headed, letters, likeness, named_width
from stages.formats.typed import parquet, suffixes

CHUNK_CELLS = 500_000
FEWEST_ROWS = 1000  # in a chunk, as each of its columns has a cost of its own
MOST_COLUMNS = 100_000
JSON_SUFFIXES = (".json", *LINE_SUFFIXES)

Stated = Literal["number", "text", "category", "nested"]


@dataclass(frozen=True)
class Cells:
    columns: list[str]
    chunks: Iterator[pd.DataFrame]
    place: str  # what the index counts
    separator: str | None = None  # if the file is text, which has no types
    stated: dict[str, Stated] = field(default_factory=dict)  # what the file says of a column
    unread: dict[str, str] = field(default_factory=dict)  # what a column has in place of values
    parts: Sequence[str] = ()  # the files of a folder


def read_file(path: Path, wanted: Collection[str], dialect: Dialect, sheet: str | None) -> Cells:
    """Open a table by its suffix. The header is the line with the most of the `wanted` names."""
    suffix = path.suffix.lower()
    if suffix in suffixes.WORKBOOK:
        return _workbook(path, wanted, dialect, sheet)
    if suffix in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path}: save it as xlsx or CSV")
    if sheet:
        raise UserError(f"{path}: is no xlsx file, so it has no sheet {sheet!r} (convert.sheet)")
    if suffix in suffixes.PARQUET:
        return _parquet(path)
    if plain_name(path).suffix in JSON_SUFFIXES:
        return _records(path, wanted, dialect)
    text = read_delimited(path, lambda cells: likeness(cells, wanted), dialect=dialect)
    names = _names(path, text.header)
    return Cells(names, _chunked(_below(path, text, "line"), names), "line", text.separator)


def read_frame(path: Path, frame: pd.DataFrame) -> Cells:
    """Take a DataFrame as a file with its types would give it. `path` names it in messages."""
    names = _names(path, list(map(str, frame.columns)))
    numeric = (name for name, it in zip(names, frame.dtypes, strict=True) if it.kind in "iuf")
    frame, size = frame.set_axis(names, axis=1).reset_index(drop=True), rows_at_once(names)
    chunks = (frame[at : at + size].astype("str").fillna("") for at in range(0, len(frame), size))
    return Cells(names, chunks, "row", None, dict.fromkeys(numeric, "number"))


def rows_at_once(columns: Sequence[str]) -> int:
    return max(CHUNK_CELLS // max(len(columns), 1) + 1, FEWEST_ROWS)


def _workbook(path: Path, wanted: Collection[str], dialect: Dialect, sheet: str | None) -> Cells:
    from stages.formats.typed.workbook import read_workbook  # openpyxl is slow to import

    book = read_workbook(path, wanted, dialect, sheet)
    names = _names(path, book.header)
    stated: dict[str, Stated] = {names[place]: "number" for place in book.numeric}
    unread = {names[place]: cause for place, cause in book.unread.items()}
    return Cells(names, _chunked(_below(path, book, "row"), names), "row", None, stated, unread)


def _parquet(path: Path) -> Cells:
    def chunks() -> Iterator[pd.DataFrame]:
        done = 0
        for batch in parquet.batches(path, file, rows_at_once(names)):
            with explaining(path, "has a value that cannot be read", *parquet.ERRORS):
                flat = pa.table(list(map(_flattened, batch)), names)
                frame = flat.to_pandas(integer_object_nulls=True).astype("str").fillna("")
            yield frame.set_axis(frame.index + done + 1)
            done += len(frame)

    file = parquet.open_parquet(path)
    columns = parquet.columns_of(path, file)
    names, types = _names(path, [name for name, _ in columns]), [kind for _, kind in columns]
    stated = {name: it for name, it in zip(names, map(_stated, types), strict=True) if it}
    if "number" not in stated.values():  # then whatever wrote it knew no types
        stated = {name: it for name, it in stated.items() if it != "text"}
    return Cells(names, chunks(), "row", None, stated)


def _flattened(column: pa.Array) -> pa.Array:
    if pa.types.is_decimal(column.type):
        return pa.array(
            [None if it is None else f"{it:f}" for it in column.to_pylist()], pa.string()
        )
    if not pa.types.is_nested(column.type):
        return column
    return pa.array(list(map(_cell, column.to_pylist())), pa.large_string())


def _stated(kind: pa.DataType) -> Stated | None:
    tests: dict[Stated, list[Callable[[Any], bool]]] = {
        "number": [pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal],
        "text": [pa.types.is_string, pa.types.is_large_string],
        "category": [pa.types.is_dictionary],
        "nested": [pa.types.is_nested],
    }
    return next((name for name, own in tests.items() if any(test(kind) for test in own)), None)


def _records(path: Path, wanted: Collection[str], dialect: Dialect) -> Cells:
    def read(convert: Callable[[Any], Any]) -> Iterator[Any]:
        if (records := table_records(path, wanted, dialect)) is None:
            return read_json(path, lambda record, _: convert(record))
        return map(convert, records)

    def types(record: object) -> tuple[tuple[str, type], ...]:
        if not isinstance(record, dict):
            raise BadRecord("the record is not an object with fields")
        return tuple((key, type(it) if it == it else type(None)) for key, it in record.items())

    held = {pair: None for pairs in read(types) for pair in pairs}
    keys = list(dict.fromkeys(key for key, _ in held))
    absent = [name for name in wanted if letters(name) not in map(letters, keys)]
    if 0 < len(absent) < len(wanted):  # JSON may write a missing cell by leaving out its key
        warn(f"{path}: no record has {listed(absent)}, which is taken as missing")
        keys += absent
    names = _names(path, keys)
    kinds: dict[type, Stated] = {int: "number", float: "number", list: "nested", dict: "nested"}
    name_of = dict(zip(keys, names, strict=True))
    stated = {name_of[key]: kinds[kind] for key, kind in held if kind in kinds}
    rows = read(lambda record: [_cell(record.get(key)) for key in keys])
    return Cells(names, _chunked(enumerate(rows, 1), names), "record", None, stated)


def _cell(value: object) -> str:
    if isinstance(value, str):
        return whole_letters(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return json.dumps(value, default=lambda it: text_of(it) if type(it) is bytes else str(it))


def _below(path: Path, table: Headed, place: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows below the header, without blank lines, remarks and the header's repeats."""
    width, named = len(table.header), named_width(table.header)
    remarks, short = [], []
    for number, cells, _ in table.rows:
        is_blank = len(cells) < max(named, 2) and not "".join(cells).strip()
        if is_blank or (table.line and cells == table.header):
            continue
        if len(cells) < named and (cells[0].startswith("#") or len(cells) == 1):
            remarks.append(str(number))
        else:
            short += [str(number)] * (len(cells) < named)
            yield number, cells[:width] + [""] * (width - len(cells))
    if remarks:
        note(f"{path}: passed over {counted(len(remarks), 'remark')}: {place} {listed(remarks)}")
    if short:
        warn(f"{path}: too few cells in {place} {listed(short)}; the last count as missing")


def _names(path: Path, header: Sequence[str]) -> list[str]:
    if len(header) > MOST_COLUMNS:
        raise UserError(f"{path}: has {len(header):,} columns, and the limit is {MOST_COLUMNS:,}")
    plain = (" ".join(whole_letters(cell).split()) for cell in header)
    names = [name or f"unnamed {n}" for n, name in enumerate(plain, 1)]
    for twice in (name for name, count in Counter(names).items() if count > 1):
        raise UserError(
            f"{path}: there are two columns named {twice!r}; rename one or, {NO_HEADER}"
        )
    return names


def _chunked(rows: Iterable[tuple[int, list[str]]], names: list[str]) -> Iterator[pd.DataFrame]:
    rows = iter(rows)
    while some := dict(islice(rows, rows_at_once(names))):
        yield pd.DataFrame(list(some.values()), list(some), names, dtype="str")

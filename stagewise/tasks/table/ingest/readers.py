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

from stagewise.core.console import UserError, explaining, listed
from stagewise.io import parquet
from stagewise.io.records import Grid, ParquetRecords, Reading, Record, Records, open_records
from stagewise.io.text import NO_HEADER, BadRecord, letters, text_of, whole_letters

CHUNK_CELLS = 500_000
FEWEST_ROWS = 1000  # in a chunk, as each of its columns has a cost of its own
MOST_COLUMNS = 100_000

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


def read_file(path: Path, reading: Reading) -> Cells:
    records = open_records(path, reading)
    if isinstance(records, Grid):
        return _grid(records)
    return (
        _parquet(path, reading.classes) if isinstance(records, ParquetRecords) else _json(records)
    )


def read_frame(path: Path, frame: pd.DataFrame) -> Cells:
    """Take a DataFrame as a file with its types would give it. `path` names it in messages."""
    names = _names(path, list(map(str, frame.columns)))
    numeric = (name for name, it in zip(names, frame.dtypes, strict=True) if it.kind in "iuf")
    frame, size = frame.set_axis(names, axis=1).reset_index(drop=True), rows_at_once(names)
    chunks = (frame[at : at + size].astype("str").fillna("") for at in range(0, len(frame), size))
    return Cells(names, chunks, "row", None, dict.fromkeys(numeric, "number"))


def rows_at_once(columns: Sequence[str]) -> int:
    return max(CHUNK_CELLS // max(len(columns), 1) + 1, FEWEST_ROWS)


def _grid(grid: Grid) -> Cells:
    table, names = grid.table, _names(grid.path, grid.table.header)
    chunks = _chunked(((number, cells) for number, cells, _ in grid.rows()), names)
    stated: dict[str, Stated] = {names[place]: "number" for place in table.numeric}
    unread = {names[place]: cause for place, cause in table.unread.items()}
    return Cells(names, chunks, grid.place, table.separator or None, stated, unread)


def _parquet(path: Path, classes: str | None) -> Cells:
    def chunks() -> Iterator[pd.DataFrame]:
        done = 0
        for batch in parquet.batches(path, file, rows_at_once(names), classes):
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


def _json(records: Records) -> Cells:
    def types(record: Record) -> tuple[tuple[str, type], ...]:
        return tuple((key, type(it) if it == it else type(None)) for key, it in record.items())

    def cells(record: Record) -> list[str]:
        if not record.keys() >= needed:
            _refuse_gaps(record, needed, sparse, usual)
        return [_cell(record.get(key)) for key in keys]

    held: Counter[tuple[str, type]] = Counter()
    count = 0
    for pairs in records.map(types):
        held.update(pairs)
        count += 1
    uses: Counter[str] = Counter()
    for (key, _), times in held.items():
        uses[key] += times
    reading, keys, names = records.reading, list(uses), _names(records.path, list(uses))
    needed = _keys_for(reading.wanted if reading.complete else (), keys)
    needed -= parquet.partition_of(records.path).keys()
    sparse = _keys_for(reading.dialect.sparse, keys)
    usual = {key for key in keys if uses[key] == count} | {*reading.dialect.answers}
    kinds: dict[type, Stated] = {int: "number", float: "number", list: "nested", dict: "nested"}
    name_of = dict(zip(keys, names, strict=True))
    stated = {name_of[key]: kinds[kind] for key, kind in held if kind in kinds}
    return Cells(names, _chunked(enumerate(records.map(cells), 1), names), "record", None, stated)


def _keys_for(names: Iterable[str], keys: Collection[str]) -> set[str]:
    """Spell each name as the records do."""
    spelled = {letters(key): key for key in keys}
    return {name if name in keys else spelled.get(letters(name), name) for name in names}


def _refuse_gaps(record: Record, needed: set[str], sparse: set[str], usual: set[str]) -> None:
    """Refuse a record that lacks a key, unless that is `sparse` and nothing took its place."""
    absent, strange = needed - record.keys(), record.keys() - needed - usual
    if strange or not absent <= sparse:
        instead = f", but has {listed(sorted(strange))}" if strange else ""
        raise BadRecord(
            f"has no {listed(sorted(absent))}, which the model needs{instead}; a missing value "
            "needs null"
        )


def _cell(value: object) -> str:
    if isinstance(value, str):
        return whole_letters(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return json.dumps(value, default=lambda it: text_of(it) if type(it) is bytes else str(it))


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

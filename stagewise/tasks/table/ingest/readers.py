"""A table file as chunks of text cells, each indexed by its place in the file."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field, replace
from functools import partial
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any, Literal
from zipfile import is_zipfile

import pandas as pd
import pyarrow as pa

from stagewise.core.console import UserError, explaining, listed, note
from stagewise.io import delimited, parquet, paths as suffixes
from stagewise.io.paths import natural_key
from stagewise.io.records import (
    JSON_SUFFIXES,
    Grid,
    ParquetRecords,
    Reading,
    Record,
    Records,
    open_records,
)
from stagewise.io.split_files import file_split, with_other_splits
from stagewise.io.text import NO_HEADER, BadRecord, letters, plain_name, text_of, whole_letters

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


KINDS = {"Parquet": suffixes.PARQUET, "CSV": delimited.SUFFIXES, "JSON": JSON_SUFFIXES}
SUBMISSION = re.compile(r"(?i)(sample|gender).?submission|submission\.")  # as Kaggle has one
PER_PART = 10**12  # a row's index is its place in its part, plus this for each part before


def part_files(source: Path) -> list[Path]:
    """List a table's files. Names that start with `.` or `_` are the writer's own notes."""
    if not source.is_dir():
        return [source]
    suffixes.refuse_delta(source)
    below = (it for it in source.rglob("*") if it.is_file() and it.stat().st_size)
    files = [it for it in below if all(n[0] not in "._" for n in it.relative_to(source).parts)]
    files = [it for it in files if not SUBMISSION.match(it.name)] or files
    files.sort(key=lambda it: [natural_key(name) for name in it.parts])
    suffix = {it: plain_name(it).suffix for it in files if not is_zipfile(it)}
    kinds = {kind: [it for it in suffix if suffix[it] in KINDS[kind]] for kind in KINDS}
    chosen = with_other_splits(source, next(filter(None, kinds.values()), []), files)
    if not {*kinds["CSV"]} <= {*chosen}:
        raise UserError(f"{source}: holds both Parquet and CSV files; name one, or part them")
    if not chosen:
        raise UserError(f"{source}: holds no Parquet, CSV or JSON parts; name the table's file")
    return chosen


def read_folder(folder: Path, reading: Reading) -> Cells:
    names = [path.relative_to(folder) for path in part_files(folder)]
    if others := sorted(
        {it.name for it in folder.glob("[!._]*.*")} - {it.parts[0] for it in names}
    ):
        note(f"{folder}: passed over {listed(others)}")
    parts = {name.as_posix(): partial(read_file, folder / name, reading) for name in names}
    return _joined(folder, parts, reading.classes)


def read_sheets(path: Path, titles: list[str], reading: Reading) -> Cells:
    parts = {title: partial(read_file, path, replace(reading, sheet=title)) for title in titles}
    return _joined(path, parts, reading.classes)


def _joined(source: Path, parts: Mapping[str, Callable[[], Cells]], target: str | None) -> Cells:
    """Read the parts one after another. Folders such as `site=north` add a column."""
    held_out = [name for name in parts if file_split(source, source / name) in ("valid", "test")]
    lead = min(parts, key=held_out.__contains__)
    first = parts[lead]()
    if target and letters(target) in map(letters, first.columns):
        inputs = {name for name in first.columns if letters(name) != letters(target)}
        with redirect_stderr(StringIO()):  # the full reading will say it
            unlabelled = [name for name in held_out if inputs.issuperset(parts[name]().columns)]
        if unlabelled:
            note(f"{source}: passed over {listed(unlabelled)}, with no column {target} to score by")
            parts = {name: read for name, read in parts.items() if name not in unlabelled}
    is_json = first.place == "record"  # where a part leaves out the keys that it has no value for
    later = (key for name in parts if is_json and name != lead for key in parts[name]().columns)
    columns = list(dict.fromkeys([*first.columns, *later, *parquet.partition_of(Path(lead))]))

    def chunks() -> Iterator[pd.DataFrame]:
        for number, (name, read) in enumerate(parts.items()):
            part, shared = first if name == lead else read(), parquet.partition_of(Path(name))
            odd = sorted({*part.columns, *shared} ^ {*columns})
            if odd and not (is_json and part.place == "record"):
                raise UserError(
                    f"{source / name}: only one of it and {lead} has {listed(odd)}; the parts of "
                    "a table must have the same columns, so mend it or move it away"
                )
            for chunk in part.chunks:
                added = {key: shared.get(key, "") for key in columns if key not in chunk}
                yield chunk.assign(**added)[columns].set_axis(chunk.index + number * PER_PART)

    return replace(first, columns=columns, chunks=chunks(), parts=list(parts))

"""A table as chunks of text cells, from a file, a DataFrame, a folder or a workbook's sheets."""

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
from typing import Literal
from zipfile import is_zipfile

import pandas as pd
import pyarrow as pa

from stagewise.core.console import UserError, explaining, listed, note
from stagewise.io import delimited, parquet
from stagewise.io.paths import PARQUET, natural_key, refuse_delta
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

Stated = Literal["number", "text", "category", "nested"]  # what a file with types says of a column

CHUNK_CELLS = 500_000
FEWEST_ROWS = 1000  # in a chunk, as each of its columns has a cost of its own
MOST_COLUMNS = 100_000
PER_PART = 10**12  # a row's index is its place in its part, plus this for each part before
SUBMISSION = re.compile(r"(?i)(sample|gender).?submission|submission\.")  # as Kaggle has one
JSON_TYPES: dict[type, Stated] = {int: "number", float: "number", list: "nested", dict: "nested"}


@dataclass(frozen=True)
class Cells:
    """A table that is being read. Each chunk is indexed by its rows' places in the file."""

    columns: list[str]
    chunks: Iterator[pd.DataFrame]
    place: str  # what the index counts: line, row or record
    separator: str | None = None  # if the file is text, which has no types
    stated: dict[str, Stated] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)  # what a column has in place of values
    parts: Sequence[str] = ()  # the files of a folder, or the sheets of a workbook


def read_file(path: Path, reading: Reading) -> Cells:
    records = open_records(path, reading)
    if isinstance(records, Grid):
        return _read_grid(records)
    if isinstance(records, ParquetRecords):
        return _read_parquet(path, reading.classes)
    return _read_json(records)


def read_frame(path: Path, frame: pd.DataFrame) -> Cells:
    """Take a DataFrame as a file with its types would give it. `path` names it in messages."""
    names = column_names(path, list(map(str, frame.columns)))
    frame = frame.set_axis(names, axis=1).reset_index(drop=True)
    numeric = [name for name, dtype in frame.dtypes.items() if dtype.kind in "iuf"]
    size = rows_at_once(names)
    chunks = (_as_text(frame[start : start + size]) for start in range(0, len(frame), size))
    return Cells(names, chunks, "row", stated=dict.fromkeys(numeric, "number"))


def column_names(path: Path, header: Sequence[str]) -> list[str]:
    """Tidy the header's spacing, and name the columns that have no name."""
    if len(header) > MOST_COLUMNS:
        raise UserError(f"{path}: has {len(header):,} columns, and the limit is {MOST_COLUMNS:,}")
    tidied = (" ".join(whole_letters(cell).split()) for cell in header)
    names = [name or f"unnamed {number}" for number, name in enumerate(tidied, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(
                f"{path}: there are two columns named {name!r}; rename one or, {NO_HEADER}"
            )
    return names


def rows_at_once(columns: Sequence[str]) -> int:
    return max(CHUNK_CELLS // max(len(columns), 1) + 1, FEWEST_ROWS)


def _as_text(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.astype("str").fillna("")


def _in_chunks(rows: Iterable[tuple[int, list[str]]], names: list[str]) -> Iterator[pd.DataFrame]:
    """Gather rows, each given with its place, into DataFrames."""
    rows = iter(rows)
    while by_place := dict(islice(rows, rows_at_once(names))):
        yield pd.DataFrame(list(by_place.values()), list(by_place), names, dtype="str")


def _read_grid(grid: Grid) -> Cells:
    """Read delimited text, or a workbook's sheet."""
    table = grid.table
    names = column_names(grid.path, table.header)
    chunks = _in_chunks(((number, cells) for number, cells, _ in grid.rows()), names)
    stated: dict[str, Stated] = {names[place]: "number" for place in table.numeric}
    unread = {names[place]: cause for place, cause in table.unread.items()}
    return Cells(names, chunks, grid.place, table.separator or None, stated, unread)


# Parquet


def _read_parquet(path: Path, classes: str | None) -> Cells:
    file = parquet.open_parquet(path)
    columns = parquet.columns_of(path, file)
    names = column_names(path, [name for name, _ in columns])
    stated: dict[str, Stated] = {}
    for name, (_, arrow_type) in zip(names, columns, strict=True):
        if kind := _stated_by(arrow_type):
            stated[name] = kind
    if "number" not in stated.values():  # then whatever wrote it knew no types
        stated = {name: kind for name, kind in stated.items() if kind != "text"}

    def chunks() -> Iterator[pd.DataFrame]:
        done = 0
        for batch in parquet.batches(path, file, rows_at_once(names), classes):
            with explaining(path, "has a value that cannot be read", *parquet.ERRORS):
                flat = pa.table(list(map(_flattened, batch)), names)
                frame = _as_text(flat.to_pandas(integer_object_nulls=True))
            yield frame.set_axis(frame.index + done + 1)
            done += len(frame)

    return Cells(names, chunks(), "row", stated=stated)


def _stated_by(arrow_type: pa.DataType) -> Stated | None:
    types = pa.types
    if (
        types.is_integer(arrow_type)
        or types.is_floating(arrow_type)
        or types.is_decimal(arrow_type)
    ):
        return "number"
    if types.is_string(arrow_type) or types.is_large_string(arrow_type):
        return "text"
    if types.is_dictionary(arrow_type):
        return "category"
    return "nested" if types.is_nested(arrow_type) else None


def _flattened(column: pa.Array) -> pa.Array:
    """Write decimals in full, and lists and structures as JSON."""
    if pa.types.is_decimal(column.type):
        texts = [None if value is None else f"{value:f}" for value in column.to_pylist()]
        return pa.array(texts, pa.string())
    if pa.types.is_nested(column.type):
        return pa.array(list(map(_cell, column.to_pylist())), pa.large_string())
    return column


# JSON


def _read_json(records: Records) -> Cells:
    """Read records in two passes: the first finds all the keys, and their types."""
    uses_by_type: Counter[tuple[str, type]] = Counter()
    count = 0
    for keys_and_types in records.map(_keys_and_types):
        uses_by_type.update(keys_and_types)
        count += 1
    uses: Counter[str] = Counter()
    for (key, _), times in uses_by_type.items():
        uses[key] += times

    keys = list(uses)
    names = column_names(records.path, keys)
    name_of = dict(zip(keys, names, strict=True))
    stated = {name_of[key]: JSON_TYPES[kind] for key, kind in uses_by_type if kind in JSON_TYPES}

    reading = records.reading
    needed = _as_keys(reading.wanted if reading.complete else (), keys)
    needed -= parquet.partition_of(records.path).keys()
    sparse = _as_keys(reading.dialect.sparse, keys)
    usual = {key for key in keys if uses[key] == count} | set(reading.dialect.answers)

    def cells(record: Record) -> list[str]:
        if not record.keys() >= needed:
            _refuse_lacking_keys(record, needed, sparse, usual)
        return [_cell(record.get(key)) for key in keys]

    chunks = _in_chunks(enumerate(records.map(cells), 1), names)
    return Cells(names, chunks, "record", stated=stated)


def _keys_and_types(record: Record) -> list[tuple[str, type]]:
    """List a record's keys with their values' types. NaN, which differs from itself, is null."""
    return [(key, type(value if value == value else None)) for key, value in record.items()]


def _as_keys(names: Iterable[str], keys: Collection[str]) -> set[str]:
    """Spell each name as the records do."""
    spelled = {letters(key): key for key in keys}
    return {name if name in keys else spelled.get(letters(name), name) for name in names}


def _refuse_lacking_keys(
    record: Record, needed: set[str], sparse: set[str], usual: set[str]
) -> None:
    """Refuse a record that lacks a key, unless that is `sparse` and nothing took its place."""
    absent = needed - record.keys()
    strange = record.keys() - needed - usual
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
    return json.dumps(value, default=_beyond_json)


def _beyond_json(value: object) -> str:
    return text_of(value) if isinstance(value, bytes) else str(value)


# Parts: a folder as Spark, Dask and pandas write one, or a workbook's sheets

Parts = Mapping[str, Callable[[], Cells]]  # by name, the function that opens each


def part_files(source: Path) -> list[Path]:
    """List a table's files: those of one format, and those of any other split in another."""
    if not source.is_dir():
        return [source]
    refuse_delta(source)
    files = [path for path in source.rglob("*") if _may_be_part(source, path)]
    files = [path for path in files if not SUBMISSION.match(path.name)] or files
    files.sort(key=lambda path: list(map(natural_key, path.parts)))
    unzipped = [path for path in files if not is_zipfile(path)]

    def ending_in(suffixes: Collection[str]) -> list[Path]:
        return [path for path in unzipped if plain_name(path).suffix in suffixes]

    csv_files = ending_in(delimited.SUFFIXES)
    chosen = ending_in(PARQUET) or csv_files or ending_in(JSON_SUFFIXES)
    chosen = with_other_splits(source, chosen, files)
    if not set(csv_files) <= set(chosen):
        raise UserError(f"{source}: holds both Parquet and CSV files; name one, or part them")
    if not chosen:
        raise UserError(f"{source}: holds no Parquet, CSV or JSON parts; name the table's file")
    return chosen


def _may_be_part(folder: Path, path: Path) -> bool:
    """Rule out empty files, and the writer's own notes, whose names start with `.` or `_`."""
    is_note = any(name.startswith((".", "_")) for name in path.relative_to(folder).parts)
    return path.is_file() and path.stat().st_size > 0 and not is_note


def read_folder(folder: Path, reading: Reading) -> Cells:
    names = [path.relative_to(folder) for path in part_files(folder)]
    others = {path.name for path in folder.glob("[!._]*.*")} - {name.parts[0] for name in names}
    if others:
        note(f"{folder}: passed over {listed(sorted(others))}")
    parts = {name.as_posix(): partial(read_file, folder / name, reading) for name in names}
    return _joined(folder, parts, reading.classes)


def read_sheets(path: Path, titles: list[str], reading: Reading) -> Cells:
    parts = {title: partial(read_file, path, replace(reading, sheet=title)) for title in titles}
    return _joined(path, parts, reading.classes)


def _joined(source: Path, parts: Parts, target: str | None) -> Cells:
    """Read the parts one after another. Folders such as `site=north` add a column."""
    held_out = [name for name in parts if file_split(source, source / name) in ("valid", "test")]
    # The first part of train says which columns there are.
    lead_name = min(parts, key=lambda name: name in held_out)
    lead = parts[lead_name]()
    if target and letters(target) in map(letters, lead.columns):
        inputs = {name for name in lead.columns if letters(name) != letters(target)}
        with redirect_stderr(StringIO()):  # the full reading will say it
            unlabelled = [name for name in held_out if inputs.issuperset(parts[name]().columns)]
        if unlabelled:
            note(f"{source}: passed over {listed(unlabelled)}, with no column {target} to score by")
            parts = {name: read for name, read in parts.items() if name not in unlabelled}

    columns = list(lead.columns)
    is_json = lead.place == "record"  # where a part leaves out the keys that it has no value for
    if is_json:
        for name, read in parts.items():
            if name != lead_name:
                columns += read().columns
    columns = list(dict.fromkeys([*columns, *parquet.partition_of(Path(lead_name))]))

    def chunks() -> Iterator[pd.DataFrame]:
        for number, (name, read) in enumerate(parts.items()):
            part = lead if name == lead_name else read()
            from_path = parquet.partition_of(Path(name))
            odd = sorted({*part.columns, *from_path} ^ set(columns))
            if odd and not (is_json and part.place == "record"):
                raise UserError(
                    f"{source / name}: only one of it and {lead_name} has {listed(odd)}; the parts "
                    "of a table must have the same columns, so mend it or move it away"
                )
            for chunk in part.chunks:
                added = {key: from_path.get(key, "") for key in columns if key not in chunk}
                yield chunk.assign(**added)[columns].set_axis(chunk.index + number * PER_PART)

    return replace(lead, columns=columns, chunks=chunks(), parts=list(parts))

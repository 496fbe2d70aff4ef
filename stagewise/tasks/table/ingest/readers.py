"""A table as chunks of text cells, from a file, a DataFrame, a folder or a workbook's sheets."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stderr
from dataclasses import dataclass, field, replace
from functools import partial
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Literal
from zipfile import is_zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.parquet import ParquetFile, ParquetWriter

from stagewise.core.console import Question, UserError, explaining, listed, note
from stagewise.core.dvc_files import require_hashed
from stagewise.core.files import writing
from stagewise.core.params import suggest
from stagewise.io import delimited, parquet
from stagewise.io.paths import PARQUET, files_below, natural_key, refuse_delta
from stagewise.io.records import (
    JSON_SUFFIXES,
    Grid,
    ParquetRecords,
    Reading,
    Record,
    Records,
    open_records,
)
from stagewise.io.split_files import file_split, split_sheets, with_other_splits
from stagewise.io.text import (
    NO_HEADER,
    BadRecord,
    Dialect,
    letters,
    likeness,
    plain_name,
    text_of,
    whole_letters,
)
from stagewise.tasks.table.cells import as_cells
from stagewise.tasks.table.ingest.options import Convert

Stated = Literal["number", "text", "category", "nested"]  # what a file with types says of a column

CHUNK_CELLS = 500_000
FEWEST_ROWS = 1000  # in a chunk, as each of its columns has a cost of its own
MOST_COLUMNS = 100_000
HELD_OUT = ("valid", "test")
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


def read_cells(path: Path, reading: Reading) -> Cells:
    if path.is_dir():
        return _read_folder(path, reading)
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


def _stated_by(stored: pa.DataType) -> Stated | None:
    if pa.types.is_integer(stored) or pa.types.is_floating(stored) or pa.types.is_decimal(stored):
        return "number"
    if pa.types.is_string(stored) or pa.types.is_large_string(stored):
        return "text"
    if pa.types.is_dictionary(stored):
        return "category"
    return "nested" if pa.types.is_nested(stored) else None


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
        # A record may lack only a sparse key, and only if nothing took its place.
        if absent := needed.difference(record):
            strange = record.keys() - needed - usual
            if strange or not absent <= sparse:
                instead = f", but has {listed(sorted(strange))}" if strange else ""
                raise BadRecord(
                    f"has no {listed(sorted(absent))}, which the model needs{instead}; a missing "
                    "value needs null"
                )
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


def _cell(value: object) -> str:
    if isinstance(value, str):
        return whole_letters(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return json.dumps(value, default=_beyond_json)


def _beyond_json(value: object) -> str:
    return text_of(value) if isinstance(value, bytes) else str(value)


# Parts: a folder as Spark, Dask and pandas write one, or a workbook's sheets


def part_files(source: Path) -> list[Path]:
    """List a table's files: those of one format, and those of any other split in another."""
    if not source.is_dir():
        return [source]
    refuse_delta(source)
    files = [path for path in files_below(source) if _may_be_part(source, path)]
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


def _read_folder(folder: Path, reading: Reading) -> Cells:
    names = [path.relative_to(folder) for path in part_files(folder)]
    others = {path.name for path in folder.glob("[!._]*.*")} - {name.parts[0] for name in names}
    if others:
        note(f"{folder}: passed over {listed(sorted(others))}")
    parts = {name.as_posix(): partial(read_cells, folder / name, reading) for name in names}
    return _joined(folder, parts, reading.classes)


def _joined(source: Path, parts: Mapping[str, Callable[[], Cells]], target: str | None) -> Cells:
    """Read the parts one after another. Folders such as `site=north` add a column."""
    held_out = [name for name in parts if file_split(source, source / name) in HELD_OUT]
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


# The table, of any length

HELD_CELLS = 2_500_000  # of a table that is simply kept in memory


class Table:
    """A table whose cells are stripped text, indexed by their line or row in the file.

    The cells are copied into `file` as Parquet, which gives one column without reading the others.
    """

    def __init__(self, path: Path, cells: Cells, file: IO[bytes]) -> None:
        self.path, self.columns, self.parts = path, cells.columns, cells.parts
        self.place, self.separator = cells.place, cells.separator
        self.stated, self.unread = cells.stated, cells.unread
        self.split_of = {part: file_split(path, path / part) for part in self.parts}
        self._keys = {name: str(place) for place, name in enumerate(self.columns)}  # in the copy
        self._padded: set[str] = set()  # the columns in which some cell has spaces around it

        self.index = self._whole_index = self._write_copy(cells, file)
        self._is_kept = np.ones(len(self), bool)
        # Arrow's threads would hold parts of a Python file, and abort a process that exits soon.
        self._copy = ParquetFile(file, pre_buffer=False)
        is_small = len(self) * len(self.columns) <= HELD_CELLS
        self._held = self._copy.read(use_threads=False) if is_small else None

    def _write_copy(self, cells: Cells, file: IO[bytes]) -> pd.Index:
        """Write the cells, note which columns are padded, and give the rows' places."""
        schema = pa.schema([(key, pa.large_string()) for key in self._keys.values()])
        places = []
        # Closing the buffer is what writes its last bytes, so that belongs to the writing.
        with (
            writing(Path(gettempdir())),
            open(file.fileno(), "wb", closefd=False) as buffer,
            ParquetWriter(buffer, schema) as writer,
        ):
            for chunk in cells.chunks:
                texts = [pa.array(column.array, pa.large_string()) for _, column in chunk.items()]
                for name, text in zip(self.columns, texts, strict=True):
                    if _strip(text) != text:
                        self._padded.add(name)
                writer.write(pa.table(texts, schema=schema))
                places.append(chunk.index.to_numpy())
        if not sum(map(len, places)):
            raise UserError(f"{self.path}: has no rows below its header")
        return pd.Index(np.concatenate(places))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, column: str) -> pd.Series:
        key = self._keys[column]
        text = (self._held or self._copy.read([key], use_threads=False))[key]
        if len(text) > len(self):
            text = text.filter(self._is_kept)
        return as_cells(self._stripped(text, column), self.index, column)

    def chunks(self, as_written: bool = False) -> Iterator[dict[str, pd.Series]]:
        """Yield some rows at a time, as the cells of each column: stripped, or `as_written`."""
        start = 0
        for batch in self._copy.iter_batches(rows_at_once(self.columns), use_threads=False):
            span = slice(start, start + len(batch))
            is_kept = self._is_kept[span]
            index = self._whole_index[span][is_kept]
            yield {
                name: as_cells(text if as_written else self._stripped(text, name), index, name)
                for name, text in zip(self.columns, batch.filter(is_kept), strict=True)
            }
            start = span.stop

    def _stripped(self, text: pa.Array, column: str) -> pa.Array:
        return _strip(text) if column in self._padded else text

    def drop(self, unwanted: Collection[bool]) -> None:
        """Leave out the rows that are marked, of those that are still there."""
        self._is_kept[self._is_kept] = ~np.asarray(unwanted)
        self.index = self._whole_index[self._is_kept]

    def positions(self) -> np.ndarray:
        """Number the rows from 1 in each part. Dropped rows count, and lines without a row not."""
        parts = self._whole_index.to_numpy() // PER_PART
        return (np.arange(len(parts)) - parts.searchsorted(parts) + 1)[self._is_kept]

    def locate(self, row: int) -> list[object]:
        """Give a row's place, after the name of its part if the table has parts."""
        part, place = divmod(row, PER_PART)
        return [self.parts[part], place] if self.parts else [place]

    def where(self, row: int) -> str:
        """Name a row for a message, as in `sales.csv, line 12`."""
        part, place = divmod(row, PER_PART)
        path = self.path / self.parts[part] if self.parts else self.path
        return f"{path}, {self.place} {place:,}"

    def quote(self, cells: pd.Series) -> str:
        """Start a message about the first of these cells: `sales.csv, line 12: age is 'x'`."""
        return f"{self.where(cells.index[0])}: {cells.name} is {cells.iloc[0]!r}"

    def refuse(self, cells: pd.Series, cause: str) -> None:
        """Stop at the first of these cells, if there are any."""
        if len(cells):
            raise UserError(f"{self.quote(cells)}, {cause}")


def _strip(text: pa.Array) -> pa.Array:
    return pc.utf8_trim(pc.utf8_trim_whitespace(text), "\0")


@contextmanager
def copied_table(path: Path, cells: Cells) -> Iterator[Table]:
    with TemporaryFile(buffering=0) as file:
        yield Table(path, cells, file)


def open_source(settings: Convert) -> AbstractContextManager[Table]:
    """Open the table to train on, which must have every column that a parameter names."""
    path, wanted = Path(settings.source), settings.named_columns
    require_hashed(part_files(path), path)
    dialect = Dialect(settings.header, settings.backslashes, encoding=settings.encoding)
    reading = Reading(
        wanted, dialect, sheet=settings.sheet, classes=settings.target, complete=False
    )
    if not settings.sheet and not path.is_dir() and (titles := split_sheets(path)):
        sheets = {name: partial(read_cells, path, replace(reading, sheet=name)) for name in titles}
        cells = _joined(path, sheets, settings.target)
    else:
        cells = read_cells(path, reading)

    may_be_data = settings.header is True and not likeness(cells.columns, wanted)[0]
    for name, parameter in wanted.items():
        find_column(path, cells.columns, name, parameter, f"\n  {NO_HEADER}" if may_be_data else "")
    if settings.header is True and settings.target.isdigit():
        first = next(cells.chunks, None)
        if first is not None:
            _ask_if_header_is_data(path, first)
            cells = replace(cells, chunks=chain([first], cells.chunks))
    return copied_table(path, cells)


def open_new_rows(path: Path, wanted: list[str], dialect: Dialect) -> AbstractContextManager[Table]:
    """Open a table to predict for, which must have the `wanted` columns."""
    cells = read_cells(path, Reading(wanted, dialect))
    for name in wanted:
        find_column(path, cells.columns, name)
    return copied_table(path, cells)


def find_column(
    path: Path, columns: list[str], name: str, needed_as: str = "the model needs it", more: str = ""
) -> str:
    """Find a column by its exact name, or else in any case and spacing."""
    if name in columns:
        return name
    alike = [column for column in columns if letters(column) == letters(name)]
    if len(alike) != 1:
        hint = suggest(name, alike or columns) or f"; it has {listed(columns, 12)}"
        raise UserError(f"{path}: has no column {name!r} ({needed_as}){hint}{more}")
    return alike[0]


def _ask_if_header_is_data(path: Path, chunk: pd.DataFrame) -> None:
    """Notice a row that was taken for the header, as one of its cells is the target's number."""
    names = pd.Series(pd.to_numeric(chunk.columns, errors="coerce"))
    recurs = (chunk.apply(lambda cells: cells.str.strip()) == chunk.columns).any().to_numpy()
    word_recurs = (names.isna() & recurs).any()
    # Real names that are numbers are whole and in order, as years are.
    numbers = names.dropna()
    falls = len(numbers) > 2 and numbers.is_monotonic_decreasing
    in_order = numbers.is_monotonic_increasing or falls
    if word_recurs or not in_order or (numbers % 1).any():
        raise Question(
            f"{path}: its header, {listed(chunk.columns, 5)}, looks like a row",
            {
                "it has no header, and its columns are numbered from 1": "convert.header: false",
                "those are the names": f"convert.header: {json.dumps(list(chunk.columns))}",
            },
        )

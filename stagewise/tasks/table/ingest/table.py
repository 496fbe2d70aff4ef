"""A table of any length, read a column or a chunk at a time."""

import json
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.parquet import ParquetFile, ParquetWriter

from stagewise.core.console import Question, UserError, listed
from stagewise.core.files import writing
from stagewise.core.params import suggest
from stagewise.io.records import Reading
from stagewise.io.split_files import split_sheets
from stagewise.io.text import NO_HEADER, Dialect, letters, likeness
from stagewise.tasks.table.cells import as_cells
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.readers import (
    PER_PART,
    Cells,
    read_file,
    read_folder,
    read_sheets,
    rows_at_once,
)

HELD_CELLS = 2_500_000  # of a table that is simply kept in memory


class Table:
    """A table whose cells are stripped text, indexed by their line or row in the file.

    The cells are copied into `file` as Parquet, which gives one column without reading the others.
    """

    def __init__(self, path: Path, cells: Cells, file: IO[bytes]) -> None:
        self.path, self.columns, self.parts = path, cells.columns, cells.parts
        self.place, self.separator = cells.place, cells.separator
        self.stated, self.unread = cells.stated, cells.unread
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
    """Keep the cells in a temporary file while the block runs."""
    with TemporaryFile(buffering=0) as file:
        yield Table(path, cells, file)


def open_source(settings: Convert) -> AbstractContextManager[Table]:
    """Open the table to train on, which must have every column that a parameter names."""
    path, wanted = Path(settings.source), settings.named_columns
    reading = Reading(
        wanted, settings.dialect, sheet=settings.sheet, classes=settings.target, complete=False
    )
    if path.is_dir():
        cells = read_folder(path, reading)
    elif not settings.sheet and (titles := split_sheets(path)):
        cells = read_sheets(path, titles, reading)
    else:
        cells = read_file(path, reading)

    may_be_data = settings.header is True and not likeness(cells.columns, wanted)[0]
    for name, parameter in wanted.items():
        find_column(path, cells.columns, name, parameter, f"; {NO_HEADER}" if may_be_data else "")
    if settings.header is True and settings.target.isdigit():
        first = next(cells.chunks, None)
        if first is not None:
            _ask_if_header_is_data(path, first)
            cells = replace(cells, chunks=chain([first], cells.chunks))
    return copied_table(path, cells)


def open_new_rows(
    path: Path, wanted: dict[str, str], dialect: Dialect
) -> AbstractContextManager[Table]:
    """Open a table to predict for. It must have the `wanted` columns, each given with its use."""
    reading = Reading(wanted, dialect)
    cells = read_folder(path, reading) if path.is_dir() else read_file(path, reading)
    for name, needed_as in wanted.items():
        find_column(path, cells.columns, name, needed_as)
    return copied_table(path, cells)


def find_column(path: Path, columns: list[str], name: str, needed_as: str, more: str = "") -> str:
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

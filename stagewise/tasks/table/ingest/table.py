"""A table of any length, read a column or a chunk at a time."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain, compress, islice
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as parquet

from stagewise.core.console import Question, UserError, listed
from stagewise.core.files import writing
from stagewise.core.params import suggest
from stagewise.io.records import Reading
from stagewise.io.split_files import split_sheets
from stagewise.io.text import NO_HEADER, Dialect, letters, likeness
from stagewise.tasks.table.cells import as_cells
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
    """A table whose cells are stripped text, indexed by their line or row in the file."""

    def __init__(
        self,
        path: Path,
        cells: Cells,
        copy: parquet.ParquetFile,
        index: pd.Index,
        padded: Collection[str],
    ) -> None:
        self.path, self.columns, self.place = path, cells.columns, cells.place
        self.separator, self._copy, self._index = cells.separator, copy, index
        self.stated, self.unread, self.parts = cells.stated, cells.unread, cells.parts
        self.kept, self._kept_index = np.ones(len(index), bool), index
        self._places = {name: place for place, name in enumerate(self.columns)}
        self._padded = padded  # the columns in which some cell has spaces around it
        self._held = (
            copy.read(use_threads=False) if len(index) * len(self.columns) <= HELD_CELLS else None
        )

    def __len__(self) -> int:
        return len(self._kept_index)

    def __getitem__(self, column: str) -> pd.Series:
        key = str(self._places[column])
        text = (self._held or self._copy.read([key], use_threads=False))[key]
        text = text if len(self) == len(text) else text.filter(self.kept)
        return as_cells(self._stripped(text, column), self._kept_index, column)

    def chunks(self, as_written: bool = False) -> Iterator[dict[str, pd.Series]]:
        """Yield some rows at a time, as the cells of each column: stripped, or `as_written`."""
        start = 0
        for batch in self._copy.iter_batches(rows_at_once(self.columns), use_threads=False):
            rows, start = slice(start, start + len(batch)), start + len(batch)
            index, texts = self._index[rows][self.kept[rows]], batch.filter(self.kept[rows])
            yield {
                name: as_cells(text if as_written else self._stripped(text, name), index, name)
                for name, text in zip(self.columns, texts, strict=True)
            }

    def _stripped(self, text: pa.Array, column: str) -> pa.Array:
        return _strip(text) if column in self._padded else text

    def drop(self, unwanted: Collection[bool]) -> None:
        self.kept[self.kept] = ~np.asarray(unwanted)
        self._kept_index = self._index[self.kept]

    def where(self, row: Any) -> str:
        part, place = divmod(row, PER_PART)
        return (
            f"{self.path / self.parts[part] if self.parts else self.path}, {self.place} {place:,}"
        )

    def spelled(self, rows: Iterable[int]) -> Iterator[list[object]]:
        """Give each row's place, after its file if the table is a folder."""
        for part, place in (divmod(row, PER_PART) for row in rows):
            yield [*self.parts[part : part + 1], place]


def _strip(text: pa.Array) -> pa.Array:
    return pc.utf8_trim(pc.utf8_trim_whitespace(text), "\0")


def find_column(path: Path, columns: list[str], name: str, needed_as: str, more: str = "") -> str:
    """Find a column by its exact name, or else in any case and spacing."""
    alike = [name] if name in columns else [it for it in columns if letters(it) == letters(name)]
    if len(alike) != 1:
        hint = suggest(name, alike or columns) or f"; it has {listed(columns, 12)}"
        raise UserError(f"{path}: has no column {name!r} ({needed_as}){hint}{more}")
    return alike[0]


def checked_cells(
    path: Path, wanted: dict[str, str], dialect: Dialect, sheet: str | None = None
) -> Cells:
    """Open a table that must have the `wanted` columns, each given with what needs it."""

    is_training = not dialect.answers
    target = next((name for name in wanted if wanted[name] == "convert.target"), None)
    reading = Reading(wanted, dialect, sheet=sheet, classes=target, complete=not is_training)
    if path.is_dir():
        cells = read_folder(path, reading)
    elif target and not sheet and (titles := split_sheets(path)):
        cells = read_sheets(path, titles, reading)
    else:
        cells = read_file(path, reading)
    may_be_data = is_training and dialect.header is True and not likeness(cells.columns, wanted)[0]
    for name, needed_as in wanted.items():
        find_column(path, cells.columns, name, needed_as, f"; {NO_HEADER}" * may_be_data)
    if target and target.isdigit() and dialect.header is True:
        first = list(islice(cells.chunks, 1))
        for chunk in first:
            _ask_if_header_is_data(path, chunk)
        return replace(cells, chunks=chain(first, cells.chunks))
    return cells


def open_table(
    path: Path, wanted: dict[str, str], dialect: Dialect, sheet: str | None = None
) -> AbstractContextManager[Table]:
    return copied_table(path, checked_cells(path, wanted, dialect, sheet))


@contextmanager
def copied_table(path: Path, cells: Cells) -> Iterator[Table]:
    """Copy the cells to a temporary file, which gives one column without reading the others."""
    schema = pa.schema([(str(n), pa.large_string()) for n in range(len(cells.columns))])
    with TemporaryFile(buffering=0) as copy:
        places: list[Any] = []
        padded: set[str] = set()
        # Closing the buffer is what writes its last bytes, so that belongs to the writing.
        with (
            writing(Path(gettempdir())),
            open(copy.fileno(), "wb", closefd=False) as buffer,
            parquet.ParquetWriter(buffer, schema) as writer,
        ):
            for chunk in cells.chunks:
                texts = [pa.array(column.array, pa.large_string()) for _, column in chunk.items()]
                padded.update(compress(cells.columns, (_strip(text) != text for text in texts)))
                writer.write(pa.table(texts, schema=schema))
                places.append(chunk.index.to_numpy())
        if not sum(map(len, places)):
            raise UserError(f"{path}: has no rows below its header")
        # Arrow's threads would hold parts of a Python file, and abort a process that exits soon.
        reader = parquet.ParquetFile(copy, pre_buffer=False)
        yield Table(path, cells, reader, pd.Index(np.concatenate(places)), padded)


def _ask_if_header_is_data(path: Path, chunk: pd.DataFrame) -> None:
    """Notice a row that was taken for the header, as one of its cells is the target's number."""
    numbers = pd.Series(pd.to_numeric(chunk.columns, errors="coerce"))
    recurs = (chunk.apply(lambda cells: cells.str.strip()) == chunk.columns).any().to_numpy()
    # Real names that are numbers are whole and in order, as years are.
    named = numbers.dropna()
    in_order = named.is_monotonic_increasing or (len(named) > 2 and named.is_monotonic_decreasing)
    if not in_order or (named % 1).any() or (numbers.isna() & recurs).any():
        raise Question(
            f"{path}: its header, {listed(chunk.columns, 5)}, looks like a row",
            {
                "it has no header, and its columns are numbered from 1": "convert.header: false",
                "those are the names": f"convert.header: {json.dumps(list(chunk.columns))}",
            },
        )

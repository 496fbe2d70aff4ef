"""A table of any length, read a column or a chunk at a time."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet

from stages.console import UserError, listed
from stages.formats.text.delimited import letters
from stages.params import suggest
from stages.table.ingest.readers import CHUNK_CELLS, Cells, read_cells


class Table:
    """A table whose cells are stripped text, indexed by their line or row in the file."""

    def __init__(
        self, path: Path, cells: Cells, copy: parquet.ParquetFile, index: pd.Index
    ) -> None:
        self.path, self.columns, self.place = path, cells.columns, cells.place
        self.separator, self._copy, self._index = cells.separator, copy, index
        self.kept = np.ones(len(index), bool)

    def __len__(self) -> int:
        return int(self.kept.sum())

    def __getitem__(self, column: str) -> pd.Series:
        cells = self._copy.read([str(self.columns.index(column))]).column(0).to_pandas()
        return cells.set_axis(self._index).rename(column)[self.kept]

    def chunks(self) -> Iterator[pd.DataFrame]:
        start = 0
        for batch in self._copy.iter_batches(CHUNK_CELLS // len(self.columns) + 1):
            rows, start = slice(start, start + len(batch)), start + len(batch)
            frame = batch.to_pandas().set_axis(self.columns, axis=1).set_axis(self._index[rows])
            yield frame[self.kept[rows]]

    def drop(self, unwanted: Collection[bool]) -> None:
        self.kept[self.kept] = ~np.asarray(unwanted)

    def where(self, row: object) -> str:
        return f"{self.path}, {self.place} {row:,}"


def find_column(path: Path, columns: list[str], name: str, needed_as: str) -> str:
    """Find a column by its exact name, or else in any case and spacing."""
    alike = [name] if name in columns else [it for it in columns if letters(it) == letters(name)]
    if len(alike) != 1:
        hint = suggest(name, alike or columns) or f"; it has {listed(columns, 12)}"
        raise UserError(f"{path}: has no column {name!r} ({needed_as}){hint}")
    return alike[0]


def checked_cells(path: Path, wanted: dict[str, str], sheet: str | None) -> Cells:
    """Open a table that must have the `wanted` columns, each given with what needs it."""
    cells = read_cells(path, wanted, sheet)
    for name, needed_as in wanted.items():
        find_column(path, cells.columns, name, needed_as)
    return cells


@contextmanager
def open_table(path: Path, wanted: dict[str, str], sheet: str | None = None) -> Iterator[Table]:
    """Copy the cells to a temporary file, which gives one column without reading the others."""
    cells = checked_cells(path, wanted, sheet)
    schema = pa.schema([(str(n), pa.large_string()) for n in range(len(cells.columns))])
    with TemporaryFile() as copy:
        places = []
        with parquet.ParquetWriter(copy, schema) as writer:
            for chunk in cells.chunks:
                stripped = [pa.array(it.str.strip().str.strip("\0")) for _, it in chunk.items()]
                writer.write(pa.table(stripped, schema=schema))
                places.append(chunk.index.to_numpy())
        if not places:
            raise UserError(f"{path}: has no rows below its header")
        yield Table(path, cells, parquet.ParquetFile(copy), pd.Index(np.concatenate(places)))

"""New rows with the types that their files gave them, and their answers, as one Parquet file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from stagewise.core.console import explaining
from stagewise.core.files import atomic_file
from stagewise.io import parquet
from stagewise.io.paths import PARQUET
from stagewise.io.text import letters
from stagewise.tasks.table.ingest.readers import Table, part_files, rows_at_once

# What a number holds without loss: no leading zero, no sign of currency, and few enough digits.
WHOLE = r"0|-?[1-9]\d{0,17}"
REAL = r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?"
BOOLEANS = {"true": True, "false": False}  # as JSON's are read


class TypedRows:
    """The rows of several tables. Parquet stays as it is stored, and plain numbers are numbers."""

    def __init__(self, tables: Sequence[Table], trained: Sequence[Mapping[str, Any]]) -> None:
        self.tables = tables
        self._trained = {letters(column["name"]): column for column in trained}
        self._schemas = list(map(self._schema_of, tables))
        cause = "cannot be one Parquet file, as a column has two types; predict each by itself"
        with explaining(", ".join(str(table.path) for table in tables), cause, pa.ArrowException):
            parts = list(chain.from_iterable(self._schemas))
            self.schema = pa.unify_schemas(parts, promote_options="permissive")

    def is_text(self, name: str) -> bool:
        """Tell whether there is such a column, with other values than numbers or booleans."""
        if name not in self.schema.names:
            return False
        kind = self.schema.field(name).type
        return not pa.types.is_primitive(getattr(kind, "value_type", kind))

    def save_with(self, path: Path, answers: Iterable[pd.DataFrame]) -> None:
        """Write the rows, each followed by its answers."""
        chunks = self._joined(answers)
        first = next(chunks)
        with (
            atomic_file(path) as draft,
            ParquetWriter(draft, first.schema, compression="zstd") as writer,
        ):
            for chunk in chain([first], chunks):
                writer.write_table(chunk)

    def _joined(self, answers: Iterable[pd.DataFrame]) -> Iterator[pa.Table]:
        batches = chain.from_iterable(map(self._batches, self.tables, self._schemas))
        fields = [field.with_nullable(True) for field in self.schema]
        waiting = pa.schema(fields, self.schema.metadata).empty_table()
        for chunk in answers:
            while len(waiting) < len(chunk):
                waiting = pa.concat_tables([waiting, next(batches)], promote_options="permissive")
            joined, waiting = waiting[: len(chunk)], waiting[len(chunk) :]
            for name, values in chunk.items():
                joined = joined.append_column(name, pa.array(values))
            yield joined

    def _schema_of(self, table: Table) -> list[pa.Schema]:
        """Give the schema of each Parquet part, or else one for all of the table's cells."""
        if files := _parquet_files(table):
            stored = [parquet.open_parquet(path).schema_arrow for path in files]
            folders = parquet.partition_of(files[0].relative_to(table.path))
            return [*stored, pa.schema(dict.fromkeys(folders, pa.string()))]
        return [pa.schema({name: self._type_of(table, name) for name in table.columns})]

    def _type_of(self, table: Table, name: str) -> pa.DataType:
        cells, trained = table[name], self._trained.get(letters(name), {})
        filled, stated = cells[cells != ""], table.stated.get(name)
        if table.place == "record" and stated != "number":
            return pa.bool_() if len(filled) and filled.isin(BOOLEANS).all() else pa.string()
        if len(filled) and filled.str.fullmatch(WHOLE).all():
            return pa.int64()
        # Where a comma may be the decimal mark, 1.234 may be a thousand.
        has_points = stated == "number" or (
            table.separator != ";" and trained.get("style") != "comma"
        )
        is_measure = trained.get("kind", "number") == "number" or stated == "number"
        if has_points and is_measure and filled.str.fullmatch(REAL).all():
            return pa.float64()
        return pa.string()

    def _batches(self, table: Table, schemas: list[pa.Schema]) -> Iterator[pa.Table]:
        files = _parquet_files(table)
        for path in files:
            folders = parquet.partition_of(path.relative_to(table.path))
            for batch in parquet.open_parquet(path).iter_batches(rows_at_once(table.columns)):
                for name in folders.keys() - batch.schema.names:
                    batch = batch.append_column(name, pa.repeat(folders[name], len(batch)))
                yield pa.Table.from_batches([batch])
        if not files:
            for chunk in table.chunks(as_written=True):
                columns = [_typed(chunk[field.name], field.type) for field in schemas[0]]
                yield pa.table(columns, schema=schemas[0])


def _parquet_files(table: Table) -> list[Path]:
    files = part_files(table.path)
    return files if all(path.suffix.lower() in PARQUET for path in files) else []


def _typed(cells: pd.Series, kind: pa.DataType) -> pa.Array:
    if kind != pa.string():
        cells = cells.str.strip()
    return pa.array(cells.mask(cells == "")).cast(kind)

"""New rows with the types that their files gave them, and their answers, as one Parquet file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.parquet import ParquetWriter

from stagewise.core.console import explaining
from stagewise.core.files import atomic_file
from stagewise.io import parquet
from stagewise.io.paths import PARQUET
from stagewise.io.text import letters
from stagewise.tasks.table.ingest.readers import Table, part_files, rows_at_once
from stagewise.tasks.table.rows import Facts

# What a number holds without loss: no leading zero, no sign of currency, and few enough digits.
WHOLE = r"0|-?[1-9]\d{0,17}"
REAL = r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?"
AS_PRINTED = r"-?(0|[1-9]\d{0,14})(\.0|\.\d*[1-9])?"  # and so no code, such as 1.10 or 12e45
BOOLEANS = "true", "false"  # as JSON's are read
CLASH = "cannot be one Parquet file, as a column has two types; predict each by itself"


class TypedRows:
    """The rows of several tables. Parquet stays as it is stored, and plain numbers are numbers."""

    def __init__(self, tables: Sequence[Table], facts: Facts) -> None:
        self.tables, self._where = tables, ", ".join(str(table.path) for table in tables)
        trained = [*facts["columns"], {"name": facts["target"]["name"], "kind": "target"}]
        self._trained = {letters(column["name"]): column for column in trained}

        # Columns come in the order of the files, and the first file's notes for pandas stay.
        untyped = [table for table in tables if not _parquet_files(table)]
        schemas = []
        for table in tables:
            for path in _parquet_files(table):
                folders = parquet.partition_of(path.relative_to(table.path))
                schemas.append(parquet.open_parquet(path).schema_arrow)
                schemas.append(pa.schema(dict.fromkeys(folders, pa.string())))
            if table in untyped:
                types = {name: self._type_of(name, untyped) for name in table.columns}
                schemas.append(pa.schema(types))
        with explaining(self._where, CLASH, pa.ArrowException):
            self.schema = _unified(schemas)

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
        batches = map(self._in_schema, chain.from_iterable(map(_batches, self.tables)))
        waiting = self.schema.empty_table()
        for chunk in answers:
            while len(waiting) < len(chunk):
                waiting = pa.concat_tables([waiting, next(batches)])
            joined, waiting = waiting[: len(chunk)], waiting[len(chunk) :]
            for name, values in chunk.items():
                joined = joined.append_column(name, pa.array(values))
            yield joined

    def _in_schema(self, batch: Mapping[str, pa.Array]) -> pa.Table:
        nulls = pa.nulls(len(next(iter(batch.values()))))
        with explaining(self._where, CLASH, pa.ArrowException):
            columns = [_cast(batch.get(field.name, nulls), field.type) for field in self.schema]
            return pa.table(columns, schema=self.schema)

    def _type_of(self, name: str, tables: Sequence[Table]) -> pa.DataType:
        """Choose the one type that holds a column's cells in all these tables."""
        types = {self._type_in(table, name) for table in tables if name in table.columns}
        types.discard(pa.null())
        if types == {pa.int64(), pa.float64()}:
            return pa.float64()
        return pa.string() if len(types) > 1 else next(iter(types), pa.null())

    def _type_in(self, table: Table, name: str) -> pa.DataType:
        cells, trained = table[name], self._trained.get(letters(name), {})
        filled, is_number = cells[cells != ""], table.stated.get(name) == "number"
        if filled.empty:
            return pa.null()
        if not table.separator and not is_number:  # its file has types
            is_boolean = table.place == "record" and filled.isin(BOOLEANS).all()
            return pa.bool_() if is_boolean else pa.string()
        if not is_number and trained.get("kind") in ("category", "text"):
            return pa.string()
        if filled.str.fullmatch(WHOLE).all():
            return pa.int64()
        # Where a comma may be the decimal mark, 1.234 may be a thousand.
        has_points = is_number or (table.separator != ";" and trained.get("style") != "comma")
        is_real = filled.str.fullmatch(REAL if is_number or trained else AS_PRINTED).all()
        return pa.float64() if has_points and is_real else pa.string()


def _parquet_files(table: Table) -> list[Path]:
    files = part_files(table.path)
    return files if all(path.suffix.lower() in PARQUET for path in files) else []


def _unified(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Join the schemas. A column stays categorical only if it is so in all that have it."""
    plain = {field.name for field in chain(*schemas) if not pa.types.is_dictionary(field.type)}

    def decoded(field: pa.Field) -> pa.Field:
        if pa.types.is_dictionary(field.type) and field.name in plain:
            field = field.with_type(field.type.value_type)
        return field.with_nullable(True)

    alike = [pa.schema(map(decoded, schema), schema.metadata) for schema in schemas]
    return pa.unify_schemas(alike, promote_options="permissive")


def _batches(table: Table) -> Iterator[dict[str, pa.Array]]:
    """Yield a table's rows as Parquet stores them, or else as text with null for an empty cell."""
    files = _parquet_files(table)
    for path in files:
        folders = parquet.partition_of(path.relative_to(table.path))
        for batch in parquet.open_parquet(path).iter_batches(rows_at_once(table.columns)):
            by_folder = {name: pa.repeat(value, len(batch)) for name, value in folders.items()}
            yield by_folder | dict(zip(batch.schema.names, batch, strict=True))
    if not files:
        for chunk in table.chunks(as_written=True):
            yield {
                name: pa.array(cells.where(cells.str.strip() != ""))
                for name, cells in chunk.items()
            }


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    is_text = pa.types.is_large_string(values.type)
    if is_text and pa.types.is_primitive(kind):
        values = pc.utf8_trim_whitespace(values)
    return values.cast(kind)

"""Parquet files, a batch at a time."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as parquet

from stages.console import explaining, working_on
from stages.formats.files.memory import require_memory
from stages.formats.text.decoding import text_of

ERRORS = pa.ArrowException, OSError, ValueError, OverflowError, KeyError
BYTES_PER_ROW = 16  # the least that any task keeps; a tiny file can repeat a row without end
NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def open_parquet(path: Path) -> parquet.ParquetFile:
    working_on(path)
    path.open("rb").close()
    with explaining(path, "cannot be read as Parquet", *ERRORS):
        file = parquet.ParquetFile(path)
    rows = file.metadata.num_rows
    require_memory(path, f"a table of {rows:,} rows", BYTES_PER_ROW * rows)
    return file


def batches(path: Path, file: parquet.ParquetFile, rows: int) -> Iterator[pa.RecordBatch]:
    """Yield the rows, with text in place of bytes."""
    with explaining(path, "is a damaged Parquet file", *ERRORS):
        done, ranges = 0, _ranges(file)
        for batch in file.iter_batches(rows):
            batch.validate(full=True)
            counts = [pa.array(it[done : done + len(batch)], pa.int64()) for it in ranges.values()]
            yield pa.record_batch([*map(_readable, batch), *counts], [*batch.schema.names, *ranges])
            done += len(batch)


def columns_of(path: Path, file: parquet.ParquetFile) -> list[tuple[str, pa.DataType]]:
    """List the batches' columns with their stored types, or the category that pandas noted."""
    with explaining(path, "cannot be read as Parquet", *ERRORS):
        noted = (file.schema_arrow.pandas_metadata or {}).get("columns", ())
        coded = {it.get("name") for it in noted if it["pandas_type"] == "categorical"}
        return [
            (it.name, pa.dictionary(pa.int32(), it.type) if it.name in coded else it.type)
            for it in file.schema_arrow
        ] + [(name, pa.int64()) for name in _ranges(file)]


def partition_of(path: Path) -> dict[str, str]:
    """Read the columns that a part's folders stand for, as in `site=north/part-0.parquet`."""
    values = {}
    for folder in path.parents:
        name, equals, value = map(unquote, folder.name.partition("="))
        if not equals:
            break
        values[name] = "" if value == NO_PARTITION else value
    return dict(reversed(values.items()))


def _ranges(file: parquet.ParquetFile) -> dict[str, range]:
    """Find a named index that counts up evenly, of which pandas stores only the ends."""
    index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    named = (it for it in index if isinstance(it, dict) and it["name"])
    ranges = {str(it["name"]): range(it["start"], it["stop"], it["step"]) for it in named}
    fitting = (name for name, it in ranges.items() if len(it) == file.metadata.num_rows)
    return {name: ranges[name] for name in fitting if name not in file.schema_arrow.names}


def _readable(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    stored = getattr(column, "storage", column)
    if pa.types.is_nested(stored.type) or "binary" not in str(stored.type):
        return column
    return pa.array([None if it is None else text_of(it) for it in stored.to_pylist()], pa.string())

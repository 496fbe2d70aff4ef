"""Parquet files, a batch at a time."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as parquet

from stages.console import explaining, working_on
from stages.formats.files.memory import require_memory
from stages.formats.text.decoding import text_of

ERRORS = pa.ArrowException, OSError, ValueError, OverflowError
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
        for batch in file.iter_batches(rows):
            batch.validate(full=True)
            yield pa.record_batch(list(map(_readable, batch)), batch.schema.names)


def partition_of(path: Path) -> dict[str, str]:
    """Read the columns that a part's folders stand for, as in `site=north/part-0.parquet`."""
    values = {}
    for folder in path.parents:
        name, equals, value = map(unquote, folder.name.partition("="))
        if not equals:
            break
        values[name] = "" if value == NO_PARTITION else value
    return dict(reversed(values.items()))


def _readable(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    stored = getattr(column, "storage", column)
    if pa.types.is_nested(stored.type) or "binary" not in str(stored.type):
        return column
    return pa.array([None if it is None else text_of(it) for it in stored.to_pylist()], pa.string())

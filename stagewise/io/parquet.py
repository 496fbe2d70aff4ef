"""Parquet files, a batch at a time."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as parquet

from stagewise.core.console import UserError, explaining, working_on
from stagewise.core.memory import require_memory
from stagewise.io.text import letters, text_of

ERRORS = pa.ArrowException, OSError, ValueError, OverflowError, KeyError
BYTES_PER_ROW = 16  # the least that any task keeps; a tiny file can repeat a row without end
UNLABELLED = -1  # among Hugging Face's class codes
NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def open_parquet(path: Path) -> parquet.ParquetFile:
    working_on(path)
    path.open("rb").close()
    with explaining(path, "cannot be read as Parquet", *ERRORS):
        file = parquet.ParquetFile(path)
    rows = file.metadata.num_rows
    require_memory(path, f"a table of {rows:,} rows", BYTES_PER_ROW * rows)
    return file


def batches(
    path: Path, file: parquet.ParquetFile, rows: int, classes: str | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield the rows, with text in place of bytes, and names for the codes of `classes`."""
    with explaining(path, "is a damaged Parquet file", *ERRORS):
        done, ranges = 0, _ranges(file)
        named = {
            column: names
            for column, names in class_names(file).items()
            if classes and letters(column) == letters(classes)
        }
        for batch in file.iter_batches(rows):
            batch.validate(full=True)
            columns = [
                _named(path, column, named[name]) if name in named else _readable(column)
                for name, column in zip(batch.schema.names, batch, strict=True)
            ]
            counts = [pa.array(it[done : done + len(batch)], pa.int64()) for it in ranges.values()]
            yield pa.record_batch([*columns, *counts], [*batch.schema.names, *ranges])
            done += len(batch)


def columns_of(path: Path, file: parquet.ParquetFile) -> list[tuple[str, pa.DataType]]:
    """List the batches' columns with their stored types, or as categories if the file notes so."""
    with explaining(path, "cannot be read as Parquet", *ERRORS):
        noted = (file.schema_arrow.pandas_metadata or {}).get("columns", ())
        coded = {it.get("name") for it in noted if it["pandas_type"] == "categorical"}
        whole = {column.name for column in file.schema_arrow if pa.types.is_integer(column.type)}
        coded |= whole & class_names(file).keys()
        return [
            (it.name, pa.dictionary(pa.int32(), it.type) if it.name in coded else it.type)
            for it in file.schema_arrow
        ] + [(name, pa.int64()) for name in _ranges(file)]


def class_names(file: parquet.ParquetFile) -> dict[str, list[str]]:
    """Find the names that Hugging Face notes for each column of class codes, or of their lists."""
    found = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):  # it has no such notes
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(item, dict) and item.get("_type") == "ClassLabel" and item.get("names"):
                found[column] = list(map(str, item["names"]))
    return found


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


def _named(path: Path, column: pa.Array, names: list[str]) -> pa.Array:
    """Replace codes by names. A row with −1 is unlabelled, and becomes null."""

    def name(code: int | str | None) -> str | None:
        if code == UNLABELLED or code is None:
            return None
        if isinstance(code, int) and not 0 <= code < len(names):
            raise UserError(f"{path}: has the class {code}, but names only {len(names):,} classes")
        return names[code] if isinstance(code, int) else code

    def listed_names(codes: list[int] | None) -> list[str] | None:
        known = [text for code in codes or () if (text := name(code)) is not None]
        return known if known or codes == [] else None

    if pa.types.is_nested(column.type):
        return pa.array(list(map(listed_names, column.to_pylist())), pa.list_(pa.string()))
    return pa.array(list(map(name, column.to_pylist())), pa.string())


def _readable(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    stored = getattr(column, "storage", column)
    if pa.types.is_nested(stored.type) or "binary" not in str(stored.type):
        return column
    return pa.array([None if it is None else text_of(it) for it in stored.to_pylist()], pa.string())

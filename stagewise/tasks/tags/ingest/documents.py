"""Documents, from the records of the user's files, whatever their format."""

import re
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from stagewise.core.console import UserError, listed, note
from stagewise.core.splits import SPLITS, Split, id_hash
from stagewise.io import delimited
from stagewise.io.paths import PARQUET, WORKBOOK, refuse_delta
from stagewise.io.records import JSON_SUFFIXES, Grid, Reading, Record, open_records
from stagewise.io.split_files import file_split, split_sheets, with_other_splits
from stagewise.io.text import (
    NO_HEADER,
    PACKED_SUFFIXES,
    Dialect,
    Rejects,
    letters,
    likeness,
    plain_name,
)
from stagewise.tasks.tags.ingest.labels import NO_VALUE, MissingMark, as_text, labels_of
from stagewise.tasks.tags.ingest.settings import Convert, Fields

TEXT_SUFFIXES = (*JSON_SUFFIXES, *delimited.SUFFIXES)
YEAR = re.compile(r"(?<!\d)(1[5-9]|20)\d\d(?=\D|\Z|[01]\d[0-3]\d\Z)")
NO_ID = re.compile(r"|nan|-?inf|n/?a|null|none|#n/a|#[a-z/0]+[!?]|\\n|<na>", re.IGNORECASE)

T = TypeVar("T")
Files = dict[Path, Split | None]  # with the splits that they name


class Document(NamedTuple):
    id: str
    text: str
    labels: list[str] | None  # None if nobody tagged it
    year: int | None

    def line(self) -> bytes:
        return msgspec.json.encode(self._asdict())


def to_document(record: Record, fields: Fields) -> Document:
    name, text = id_and_text(record, fields)
    year = YEAR.search(str(record.get(fields.year)))
    return Document(name, text, labels_of(record, fields), int(year[0]) if year else None)


def id_and_text(record: Record, fields: Fields) -> tuple[str, str]:
    """Join the record's texts by line breaks, and find its id, or else make one of the text."""
    parts = [as_text(record.get(field), field) for field in fields.text]
    text = "\n".join(filter(None, parts))
    if fields.id:
        for field in (fields.id, "id"):
            name = as_text(record.get(field), field)
            if not NO_ID.fullmatch(name):
                return name, text
    return f"{id_hash(text):016x}", text


def resembles(name: str, other: str) -> bool:
    """Tell whether one field may be the other renamed, as abstract is abstractText."""
    short, long = sorted([letters(name), letters(other)], key=len)
    return (len(short) > 3 and short in long) or SequenceMatcher(None, short, long).ratio() > 0.8


def read_records(
    path: Path,
    fields: Fields,
    convert: Callable[[Record], T],
    rejects: Rejects,
    dialect: Dialect | None = None,
) -> Iterator[T]:
    """Convert each record of a file. In delimited text, tags such as `NA` become a MissingMark."""
    reading = Reading(
        fields.names, dialect or fields.dialect, rejects, key=fields.key, classes=fields.tag_column
    )
    records = open_records(path, reading)
    if not isinstance(records, Grid):
        return records.map(convert)
    table = records.table
    if not likeness(table.header, fields.names)[0]:
        start = (table.separator or ",").join(table.header)[:200]
        hint = f"; {NO_HEADER}" if table.line else ""
        raise UserError(
            f"{path}: has none of the columns {listed(fields.names, 8)}; it starts {start!r}{hint}"
        )
    # A workbook has a missing value of its own, and only text has no other way to say so.
    if not table.separator or not isinstance(fields.labels, str):
        return records.map(convert)
    column, marks = fields.labels, NO_VALUE.difference(fields.not_missing)

    def convert_marked(record: Record) -> T:
        cell = record.get(column, "").strip()
        if cell in marks:
            record[column] = MissingMark(cell)
        return convert(record)

    return records.map(convert_marked)


def data_files(source: Path) -> list[Path]:
    """List a folder's text files or, if it has none, its Parquet files or else its workbooks.

    A split that those lack is taken in any format.
    """
    if not source.is_dir():
        return [source]
    refuse_delta(source)
    files = [path for path in sorted(source.rglob("*")) if _may_hold_data(source, path)]
    found = [path for path in files if _is_text(path)]
    for suffixes in (PARQUET, WORKBOOK):
        found = found or [path for path in files if path.suffix.lower() in suffixes]
    found = with_other_splits(source, found, files)
    if not found:
        raise UserError(f"{source}: holds no JSON, JSON Lines, CSV, TSV, Parquet or xlsx file")
    return found


def _may_hold_data(folder: Path, path: Path) -> bool:
    is_hidden = any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)
    if is_hidden or not path.is_file():
        return False
    return path.stat().st_size > 0 or not path.name.startswith("part")  # Spark leaves empty ones


def _is_text(path: Path) -> bool:
    if path.suffix.lower() not in (*TEXT_SUFFIXES, *PACKED_SUFFIXES):
        return False
    return plain_name(path).suffix in TEXT_SUFFIXES


def source_files(settings: Convert) -> Files:
    """List the files with the splits that they name. Test is first, so it keeps a repeated id."""
    source = Path(settings.source)
    if not source.is_dir():
        if titles := split_sheets(source):
            raise UserError(
                f"{source}: its sheets {listed(titles)} name a split, and only one is read; save "
                "each as a file of that name in a folder, and give the folder as convert.source"
            )
        return {source: None}

    files = data_files(source)
    named = {path: split for path in files if (split := file_split(source, path))}
    if "train" not in named.values():
        if len(named) in (0, len(files)) or settings.split == "year":
            return dict.fromkeys(files)
        named = {path: named.get(path, "train") for path in files}
    if settings.split == "year":
        raise UserError(f"{source}: its files name the split, so convert.split cannot be year")
    if others := [path.name for path in files if path not in named]:
        note(f"{source}: passed over {listed(others)}, which name no split")
    test_first = sorted(named, key=lambda path: -SPLITS.index(named[path]))
    return {path: named[path] for path in test_first}

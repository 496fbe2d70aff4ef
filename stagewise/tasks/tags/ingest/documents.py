"""Documents, from the user's records."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from stagewise.core.console import UserError, listed
from stagewise.core.splits import id_hash
from stagewise.io import delimited, paths as suffixes
from stagewise.io.records import JSON_SUFFIXES, Grid, Reading, Record, open_records
from stagewise.io.split_files import with_other_splits
from stagewise.io.text import NO_HEADER, PACKED_SUFFIXES, Dialect, Rejects, likeness, plain_name
from stagewise.tasks.tags.ingest.labels import NO_VALUE, Marked, labels_of
from stagewise.tasks.tags.ingest.settings import Fields, as_text

YEAR = re.compile(r"(?<!\d)(1[5-9]|20)\d\d(?=\D|\Z|[01]\d[0-3]\d\Z)")
NO_ID = re.compile(r"|nan|-?inf|n/?a|null|none|#n/a|#[a-z/0]+[!?]|\\n|<na>", re.IGNORECASE)


class Document(NamedTuple):
    id: str
    text: str
    labels: list[str] | None  # None if nobody tagged it
    year: int | None

    def line(self) -> bytes:
        return msgspec.json.encode(self._asdict())


def document(record: Record, fields: Fields) -> Document:
    name, text = id_and_text(record, fields)
    year = YEAR.search(str(record.get(fields.year)))
    return Document(name, text, labels_of(record, fields), int(year[0]) if year else None)


def id_and_text(record: Record, fields: Fields) -> tuple[str, str]:
    text = "\n".join(filter(None, (as_text(record.get(name), name) for name in fields.text)))
    for field in (fields.id, "id") if fields.id else ():
        if not NO_ID.fullmatch(name := as_text(record.get(field), field)):
            return name, text
    return f"{id_hash(text):016x}", text


T = TypeVar("T")
TEXT_SUFFIXES = (*JSON_SUFFIXES, *delimited.SUFFIXES)


def data_files(source: Path) -> list[Path]:
    """List a folder's text files or, if it has none, its Parquet files or else its workbooks.

    A split that those lack is taken in any format.
    """
    if not source.is_dir():
        return [source]
    suffixes.refuse_delta(source)
    files = [
        path
        for path in sorted(source.rglob("*"))
        if not any(part.startswith((".", "~$")) for part in path.relative_to(source).parts)
        and path.is_file()
        and (path.stat().st_size or not path.name.startswith("part"))  # Spark leaves empty ones
    ]
    named = (it for it in files if it.suffix.lower() in (*TEXT_SUFFIXES, *PACKED_SUFFIXES))
    found = [it for it in named if plain_name(it).suffix in TEXT_SUFFIXES]
    for kind in (suffixes.PARQUET, suffixes.WORKBOOK):
        found = found or [it for it in files if it.suffix.lower() in kind]
    found = with_other_splits(source, found, files)
    if not found:
        raise UserError(f"{source}: holds no JSON, JSON Lines, CSV, TSV, Parquet or xlsx file")
    return found


def read_records(
    path: Path,
    fields: Fields,
    convert: Callable[[Record], T],
    rejects: Rejects,
    dialect: Dialect | None = None,
) -> Iterator[T]:
    column = fields.labels if isinstance(fields.labels, str) and not fields.vectors else None
    reading = Reading(
        fields.names, dialect or fields.dialect, rejects, key=fields.key, classes=column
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
    # Only text has no other way to say that a value is missing.
    marks = NO_VALUE.difference(fields.not_missing) if table.separator else ()

    def marked(record: Record) -> T:
        if isinstance(name := fields.labels, str) and record.get(name, "").strip() in marks:
            record[name] = Marked(record[name].strip())
        return convert(record)

    return records.map(marked)

"""The records of the user's files, whatever their format."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from stages.console import UserError, explaining, listed
from stages.formats.json.columns import table_records
from stages.formats.json.layout import LINE_SUFFIXES
from stages.formats.json.records import read_json
from stages.formats.text import delimited
from stages.formats.text.broken import BadRecord, Rejects
from stages.formats.text.decoding import PACKED_SUFFIXES, plain_name
from stages.formats.text.header import NO_HEADER, Headed, letters, likeness, miscounted, named_width
from stages.formats.typed import suffixes
from stages.tags.ingest.fields import Fields, Record
from stages.tags.ingest.labels import NO_VALUE, Marked

T = TypeVar("T")
TEXT_SUFFIXES = (".json", *LINE_SUFFIXES, *delimited.SUFFIXES)
ROWS_AT_ONCE = 1000


def data_files(source: Path) -> list[Path]:
    """List a folder's text files or, if it has none, its Parquet files or else its workbooks."""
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
    if not found:
        raise UserError(f"{source}: holds no JSON, JSON Lines, CSV, TSV, Parquet or xlsx file")
    return found


def read_records(
    path: Path, fields: Fields, convert: Callable[[Record], T], rejects: Rejects
) -> Iterator[T]:
    def from_json(record: Any, _raw: bytes) -> T:
        if not isinstance(record, dict):
            raise BadRecord("the record is not an object with fields")
        return convert(record)

    def numbered(records: Iterable[Record]) -> Iterator[T]:
        for number, record in enumerate(records, 1):
            try:
                yield convert(record)
            except BadRecord as error:
                rejects.add(path, number, str(error), str(record), "row")

    if path.suffix.lower() in suffixes.PARQUET:
        return numbered(_parquet(path))
    if path.suffix.lower() in suffixes.WORKBOOK:
        from stages.formats.typed.workbook import read_workbook  # openpyxl is slow to import

        table: Headed = read_workbook(path, fields.names, fields.dialect)
    elif plain_name(path).suffix in delimited.SUFFIXES:
        table = delimited.read_delimited(
            path, lambda cells: likeness(cells, fields.names)[:1], rejects, fields.dialect
        )
    elif not fields.key and (records := table_records(path, fields.names[1:], fields.dialect)):
        return numbered(records)
    else:
        return read_json(path, from_json, rejects, fields.key)
    return _from_rows(path, table, fields, convert, rejects)


def _parquet(path: Path) -> Iterator[Record]:
    from stages.formats.typed import parquet  # and so is pyarrow

    shared = parquet.partition_of(path)
    for batch in parquet.batches(path, parquet.open_parquet(path), ROWS_AT_ONCE):
        with explaining(path, "has a value that cannot be read", *parquet.ERRORS):
            records = batch.to_pylist()
        yield from (shared | record for record in records)


def _from_rows(
    path: Path, table: Headed, fields: Fields, convert: Callable[[Record], T], rejects: Rejects
) -> Iterator[T]:
    """Read the rows below the header, whose names match in any case or spacing."""
    columns = [cell.strip() for cell in table.header]
    spelled = {letters(name): name for name in fields.names if name not in columns}
    columns = [it if it in fields.names else spelled.get(letters(it), it) for it in columns]
    if not likeness(columns, fields.names)[0]:
        start = (table.separator or ",").join(table.header)[:200]
        hint = f"; {NO_HEADER}" if table.line else ""
        raise UserError(
            f"{path}: has none of the columns {listed(fields.names, 8)}; it starts {start!r}{hint}"
        )
    for name in (name for name in fields.names if columns.count(name) > 1):
        raise UserError(f"{path}, line {table.line}: there are two columns named {name}")
    needed, place = named_width(columns), "line" if table.separator else "row"
    # Only text has no other way to say that a value is missing.
    marks = NO_VALUE.difference(fields.not_missing) if table.separator else ()
    for line, cells, text in (row for row in table.rows if "".join(row[1]).strip()):
        if cells == table.header:
            continue
        record: Record = {n: cell for n, cell in zip(columns, cells, strict=False) if n}
        if isinstance(key := fields.labels, str) and record.get(key, "").strip() in marks:
            record[key] = Marked(record[key].strip())
        try:
            if len(cells) < needed:
                raise BadRecord(miscounted(cells, columns))
            converted = convert(record)
        except BadRecord as error:
            rejects.add(path, line, str(error), text or str(record), place)
        else:
            yield converted

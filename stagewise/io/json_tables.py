"""Tables in JSON that are not stored as records: by column, or as lists of cells.

A glance at the start tells them from records, which may be too many to hold. A table by column is
then parsed whole. pandas is not used for that, as it would turn texts such as `007` into numbers.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

from stagewise.core.console import UserError, counted
from stagewise.core.memory import require_memory
from stagewise.io.json_records import read_json
from stagewise.io.json_text import (
    LINE_SUFFIXES,
    LIST_OF_RECORDS,
    NAME,
    TOO_DEEP,
    Cursor,
    is_sequence,
    is_too_deep,
    leading_members,
)
from stagewise.io.text import NO_HEADER, PLAIN, BadRecord, Dialect, likeness, plain_name

ROWS = re.compile(r"\[\s*\[")
# A list of anything but records, or an object that starts with such a list or a plain value.
CELLS = r"\[\s*[^\s{]"
COLUMN = re.compile(rf"{CELLS}|\{{{NAME.pattern}({CELLS}|[^\s\[{{])")
MOST_COLUMNS = 100_000
BYTES_PER_CHARACTER = 4  # the least that the text and its parsed values take

Record = dict[str, Any]


def table_records(path: Path, wanted: Collection[str], dialect: Dialect) -> Iterator[Record] | None:
    """Give a table's rows as records, or None for a file that holds records already."""
    cursor = Cursor(path, dialect)
    start = cursor.glance()
    if ROWS.match(start):
        return _from_rows(path, read_json(path, lambda row, _: row, dialect=dialect), dialect)
    if not (names := _leading_columns(path, start, wanted)):
        return None
    try:
        members = _parse_whole(cursor)
    except BadRecord as error:
        if likeness(names, wanted)[0]:
            raise UserError(f"{path}: {error}") from None
        return None  # they may be records after all, of which a broken one can be set aside

    first = next(iter(members.values()))
    if not all(_is_column(member, type(first)) for member in members.values()):
        return None
    if isinstance(first, list) and members.keys() - {"index"} == {"columns", "data"}:
        rows = _from_rows(path, [members["columns"], *members["data"]], PLAIN)  # pandas' `split`
        return _with_ids(rows, members.get("index", []))
    if not likeness(list(members), wanted)[0] and len(first) <= len(members):
        return None
    return _from_objects(members) if isinstance(first, dict) else _from_lists(path, members)


def _leading_columns(path: Path, start: str, wanted: Collection[str]) -> list[str]:
    """Name the first columns, or none if the file does not start as one object of columns."""
    members = list(leading_members(start))
    if not members or plain_name(path).suffix in LINE_SUFFIXES or is_sequence(start):
        return []
    first_name, first_place = members[0]
    holds_records = any(LIST_OF_RECORDS.match(start, place) for _, place in members)
    if holds_records or not COLUMN.match(start, first_place):
        return []

    # Records that are keyed by id look like columns. They have the wanted names one level down.
    first_keys = [key for key, _ in leading_members(start[first_place:])]
    if likeness(first_keys, wanted)[0] and not likeness([first_name], wanted)[0]:
        return []
    names = [name for name, _ in members]
    expected_members = len(names) * path.stat().st_size / len(start)
    return names if likeness(names, wanted)[0] or expected_members <= MOST_COLUMNS else []


def _parse_whole(cursor: Cursor) -> dict[str, Any]:
    path, what = cursor.path, "a table by column, which is read whole,"
    require_memory(path, what, BYTES_PER_CHARACTER * path.stat().st_size)
    blocks, length = [], 0
    for block in chain([cursor.text], cursor.blocks()):
        blocks.append(block)
        length += len(block)
        require_memory(path, what, BYTES_PER_CHARACTER * length)  # a packed file hides its size
    try:
        members = json.loads("".join(blocks))
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    except ValueError as error:
        raise BadRecord(f"broken JSON: {error}") from None
    if is_too_deep([members]):
        raise BadRecord(TOO_DEEP)
    return members


def _is_column(member: Any, kind: type[Any]) -> bool:
    """Tell whether a member is of the first one's kind, and holds cells and not records."""
    if not isinstance(member, kind):
        return False
    cells = member.values() if isinstance(member, dict) else member
    return not isinstance(next(iter(cells), None), dict)


def _from_objects(columns: dict[str, dict[str, Any]]) -> Iterator[Record]:
    keys = list(dict.fromkeys(chain.from_iterable(columns.values())))

    def row(key: str) -> Record:
        return {name: column.get(key) for name, column in columns.items()}

    return _with_ids(map(row, keys), keys)


def _from_lists(path: Path, columns: dict[str, list[Any]]) -> Iterator[Record]:
    first_name, first = next(iter(columns.items()))
    for name, column in columns.items():
        if len(column) != len(first):
            raise UserError(
                f"{path}: {name} has {counted(len(column), 'value')}, and {first_name} has "
                f"{len(first):,}; as columns, they must be of one length"
            )
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _from_rows(path: Path, rows: Iterable[Any], dialect: Dialect) -> Iterator[Record]:
    names: list[str] | None = None
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or (names and len(row) != len(names)):
            raise UserError(f"{path}: list {number:,} does not have a cell for each column")
        if names is None and dialect.is_header(header := list(map(str, row))):
            if len(set(header)) < len(header):
                raise UserError(f"{path}: two columns have one name; {NO_HEADER}")
            names = header
        else:
            names = names or dialect.names(path, len(row))
            yield dict(zip(names, row, strict=True))


def _with_ids(records: Iterator[Record], index: list[Any]) -> Iterator[Record]:
    """Give each record its key as `id`, as when they are keyed by it, unless that only counts."""
    if all(str(key) == str(number) for number, key in enumerate(index)):
        return records
    keys = chain(index, count())
    return ({"id": key} | record for record, key in zip(records, keys, strict=False))

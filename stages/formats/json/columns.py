"""Tables that JSON holds by column, or as lists of cells, in the layouts that pandas writes."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from stages.console import UserError, counted
from stages.formats.json.cursor import Cursor
from stages.formats.json.layout import GAP, GLANCE, LINE_SUFFIXES, NAME, TWO_LINES, member_name
from stages.formats.json.records import read_json
from stages.formats.text.broken import BadRecord
from stages.formats.text.decoding import plain_name
from stages.formats.text.header import NO_HEADER, Dialect, likeness

Record = dict[str, Any]

# A list of anything but records, or an object that starts with such a list or a plain value.
CELLS = r"\[\s*[^\s{]"
COLUMN = re.compile(rf"{CELLS}|\{{{NAME.pattern}({CELLS}|[^\s\[{{])")
ROWS = re.compile(r"\[\s*\[")
MOST_COLUMNS = 2**14  # before a wanted one; more are records that are keyed by id


def table_records(path: Path, wanted: Collection[str], dialect: Dialect) -> Iterator[Record] | None:
    """Give such a table's rows as records, or None for a file that holds records already."""
    cursor = Cursor(path, dialect, longest=sys.maxsize)
    start = cursor.peek()
    cursor.look_ahead(GLANCE)
    if ROWS.match(cursor.text, cursor.at):
        return _from_rows(path, read_json(path, lambda row, _: row, dialect=dialect), dialect)
    first = start == "{" and NAME.match(cursor.text, cursor.at + 1)
    if not first or not COLUMN.match(cursor.text, first.end()):
        return None
    if plain_name(path).suffix in LINE_SUFFIXES or TWO_LINES.match(cursor.text, cursor.at):
        return None
    with suppress(BadRecord):  # which reading it as records will explain
        return _from_members(path, _members(cursor, wanted), wanted)
    return None


def _members(cursor: Cursor, wanted: Collection[str]) -> dict[str, Any]:
    """Read an object's members, or none once it is plain that they are no columns."""
    members: dict[str, Any] = {}
    cursor.take(1)
    while cursor.peek(GAP) != "}":
        name, length = member_name(cursor)
        cursor.take(length)
        cursor.look_ahead(GLANCE // 8)
        if not COLUMN.match(cursor.text, cursor.at):
            return {}
        members[name], length = cursor.decode()
        cursor.take(length)
        is_record = len(members) == 1 and isinstance(members[name], dict)
        if (
            is_record
            and likeness(list(members[name]), wanted)[0]
            and not likeness([name], wanted)[0]
        ):
            return {}
        if len(members) == MOST_COLUMNS and not likeness(list(members), wanted)[0]:
            return {}
    cursor.take(1)
    return {} if cursor.peek() else members


def _from_members(
    path: Path, members: dict[str, Any], wanted: Collection[str]
) -> Iterator[Record] | None:
    if len({type(column) for column in members.values()}) != 1:
        return None
    first = next(iter(members.values()))
    if isinstance(first, list) and {"columns", "data"} <= {*members} <= {
        "columns",
        "data",
        "index",
    }:
        rows = _from_rows(path, [members["columns"], *members["data"]], Dialect())
        return _indexed(rows, members.get("index", []))
    if not likeness(list(members), wanted)[0] and len(first) <= len(members):
        return None
    if isinstance(first, dict):
        keys = list(dict.fromkeys(chain.from_iterable(members.values())))
        return _indexed(({name: it.get(key) for name, it in members.items()} for key in keys), keys)
    for name, column in members.items():
        if len(column) != len(first):
            raise UserError(
                f"{path}: {name} has {counted(len(column), 'value')}, and {next(iter(members))} "
                f"has {len(first):,}; as columns, they must be of one length"
            )
    return (dict(zip(members, row, strict=True)) for row in zip(*members.values(), strict=True))


def _indexed(records: Iterator[Record], index: list[Any]) -> Iterator[Record]:
    """Give each record its key as `id`, as when they are keyed by it, unless that only counts."""
    if all(str(key) == str(number) for number, key in enumerate(index)):
        return records
    return ({"id": key} | it for it, key in zip(records, chain(index, count()), strict=False))


def _from_rows(path: Path, rows: Iterable[Any], dialect: Dialect) -> Iterator[Record]:
    names = None
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) != len(names or row):
            raise UserError(f"{path}: list {number:,} does not have a cell for each column")
        if names is None and dialect.is_header(list(map(str, row))):
            if len({*(names := list(map(str, row)))}) < len(row):
                raise UserError(f"{path}: two columns have one name; {NO_HEADER}")
            continue
        names = names or dialect.names(path, len(row))
        yield dict(zip(names, row, strict=True))

"""The records of a JSON file of any size and layout, and JSON Lines.

One cursor can read every layout. Wherever it stands between two records at the end of a block, the
next blocks take a faster way, on all cores, for as long as each line is one whole record.
"""

import io
import json
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stagewise.core.console import UserError, counted, warn
from stagewise.core.files import atomic_file, transaction
from stagewise.core.parallel import ordered_map
from stagewise.io.json_text import (
    GAP,
    GLANCE,
    LINE_SUFFIXES,
    NAME,
    TWO_LINES,
    Cursor,
    Layout,
    broken_length,
    check_depth,
    layouts,
    member_name,
)
from stagewise.io.text import (
    NO_HEADER,
    PLAIN,
    BadRecord,
    Dialect,
    Rejects,
    likeness,
    plain_name,
    setting_aside,
)

T = TypeVar("T")
Convert = Callable[[Any, bytes], T]  # a record, and its JSON on one line; may raise BadRecord

LINES_PER_WRITE = 200
WAITING_WRITES = 8
LINE_BREAK = re.compile(rb"[\r\n]\s*")
AFTER_RECORD = re.compile(r"[ \t]*([\r\n,\]}{]|\Z)")


def as_written(_record: Any, raw: bytes) -> bytes:
    """Keep a record's own text, so that numbers keep digits that a float would lose."""
    return raw


def read_json(
    path: Path,
    convert: Convert[T],
    rejects: Rejects | None = None,
    key: str | None = None,
    dialect: Dialect = PLAIN,
) -> Iterator[T]:
    cursor = Cursor(path, dialect)
    parts = (_records(cursor, it, convert, rejects or Rejects()) for it in layouts(cursor, key))
    return chain.from_iterable(chain.from_iterable(parts))


def convert_json(
    source: Path, destination: Path, key: str | None, aside: Path | None, dialect: Dialect = PLAIN
) -> int:
    """Write a JSON file's records as JSON Lines, and return their number."""
    hint = "--set-aside FILE sets such records aside"
    with transaction(), setting_aside(aside) if aside else nullcontext(Rejects(hint)) as rejects:
        return write_lines(destination, read_json(source, as_written, rejects, key, dialect))


def write_lines(path: Path, lines: Iterable[bytes]) -> int:
    """Write the lines to a file, whole or not at all, and return their number."""
    count, lines = 0, iter(lines)
    with atomic_file(path) as draft, draft.open("wb") as stream, ThreadPoolExecutor(1) as writer:
        writes: deque[Future[int]] = deque()  # on another core, while the next lines are made
        while chunk := list(islice(lines, LINES_PER_WRITE)):
            count += len(chunk)
            writes.append(writer.submit(stream.write, b"\n".join([*chunk, b""])))
            if len(writes) > WAITING_WRITES:
                writes.popleft().result()
        for write in writes:
            write.result()
    return count


def _records(
    cursor: Cursor, layout: Layout, convert: Convert[T], rejects: Rejects
) -> Iterator[list[T]]:
    while True:
        if not cursor.pass_over(GAP) and layout is not Layout.KEYED:
            yield from _whole_blocks(cursor, convert)
        if cursor.peek(GAP) == layout.value:
            cursor.take(len(layout.value))
            return
        if not cursor.peek():
            rejects.refuse(cursor.path, cursor.line, "ends before its records do; it is cut off")
            warn(f"{cursor.path}: ends before its records do; it is cut off")
            return
        length = 0
        try:
            record, raw, length = _next_record(cursor, layout)
            converted = convert(record, raw)
        except BadRecord as error:
            rejects.refuse(cursor.path, line := cursor.line, str(error))
            text = cursor.take(length or broken_length(cursor, layout))
            rejects.add(cursor.path, line, str(error), text)
        else:
            cursor.at += length
            yield [converted]


def _next_record(cursor: Cursor, layout: Layout) -> tuple[Any, bytes, int]:
    """Return the next record, its JSON and its length in the file, without moving the cursor."""
    name, start = member_name(cursor) if layout is Layout.KEYED else (None, 0)
    record, end = cursor.decode(start)
    if not AFTER_RECORD.match(cursor.text, cursor.at + end):
        raise BadRecord("broken JSON: expected a comma or a new line after the record")
    raw = cursor.text[cursor.at + start : cursor.at + end].encode()
    if b"\n" in raw or b"\r" in raw:  # which no string holds unescaped
        raw = LINE_BREAK.sub(b"", raw)
    check_depth([raw])
    if name is not None:
        if not isinstance(record, dict):
            raise BadRecord(f"{name} is no record, unlike the members before it")
        if str(record.get("id", not name)) != name:
            field = "_key" if "id" in record else "id"
            raw = f'{{"{field}":{json.dumps(name)}{"," if record else ""}'.encode() + raw[1:]
            record[field] = name
    return record, raw, end


def _whole_blocks(cursor: Cursor, convert: Convert[T]) -> Iterator[list[T]]:
    """Read blocks the fast way, up to the first that needs the cursor."""
    offered: deque[str] = deque()

    def offers() -> Iterator[bytes]:
        for block in cursor.blocks():
            offered.append(block)
            yield block.encode()

    # Merely checking records is quicker than sending them to another process and back.
    work, blocks = partial(_whole_lines, convert), offers()
    results = (work(it) for it in blocks) if convert is as_written else ordered_map(work, blocks)
    with closing(results):
        for result in results:
            if result is None:
                break
            offered.popleft()
            cursor.pass_lines(result[1])
            yield result[0]
    cursor.returned.extendleft(reversed(offered))


def _whole_lines(convert: Convert[T], block: bytes) -> tuple[list[T], int] | None:
    """Return a block's records and its number of lines, or None unless each line is a record."""
    if block[-1:] not in b"\n":
        return None
    lines = io.BytesIO(block.replace(b"\r", b" ")).readlines()
    raws: list[Any] = [raw for line in lines if (raw := line.strip(b" \t,\n"))]
    try:
        check_depth(raws)
        if convert is as_written:  # checking takes half as long as building the values
            deque(map(msgspec.json.Decoder(msgspec.Raw).decode, raws), maxlen=0)
            return raws, len(lines)
        return list(map(convert, map(msgspec.json.decode, raws), raws)), len(lines)
    except (ValueError, RecursionError, BadRecord):
        return None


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

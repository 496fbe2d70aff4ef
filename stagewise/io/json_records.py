"""Reading the records of a JSON file of any size and layout, and writing JSON Lines.

One cursor can read every layout. Wherever it stands between two records at the end of a block, the
next blocks take a faster way, on all cores, for as long as each line is one whole record.
"""

import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stagewise.core.console import warn
from stagewise.core.files import atomic_file, transaction
from stagewise.core.parallel import ordered_map
from stagewise.io.json_text import (
    GAP,
    Cursor,
    Layout,
    broken_length,
    check_depth,
    layouts,
    member_name,
)
from stagewise.io.text import PLAIN, BadRecord, Dialect, Rejects, setting_aside

T = TypeVar("T")
Convert = Callable[[Any, bytes], T]  # a record, and its JSON on one line; may raise BadRecord

LINES_PER_WRITE = 200
WAITING_WRITES = 8
CUT_OFF = "ends before its records do; it is cut off"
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
    """Convert each record, in order. `key` is the dotted path to them within an object."""
    cursor = Cursor(path, dialect)
    for layout in layouts(cursor, key):
        for batch in _record_batches(cursor, layout, convert, rejects or Rejects()):
            yield from batch


def convert_json(
    source: Path, destination: Path, key: str | None, aside: Path | None, dialect: Dialect = PLAIN
) -> int:
    """Write a JSON file's records as JSON Lines, and return their number."""
    hint = "--set-aside FILE sets such records aside"
    with transaction(), setting_aside(aside) if aside else nullcontext(Rejects(hint)) as rejects:
        return write_lines(destination, read_json(source, as_written, rejects, key, dialect))


def write_lines(path: Path, lines: Iterable[bytes]) -> int:
    """Write the lines to a file, whole or not at all, and return their number."""
    lines = iter(lines)
    count = 0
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


def _record_batches(
    cursor: Cursor, layout: Layout, convert: Convert[T], rejects: Rejects
) -> Iterator[list[T]]:
    """Read from the first record to the last, a block at a time where that can be done."""
    while True:
        if not cursor.pass_over(GAP) and layout is not Layout.KEYED:
            yield from _whole_blocks(cursor, convert)
        if cursor.peek(GAP) == layout.value:
            cursor.take(len(layout.value))
            return
        if not cursor.peek():
            rejects.refuse(cursor.path, cursor.line, CUT_OFF)
            warn(f"{cursor.path}: {CUT_OFF}")
            return
        length = 0
        try:
            record, raw, length = _next_record(cursor, layout)
            converted = convert(record, raw)
        except BadRecord as error:
            line = cursor.line
            rejects.refuse(cursor.path, line, str(error))  # before any search for its end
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
        raw = _add_key(record, raw, name)
    return record, raw, end


def _add_key(record: Any, raw: bytes, key: str) -> bytes:
    """Give a record its key as `id`, or as `_key` if it has another id, and return its new JSON."""
    if not isinstance(record, dict):
        raise BadRecord(f"{key} is no record, unlike the members before it")
    if "id" in record and str(record["id"]) == key:
        return raw
    field = "_key" if "id" in record else "id"
    member = f'"{field}":{json.dumps(key)}' + ("," if record else "")
    record[field] = key
    return b"{" + member.encode() + raw[1:]


def _whole_blocks(cursor: Cursor, convert: Convert[T]) -> Iterator[list[T]]:
    """Read blocks the fast way, up to the first that needs the cursor."""
    offered: deque[str] = deque()

    def offers() -> Iterator[bytes]:
        for block in cursor.blocks():
            offered.append(block)
            yield block.encode()

    # Merely checking records is quicker than sending them to another process and back.
    work, blocks = partial(_whole_lines, convert), offers()
    results = (
        (work(block) for block in blocks) if convert is as_written else ordered_map(work, blocks)
    )
    with closing(results):
        for result in results:
            if result is None:
                break
            records, line_count = result
            offered.popleft()
            cursor.pass_lines(line_count)
            yield records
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

"""The records of a JSON file of any size and layout, and JSON Lines.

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
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stages.console import warn
from stages.formats.files.atomic import atomic_file, together
from stages.formats.files.parallel import ordered_map
from stages.formats.json.cursor import Cursor, check_depth
from stages.formats.json.layout import GAP, Layout, layouts, member_name
from stages.formats.json.recovery import broken_length
from stages.formats.text.broken import BadRecord, Rejects, setting_aside
from stages.formats.text.header import PLAIN, Dialect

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
    with together(), setting_aside(aside) if aside else nullcontext(Rejects(hint)) as rejects:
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

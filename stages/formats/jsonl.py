"""JSON lists of records to JSON Lines, a record at a time."""

import codecs
import json
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import ijson

from stages.console import UserError, counted
from stages.formats.atomic import atomic_file


def _holds_list(path: Path) -> bool:
    with _open_past_bom(path) as stream:
        return stream.read(4096).lstrip().startswith(b"[")


def read_records(path: Path) -> Iterator[Any]:
    if not _holds_list(path):
        raise UserError(f"{path}: expected a JSON list of records, [{{…}}, {{…}}], in UTF-8")
    count = 0
    with _open_past_bom(path) as stream:
        try:
            for record in ijson.items(stream, "item"):
                yield record
                count += 1
        except (ijson.JSONError, UnicodeDecodeError) as error:
            cause = error.args[0] if isinstance(error, ijson.JSONError) else "not UTF-8"
            cause = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
            raise UserError(
                f"{path}: broken JSON after {counted(count, 'record')} ({cause.splitlines()[0]})"
            ) from None


def write_lines(path: Path, records: Iterable[Any]) -> int:
    """Returns the number of records."""
    count = 0
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as stream:
        for record in records:
            stream.write(_encode(record) + "\n")
            count += 1
    return count


def _encode(value: Any) -> str:
    """As `json.dumps`, but numbers keep every digit, which a trip through float would not."""
    if isinstance(value, dict):
        members = (f"{_encode(key)}: {_encode(item)}" for key, item in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_encode, value)) + "]"
    return str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)


def _open_past_bom(path: Path) -> IO[bytes]:
    stream = path.open("rb")
    if stream.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        stream.seek(0)
    return stream

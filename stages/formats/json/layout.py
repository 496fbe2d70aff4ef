"""Where a JSON file keeps its records."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum

from stages.console import UserError, listed, note
from stages.formats.json.cursor import DECODER, Cursor
from stages.formats.text.broken import BadRecord
from stages.formats.text.decoding import plain_name

LINE_SUFFIXES = (".jsonl", ".ndjson")
GAP = re.compile(r"[\s,\ufeff]*")
# Some releases of allMeSH begin {'articles'=[
NAME = re.compile(
    r"""[\s,]*(?:("(?:[^"\\\n]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*")|'(\w+)')\s*[:=]\s*"""
)
LIST_OF_RECORDS = re.compile(r"\[\s*\{")
EMPTY_LIST_ALONE = re.compile(r"\{[^:=]*[:=]\s*\[\s*]\s*}\s*\Z")
TWO_LINES = re.compile(r".*}\s*\n\{")
GLANCE = 2**19  # characters from which the layout is judged
LONGEST_NAME = 2**12


class Layout(Enum):
    """How a file holds its records. The value is the character that closes them."""

    LIST = "]"
    KEYED = "}"
    SEQUENCE = ""


def layouts(cursor: Cursor, key: str | None) -> Iterator[Layout]:
    """Yield the layout once, at the first record. The caller reads on to the last record."""
    start = cursor.peek()
    cursor.look_ahead(GLANCE)
    if not start:
        raise UserError(f"{cursor.path}: is empty")
    if start == "[":
        cursor.take(1)
        yield Layout.LIST
    elif plain_name(cursor.path).suffix in LINE_SUFFIXES:
        yield Layout.SEQUENCE
    elif start != "{":
        raise cursor.error("expected a JSON list or object, or JSON Lines")
    elif key or (layout := _guess(cursor.text[cursor.at :])) is Layout.LIST:
        yield from _inside(cursor, key.split(".") if key else [])
    else:
        if layout is Layout.KEYED:
            note(f"{cursor.path}: read as records keyed by id; if they lie deeper, give their key")
        cursor.take(len(layout.value))
        yield layout
    if cursor.peek():
        raise cursor.error("there is more after the end of the JSON")


def member_name(cursor: Cursor) -> tuple[str, int]:
    """Return the name ahead, and how far ahead its value starts."""
    match = NAME.match(cursor.text, cursor.at)
    if not match or match.end() == len(cursor.text):
        cursor.look_ahead(LONGEST_NAME)
        if not (match := NAME.match(cursor.text, cursor.at)):
            raise BadRecord("broken JSON: expected a name in double quotes and a colon")
    return match[2] or json.loads(match[1], strict=False), match.end() - cursor.at


def _guess(text: str) -> Layout:
    """Guess the layout of a text that starts with an object. A list is one that it holds."""
    if TWO_LINES.match(text):  # even if the first is broken
        return Layout.SEQUENCE
    with suppress(ValueError, RecursionError):
        if text[DECODER.raw_decode(text)[1] :].strip():
            return Layout.SEQUENCE
    at, starts = 1, set()
    with suppress(ValueError, RecursionError):
        while match := NAME.match(text, at):
            if LIST_OF_RECORDS.match(text, match.end()):
                return Layout.LIST
            starts.add(text[match.end() : match.end() + 1] or "{")
            at = DECODER.raw_decode(text, match.end())[1]
    if EMPTY_LIST_ALONE.match(text):
        return Layout.LIST
    return Layout.KEYED if starts == {"{"} else Layout.SEQUENCE


def _inside(cursor: Cursor, keys: Sequence[str]) -> Iterator[Layout]:
    """Enter the member at the path `keys`, or else the only list of records."""
    found, others = None, []
    empty = EMPTY_LIST_ALONE.match(cursor.text, cursor.at)
    cursor.take(1)
    try:
        while cursor.peek(GAP) not in ("}", ""):
            name, length = member_name(cursor)
            cursor.take(length)
            cursor.look_ahead(LONGEST_NAME)
            start, is_list = cursor.peek(), empty or LIST_OF_RECORDS.match(cursor.text, cursor.at)
            if not (name == keys[0] if keys else is_list):
                others.append(name)
                _skip_value(cursor)
            elif found:
                raise cursor.error(f"both {found} and {name} hold records; give one as the key")
            elif start not in ("{" if keys[1:] else "[{"):
                raise cursor.error(f"{name} holds no records")
            else:
                found = name
                if keys[1:]:
                    yield from _inside(cursor, keys[1:])
                else:
                    yield Layout.LIST if cursor.take(1) == "[" else Layout.KEYED
    except BadRecord as error:
        raise cursor.error(str(error)) from None
    cursor.take(len(cursor.peek()))
    if found is None:
        raise UserError(f"{cursor.path}: has no key {'.'.join(keys)}, only {listed(others, 8)}")
    if others:
        note(f"{cursor.path}: the records are those under {found}; passed over {listed(others)}")


def _skip_value(cursor: Cursor) -> None:
    """Skip a value. A list goes item by item, because it may be of any length."""
    if cursor.peek() != "[":
        cursor.take(cursor.decode()[1])
        return
    cursor.take(1)
    while cursor.peek(GAP) != "]":
        cursor.take(cursor.decode()[1])
    cursor.take(1)

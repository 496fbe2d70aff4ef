"""Moving through a JSON text of any size: where its records lie, and where each one ends."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from stagewise.core.console import UserError, listed, note
from stagewise.core.memory import require_memory
from stagewise.io.text import LONGEST_RECORD, PLAIN, BadRecord, Dialect, plain_name, text_blocks

DEEPEST = 200
TOO_DEEP = f"the record is nested more than {DEEPEST} deep"
SPACE = re.compile(r"\s*")
DECODER = json.JSONDecoder()
# Characters to have on either side: behind for a record's indentation, and ahead so that a number
# or a word is not taken for whole too early.
MARGIN = 64


class Cursor:
    def __init__(self, path: Path, dialect: Dialect = PLAIN, longest: int = LONGEST_RECORD) -> None:
        self.longest = longest  # of a value that is decoded
        self.path, self.text, self.at = path, "", 0
        self.returned: deque[str] = deque()  # blocks that were taken and not used
        self._blocks = text_blocks(path, dialect)
        self._line, self._counted = 1, 0

    @property
    def line(self) -> int:
        self._line += self.text.count("\n", self._counted, self.at)
        self._counted = self.at
        return self._line

    def pass_lines(self, count: int) -> None:
        """Count the lines of a block that was used without the cursor."""
        self._line += count

    def blocks(self) -> Iterator[str]:
        """Yield the blocks that come after the text in hand."""
        while self.returned:
            yield self.returned.popleft()
        while (block := next(self._blocks, None)) is not None:
            yield block

    def extend(self) -> bool:
        """Double the text ahead, or return False at the end of the file."""
        ahead, more, size = self.text[self.at :], [], 0
        for block in self.blocks():
            more.append(block)
            if (size := size + len(block)) > len(ahead):
                break
        if size:
            self._line = self.line
            behind = self.text[max(self.at - MARGIN, 0) : self.at]
            self.text = "".join([behind, ahead, *more])
            self.at = self._counted = len(behind)
        return size > 0

    def look_ahead(self, length: int) -> None:
        while len(self.text) - self.at < length and self.extend():
            pass

    def pass_over(self, pattern: re.Pattern[str] = SPACE) -> str:
        """Skip the pattern, and return the next character of the text in hand, if any."""
        match = pattern.match(self.text, self.at)
        self.at = match.end() if match else self.at
        return self.text[self.at : self.at + 1]

    def peek(self, pattern: re.Pattern[str] = SPACE) -> str:
        """Skip the pattern, and return the next character, or nothing at the end of the file."""
        while not (char := self.pass_over(pattern)) and self.extend():
            pass
        return char

    def find(self, pattern: re.Pattern[str]) -> int | None:
        """Tell how far ahead the next match is, within a record's length."""
        while not (match := pattern.search(self.text, self.at + 1)):
            if len(self.text) - self.at > LONGEST_RECORD or not self.extend():
                return None
        return match.start() - self.at

    def decode(self, skip: int = 0) -> tuple[Any, int]:
        """Return the value that starts `skip` characters ahead, and how far ahead it ends."""
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at + skip)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - MARGIN
                if cut and len(self.text) - self.at > self.longest:
                    raise self._too_long() from None
                if cut:
                    require_memory(self.path, "one of its values", 4 * len(self.text))
                if not cut or not self.extend():
                    raise self._explained(error) from None
            except RecursionError:
                raise BadRecord(TOO_DEEP) from None
            except ValueError:
                raise BadRecord("a number has too many digits") from None
            else:
                length = end - self.at
                if length > self.longest:
                    raise self._too_long()
                sure = self.text[end - 1] in '}]"' or end < len(self.text) - MARGIN
                if sure or not self.extend():
                    return value, length

    def take(self, length: int) -> str:
        self.at += length
        return self.text[self.at - length : self.at]

    def error(self, cause: str) -> UserError:
        return UserError(f"{self.path}, line {self.line:,}: {cause}")

    def _too_long(self) -> UserError:
        return self.error(f"a record is longer than the limit of {LONGEST_RECORD >> 20} MB")

    def _explained(self, error: json.JSONDecodeError) -> BadRecord:
        lines = self.text.count("\n", self.at, error.pos)
        place = f" on line {self.line + lines:,}" if lines else ""
        near = self.text[max(self.at, error.pos - 20) : error.pos + 10]
        cause = error.msg.lower().removesuffix(" at").removesuffix(" starting")
        return BadRecord(f"broken JSON: {cause}{place}, near {near!r}")


def check_depth(raws: Iterable[bytes]) -> None:
    """Refuse records that nest too deep. Only those with enough brackets are parsed for it."""
    level = [
        json.loads(raw)
        for raw in raws
        if (raw.rfind(b"{") > 0 or raw.find(b"[") < raw.rfind(b"["))
        and len(raw) - len(raw.replace(b"[", b"").replace(b"{", b"")) > DEEPEST
    ]
    for _ in range(DEEPEST if level else 0):
        inner = (its.values() if isinstance(its, dict) else its for its in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise BadRecord(TOO_DEEP)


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


FIRST_KEY = re.compile(r'\{\s*"[^"]*"\s*:')
CLOSING = re.compile(r"\s*(]\s*}?|})\s*\Z")
# A whole string, a bracket, or else a quotation mark that is out of place.
TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"(?=\s*[:,\]}])|[\[\]{}"]')


def broken_length(cursor: Cursor, layout: Layout) -> int:
    cursor.look_ahead(GLANCE)
    is_line = layout is Layout.SEQUENCE and not re.compile(r"\{\s*\n").match(cursor.text, cursor.at)
    if is_line:
        return cursor.find(re.compile(r"[\r\n]")) or _to_the_end(cursor, layout)
    length = _balanced(cursor) or cursor.find(_next_start(cursor, layout))
    return length or _to_the_end(cursor, layout)


def _balanced(cursor: Cursor) -> int | None:
    """Measure the record up to its closing brace, if its strings and brackets are sound."""
    if cursor.text[cursor.at] not in '{"':
        return None
    opened = []
    for token in TOKEN.finditer(cursor.text, cursor.at):
        if token[0] in "[{":
            opened.append(token[0])
        elif token[0] in ']}"':
            if not opened or opened.pop() + token[0] not in ("[]", "{}"):
                return None
            if not opened:
                return token.end() - cursor.at
    return None


def _next_start(cursor: Cursor, layout: Layout) -> re.Pattern[str]:
    """Make a pattern for text that begins as this record does."""
    before = cursor.text[max(cursor.at - MARGIN, 0) : cursor.at].rpartition("\n")[2]
    if not before.strip(", \t"):
        return re.compile(r"\n" + re.escape(before) + ('"' if layout is Layout.KEYED else r"\{"))
    if layout is Layout.KEYED:
        return re.compile(r'(?<=}),\s*"[^"]*"\s*:\s*\{')
    first_key = FIRST_KEY.match(cursor.text, cursor.at)
    return re.compile(r",\s*" + re.escape(first_key[0] if first_key else "{"))


def _to_the_end(cursor: Cursor, layout: Layout) -> int:
    if cursor.extend():
        raise cursor.error("a broken record cannot be set aside, because its end cannot be found")
    closing = CLOSING.search(cursor.text, cursor.at + 1) if layout.value else None
    is_closed = closing and layout.value in closing[0]
    return (closing.start() if closing and is_closed else len(cursor.text)) - cursor.at

"""Where a broken JSON record ends, so that it can be set aside."""

import re

from stages.formats.json.cursor import MARGIN, Cursor
from stages.formats.json.layout import GLANCE, Layout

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

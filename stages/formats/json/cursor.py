"""A place in a JSON text of any size, with the little of the text that lies just ahead."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from stages.console import UserError
from stages.formats.files.memory import require_memory
from stages.formats.text.broken import LONGEST_RECORD, BadRecord
from stages.formats.text.decoding import text_blocks
from stages.formats.text.header import PLAIN, Dialect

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

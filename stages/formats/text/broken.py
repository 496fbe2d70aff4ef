"""What becomes of a record that cannot be read: an error, or a line in a file of such records."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from stages.console import UserError, counted, warn
from stages.formats.files.atomic import atomic_file, writing

LONGEST_RECORD = 16 * 2**20  # characters


class BadRecord(Exception):
    """A record that cannot be read. The message says what is wrong, but not where it is."""


@dataclass
class Rejects:
    hint: str = ""  # how to have them set aside
    stream: IO[str] | None = None
    path: Path = Path()  # of that stream
    count: int = 0

    def refuse(self, path: Path, line: int, cause: str, place: str = "line") -> None:
        """Raise for a broken record, unless there is a set-aside file to write it to."""
        if not self.stream:
            raise UserError(f"{path}, {place} {line:,}: {cause}{self.hint and '; '}{self.hint}")

    def add(self, path: Path, line: int, cause: str, text: str, place: str = "line") -> None:
        self.refuse(path, line, cause, place)
        entry = {"file": path.name, "line": line, "cause": cause, "text": text}
        with writing(self.path):
            print(json.dumps(entry), file=self.stream)
        self.count += 1


@contextmanager
def setting_aside(path: Path, shown_as: Path | None = None) -> Iterator[Rejects]:
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8") as stream:
        yield (rejects := Rejects(stream=stream, path=path))
    if rejects.count:
        warn(f"{counted(rejects.count, 'broken record')} set aside → {shown_as or path}")

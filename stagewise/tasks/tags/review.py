"""The file of generated documents, which a person may edit, add to and strike records from.

A ledger beside it has the ids that augment wrote, by which a deleted line is known, and the lines
that the parameters no longer ask for.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stagewise.core.files import Format
from stagewise.io.json_records import read_json, write_lines
from stagewise.io.text import BadRecord
from stagewise.tasks.tags.corpus import GENERATED

LEDGER = GENERATED.with_name("ledger.json")
FORMAT = Format("stagewise.ledger", 1)
EMPTY_LEDGER: dict[str, Any] = {"written": [], "struck": [], "shelved": {}}

Lines = dict[str, bytes]  # by the document's id


@dataclass(frozen=True)
class Review:
    """The generated documents, as the person left them."""

    in_file: Lines  # with those that the person added
    generated: Lines  # with those that are shelved
    struck: set[str]

    @property
    def kept(self) -> Lines:
        return self.generated | self.in_file

    def save(self, wanted: Lines) -> None:
        """Write the wanted lines and those that the person added, and shelve the others."""
        generated = self.generated | wanted
        added = [line for name, line in self.in_file.items() if name not in generated]
        shelved = {name: line for name, line in self.generated.items() if name not in wanted}
        self._save_ledger(written=[], shelved=generated)  # no crash may make a record look struck
        write_lines(GENERATED, [*wanted.values(), *added] or [b""])  # DVC warns of an empty file
        self._save_ledger(written=wanted, shelved=shelved)

    def _save_ledger(self, written: Iterable[str], shelved: Lines) -> None:
        ledger = {
            "written": list(written),
            "struck": sorted(self.struck),
            "shelved": {name: line.decode() for name, line in shelved.items()},
        }
        FORMAT.write_json(LEDGER, ledger)


def read_review() -> Review:
    """Read the edits. What was written and is gone was struck, unless the whole file is gone."""
    ledger = FORMAT.read_json(LEDGER) if LEDGER.exists() else EMPTY_LEDGER
    in_file: Lines = {}
    struck = set(ledger["struck"])
    if GENERATED.exists():
        if GENERATED.read_bytes().strip():
            in_file = dict(read_json(GENERATED, _id_and_line))
        struck = struck.union(ledger["written"]) - in_file.keys()

    in_ledger = {*ledger["written"], *ledger["struck"], *ledger["shelved"]}
    generated = {name: line.encode() for name, line in ledger["shelved"].items()}
    generated |= {name: line for name, line in in_file.items() if name in in_ledger}
    return Review(in_file, generated, struck)


def _id_and_line(record: Any, line: bytes) -> tuple[str, bytes]:
    match record:
        case {"id": str(name), "text": str(), "labels": list(labels)}:
            if all(isinstance(label, str) for label in labels):
                return name, line
    raise BadRecord("a generated record needs an id, a text and a list of labels")

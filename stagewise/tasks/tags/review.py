"""The file of generated documents, which a person may edit and strike records from."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stagewise.core.files import Format
from stagewise.io.json_records import read_json, write_lines
from stagewise.io.text import BadRecord
from stagewise.tasks.tags.corpus import GENERATED

LEDGER = GENERATED.with_name("ledger.json")
FORMAT = Format("stagewise.ledger", 1)
BLANK: dict[str, Any] = {"written": [], "struck": [], "shelved": {}}


@dataclass(frozen=True)
class Review:
    """The generated lines by their id, as the person left them."""

    in_file: dict[str, bytes]
    generated: dict[str, bytes]  # also those that the parameters no longer ask for
    struck: set[str]

    def save(self, wanted: dict[str, bytes]) -> None:
        """Write the wanted lines and those that the person added, and shelve the others."""
        ours = self.generated | wanted
        added = [line for name, line in self.in_file.items() if name not in ours]
        self._save_ledger([], ours)  # no crash may make a record look struck
        write_lines(GENERATED, [*wanted.values(), *added] or [b""])  # DVC warns of an empty file
        self._save_ledger(wanted, {k: v for k, v in self.generated.items() if k not in wanted})

    def _save_ledger(self, written: Iterable[str], shelved: dict[str, bytes]) -> None:
        ledger = {
            "written": list(written),
            "struck": sorted(self.struck),
            "shelved": {name: line.decode() for name, line in shelved.items()},
        }
        FORMAT.write_json(LEDGER, ledger)


def read_review() -> Review:
    """Read the edits. What was written and is gone was struck, unless the whole file is gone."""
    ledger, exists = FORMAT.read_json(LEDGER) if LEDGER.exists() else BLANK, GENERATED.exists()
    is_filled = exists and GENERATED.read_bytes().strip()
    in_file = dict(read_json(GENERATED, _checked)) if is_filled else {}
    ours = {*ledger["written"], *ledger["struck"], *ledger["shelved"]}
    generated = {name: line.encode() for name, line in ledger["shelved"].items()}
    generated |= {name: line for name, line in in_file.items() if name in ours}
    struck = {*ledger["struck"], *(ledger["written"] if exists else ())} - in_file.keys()
    return Review(in_file, generated, struck)


def _checked(record: Any, raw: bytes) -> tuple[str, bytes]:
    match record:
        case {"id": str(name), "text": str(), "labels": list(labels)}:
            if all(isinstance(label, str) for label in labels):
                return name, raw
    raise BadRecord("a generated record needs an id, a text and a list of labels")

"""The file of generated documents, which a person may edit and strike records from."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.console import UserError
from stages.formats.atomic import write_text
from stages.formats.broken import BadRecord
from stages.formats.jsonl import read_json, write_lines
from stages.formats.versions import Format
from stages.tags.paths import GENERATED

LEDGER = GENERATED.with_name("ledger.json")
FORMAT = Format("stagewise.ledger", 1)


@dataclass(frozen=True)
class Review:
    """Lines by their id, as the person left them."""

    in_file: dict[str, bytes]
    generated: dict[str, bytes]  # also those that the parameters no longer ask for
    struck: set[str]

    def save(self, wanted: dict[str, bytes]) -> None:
        """Lines that the person added stay, and generated ones that are not wanted are shelved."""
        ours = self.generated | wanted
        added = [line for name, line in self.in_file.items() if name not in ours]
        self._save_ledger([], ours)  # no crash may make a record look struck
        write_lines(GENERATED, [*wanted.values(), *added] or [b""])  # DVC warns of an empty file
        self._save_ledger(wanted, {k: v for k, v in self.generated.items() if k not in wanted})

    def _save_ledger(self, written: Iterable[str], shelved: dict[str, bytes]) -> None:
        ledger = {
            **FORMAT.stamp,
            "written": list(written),
            "struck": sorted(self.struck),
            "shelved": {name: line.decode() for name, line in shelved.items()},
        }
        write_text(LEDGER, json.dumps(ledger, indent=1) + "\n")


def read_review() -> Review:
    """What was written and is gone has been struck, unless the whole file is gone."""
    ledger, exists = _read_ledger(LEDGER), GENERATED.exists()
    in_file = (
        dict(read_json(GENERATED, _checked)) if exists and GENERATED.read_bytes().strip() else {}
    )
    ours = {*ledger["written"], *ledger["struck"], *ledger["shelved"]}
    generated = {name: line.encode() for name, line in ledger["shelved"].items()}
    generated |= {name: line for name, line in in_file.items() if name in ours}
    struck = {*ledger["struck"], *(ledger["written"] if exists else ())} - in_file.keys()
    return Review(in_file, generated, struck)


def _read_ledger(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"written": [], "struck": [], "shelved": {}}
    try:
        ledger = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{path}: is damaged; restore it, or struck records return") from None
    FORMAT.require(ledger, path)
    return ledger


def _checked(record: Any, raw: bytes) -> tuple[str, bytes]:
    match record:
        case {"id": str(name), "text": str(), "labels": list(labels)}:
            if all(isinstance(label, str) for label in labels):
                return name, raw
    raise BadRecord("a generated record needs an id, a text and a list of labels")

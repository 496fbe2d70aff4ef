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
    kept: dict[str, bytes]  # by id, as the person left them
    struck: set[str]

    def save(self, lines: dict[str, bytes]) -> None:
        self._save_ledger([])  # so that no crash can make a record look struck
        write_lines(GENERATED, lines.values() or [b""])  # DVC warns of an empty file
        self._save_ledger(lines)

    def _save_ledger(self, written: Iterable[str]) -> None:
        ledger = {**FORMAT.stamp, "written": list(written), "struck": sorted(self.struck)}
        write_text(LEDGER, json.dumps(ledger, indent=1) + "\n")


def read_review() -> Review:
    """What was written and is gone has been struck, unless the whole file is gone."""
    ledger = _read_ledger(LEDGER)
    if not GENERATED.exists():
        return Review({}, set(ledger["struck"]))
    kept = dict(read_json(GENERATED, _checked)) if GENERATED.read_bytes().strip() else {}
    return Review(kept, {*ledger["struck"], *ledger["written"]} - kept.keys())


def _read_ledger(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"written": [], "struck": []}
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

"""Documents, from the user's records."""

import re
from typing import NamedTuple

import msgspec

from stagewise.core.splits import id_hash
from stagewise.io.records import Record
from stagewise.tasks.tags.ingest.fields import Fields, as_text
from stagewise.tasks.tags.ingest.labels import labels_of

YEAR = re.compile(r"(?<!\d)(1[5-9]|20)\d\d(?=\D|\Z|[01]\d[0-3]\d\Z)")
NO_ID = re.compile(r"|nan|-?inf|n/?a|null|none|#n/a|#[a-z/0]+[!?]|\\n|<na>", re.IGNORECASE)


class Document(NamedTuple):
    id: str
    text: str
    labels: list[str] | None  # None if nobody tagged it
    year: int | None

    def line(self) -> bytes:
        return msgspec.json.encode(self._asdict())


def document(record: Record, fields: Fields) -> Document:
    name, text = id_and_text(record, fields)
    year = YEAR.search(str(record.get(fields.year)))
    return Document(name, text, labels_of(record, fields), int(year[0]) if year else None)


def id_and_text(record: Record, fields: Fields) -> tuple[str, str]:
    text = "\n".join(filter(None, (as_text(record.get(name), name) for name in fields.text)))
    for field in (fields.id, "id") if fields.id else ():
        if not NO_ID.fullmatch(name := as_text(record.get(field), field)):
            return name, text
    return f"{id_hash(text):016x}", text

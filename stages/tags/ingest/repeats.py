"""Records that repeat an id: noticing them, and what becomes of their tags."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stages.console import counted
from stages.engine.splits import id_hash
from stages.tags.corpus.twins import text_hash
from stages.tags.ingest.documents import Document


class Seen:
    """Ids among many millions, at eight bytes each."""

    def __init__(self) -> None:
        self._runs: list[NDArray[np.uint64]] = []  # each sorted, and far longer than the next

    def add(self, hashes: Sequence[int]) -> NDArray[np.bool_]:
        """Remember the hashes, and mark those that came for the first time."""
        values, places = np.unique(np.array(hashes, dtype=np.uint64), return_index=True)
        for run in self._runs:
            is_new = run.take(np.searchsorted(run, values), mode="clip") != values
            values, places = values[is_new], places[is_new]
        while self._runs and len(self._runs[-1]) <= 2 * len(values):
            values = np.sort(np.concatenate([self._runs.pop(), values]), kind="stable")
        if len(values):
            self._runs.append(values)
        first = np.zeros(len(hashes), dtype=bool)
        first[places] = True
        return first


class Repeats:
    """The tags of the records that were left out for their id."""

    def __init__(self) -> None:
        self._tags: dict[bytes, set[str]] = {}  # by how the document's line starts

    def add(self, line: bytes, tags: Iterable[str]) -> None:
        self._tags.setdefault(_id_part(line), set()).update(map(sys.intern, tags))

    def loss(self, files: Iterable[Path]) -> str | None:
        """Look for the documents that were kept, and say in words which tags they lack."""
        ids, lost, example = 0, 0, ""
        for path in files if self._tags else ():
            with path.open("rb", buffering=2**20) as lines:
                for line in (line for line in lines if _id_part(line) in self._tags):
                    kept = json.loads(line)
                    if lacking := self._tags[_id_part(line)].difference(kept["labels"]):
                        ids, lost, example = ids + 1, lost + len(lacking), example or kept["id"]
        if not ids:
            return None
        return (
            f"{counted(ids, 'id')}, such as {example!r}, came again with other tags, so "
            f"{counted(lost, 'tag assignment')} got lost. For a row per document and tag, set "
            "convert.repeated_ids: merge; for different documents, check convert.id"
        )


def merged_tags(documents: Iterable[Document]) -> dict[int, list[str]]:
    """Gather each id's tags, by its hash. A record with another text is another document."""
    tags: dict[int, list[str]] = {}
    texts: dict[int, int] = {}
    for it in documents:
        key, text = id_hash(it.id), text_hash(it.text)
        if (not it.text or texts.setdefault(key, text) == text) and it.labels is not None:
            tags[key] = list(dict.fromkeys([*tags.get(key, ()), *map(sys.intern, it.labels)]))
    return tags


def _id_part(line: bytes) -> bytes:
    return line[: line.index(b'","text":"')]

"""Records that repeat an id: noticing them, and what becomes of their tags."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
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
    """The texts' hashes and the tags of the records that were left out for their id."""

    def __init__(self) -> None:
        self._held: dict[bytes, set[int | str]] = {}  # by how the document's line starts

    def add(self, line: bytes, text: int, tags: Iterable[str]) -> None:
        self._held.setdefault(_id_part(line), set()).update([text], map(sys.intern, tags))

    def losses(self, files: Iterable[Path]) -> Iterator[str]:
        """Look for the documents that were kept, and say what they lack."""
        texts, tags = dict[str, int](), dict[str, int]()  # that are lost, by id
        for path in files if self._held else ():
            with path.open("rb", buffering=2**20) as lines:
                for line in (line for line in lines if _id_part(line) in self._held):
                    kept = json.loads(line)
                    lost = self._held[_id_part(line)] - {text_hash(kept["text"]), *kept["labels"]}
                    if others := sum(isinstance(it, int) for it in lost):
                        texts[kept["id"]] = others
                    elif lost:
                        tags[kept["id"]] = len(lost)
        merge = "For a row per document and tag, set convert.repeated_ids: merge"
        own_ids = "If they are different documents, set convert.id to a field that tells them apart"
        for lost_by_id, what, noun, remedy in (
            (texts, "another text", "document", own_ids),
            (tags, "other tags", "tag assignment", merge),
        ):
            if lost_by_id:
                yield (
                    f"{counted(len(lost_by_id), 'id')}, such as {next(iter(lost_by_id))!r}, came "
                    f"again with {what}, so {counted(sum(lost_by_id.values()), noun)} got lost. "
                    f"{remedy}"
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

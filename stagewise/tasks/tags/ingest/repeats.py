"""Records that repeat a document, as with a row for each tag. It is kept once, with all tags."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import Question
from stagewise.core.splits import Split
from stagewise.io.json_records import write_lines
from stagewise.tasks.tags.corpus.twins import text_hash
from stagewise.tasks.tags.ingest.documents import Document
from stagewise.tasks.tags.ingest.label_checks import Tally
from stagewise.tasks.tags.ingest.sorting import NO_TEXT, Kept, Outcome, Spare

REPEATED = "with a repeated id"
MOST_COMPARED = 200_000  # texts
CONFLICTS = 0.05  # the share of texts with another tag under another id that noise explains

Row = tuple[str, list[str]]  # why it is no document, and its tags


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
    """Tells documents from their repeats. A document is an id with a text, unless ids decide."""

    def __init__(self, repeated_ids: str) -> None:
        self.keeps_first, self.is_answered = repeated_ids == "first", repeated_ids != "auto"
        self.left_out: Counter[str] = Counter()  # records, by the reason
        self._seen = Seen()
        self._last: Kept | None = None  # of the record before, which one without text may continue
        # By split, by how the document's line starts, and by its text's hash.
        self._rows: dict[Split, dict[bytes, dict[int, list[Row]]]] = {}
        self._only_tags: dict[int, str] = {}  # by the text's hash
        self._conflicts: set[int] = set()

    def firsts(self, batch: Sequence[Outcome]) -> Iterator[Kept]:
        """Yield the documents that come for the first time, and hold the tags of the others."""
        hashes = [self._hash(outcome) for outcome in batch if isinstance(outcome, Kept)]
        is_first = iter(self._seen.add(hashes).tolist())
        for outcome in batch:
            if isinstance(outcome, str):
                self.left_out[outcome] += 1
                self._last = None
            elif isinstance(outcome, Spare):
                self._hold(*outcome)
            elif next(is_first):
                self._last = outcome
                self._compare(outcome)
                yield outcome
            else:
                self._hold(REPEATED, outcome)

    def merge(self, path: Path, split: Split, tally: Tally) -> None:
        """Give the documents in a split's file the tags of their other records."""

        def merged(line: bytes) -> bytes:
            if not (by_text := held.get(_id_part(line))):
                return line
            document = Document(**json.loads(line))
            tags = before = document.labels or []
            for reason, more in by_text.get(text_hash(document.text), ()):
                tags = list(dict.fromkeys([*tags, *more]))
                self.left_out -= Counter([reason])
                tally.merged += 1
            tally.replace(before, tags)
            return document._replace(labels=tags).line()

        if held := self._rows.pop(split, {}):
            with path.open("rb", buffering=2**20) as lines:
                write_lines(
                    anew := path.with_suffix(".merged"),
                    (merged(line.rstrip(b"\n")) for line in lines),
                )
            anew.replace(path)

    def ask_of_copies(self, source: str, tally: Tally) -> None:
        """Stop if documents of one tag each often share their text, as rows of one document do."""
        share = len(self._conflicts) / max(len(self._only_tags), 1)
        if share > CONFLICTS and not (self.is_answered or tally.has_lists):
            raise Question(
                f"{source}: {share:.0%} of the texts come again with another id and another tag",
                {
                    "a text is one document, with a row for each tag": "convert.id: null",
                    "only rows with one id are one document": "convert.repeated_ids: merge",
                },
            )

    def _hash(self, kept: Kept) -> int:
        return kept.id_hash if self.keeps_first else (2 * kept.id_hash + kept.text_hash) % 2**64

    def _hold(self, reason: str, row: Kept) -> None:
        self.left_out[reason] += 1
        if reason != NO_TEXT:
            self._last = row
        if (document := self._last) and document.id_hash == row.id_hash and not self.keeps_first:
            by_text = self._rows.setdefault(document.split, {}).setdefault(_id_part(row.line), {})
            by_text.setdefault(document.text_hash, []).append(
                (reason, [*map(sys.intern, row.labels)])
            )

    def _compare(self, kept: Kept) -> None:
        if len(kept.labels) != 1:
            return
        if len(self._only_tags) < MOST_COMPARED:
            self._only_tags.setdefault(kept.text_hash, sys.intern(kept.labels[0]))
        if self._only_tags.get(kept.text_hash, kept.labels[0]) != kept.labels[0]:
            self._conflicts.add(kept.text_hash)


def _id_part(line: bytes) -> bytes:
    return line[: line.index(b'","text":"')]

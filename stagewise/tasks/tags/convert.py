"""What becomes of each record: a line of one split, or a reason to leave it out."""

import json
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import Question, counted, note, say
from stagewise.core.files import Format
from stagewise.core.splits import SPLITS, Split, id_hash
from stagewise.io.json_records import write_lines
from stagewise.io.records import Record
from stagewise.io.text import Rejects
from stagewise.tasks.tags.corpus import documents_of, text_hash
from stagewise.tasks.tags.ingest.documents import Document, document, read_records
from stagewise.tasks.tags.ingest.label_checks import Tally, ask_for_separator, check_tags
from stagewise.tasks.tags.ingest.labels import Marked, marked_reason
from stagewise.tasks.tags.ingest.settings import Convert
from stagewise.tasks.tags.ingest.survey import SplitField, Survey

NO_TEXT = "without text"


class Kept(NamedTuple):
    id_hash: int
    text_hash: int
    split: Split
    line: bytes
    labels: list[str]


class Spare(NamedTuple):
    """A record that is left out, unless it turns out to be one more row of a document."""

    reason: str
    row: Kept


Outcome = Kept | Spare | str  # or why it is left out


class Sorter:
    """Decides on each record of one file, on any core."""

    def __init__(self, settings: Convert, split: Split, field: SplitField | None) -> None:
        self.settings, self.split, self.field = settings, split, field
        self.years, self.tags = settings.kept_years, set(settings.tags)

    def __call__(self, record: Record) -> Outcome:
        split = self.field.split_of(record) if self.field else self.split
        if self.field and split in self.field.untagged:
            return f"of {split}, where none has tags, so {split} is taken from train"
        its = document(record, self.settings)
        if not its.text:
            return Spare(NO_TEXT, self._kept(its, split)) if its.labels else NO_TEXT
        if its.labels is None and isinstance(mark := record.get(str(self.settings.labels)), Marked):
            return marked_reason(mark.text)
        if its.labels is None:
            return "whose tags are null or missing"
        if its.year is None and self.settings.needs_year:
            return "without a year"
        if self.years is not None and its.year not in self.years:
            return "of other years"
        if self.tags and self.tags.isdisjoint(its.labels):
            reason = "with none of convert.tags"
            return Spare(reason, self._kept(its, split)) if len(its.labels) == 1 else reason
        return self._kept(its, split)

    def _kept(self, its: Document, split: Split) -> Kept:
        hashes = id_hash(its.id), text_hash(its.text)
        return Kept(*hashes, self._split(its.year or 0, split), its.line(), its.labels or [])

    def _split(self, year: int, given: Split) -> Split:
        """Give the user's own split. What is left to chance is train for now."""
        valid_from, test_from = self.settings.valid_from, self.settings.test_from
        if valid_from and test_from:
            return "test" if year >= test_from else "valid" if year >= valid_from else "train"
        return given


def outcomes(survey: Survey, rejects: Rejects) -> Iterator[Outcome]:
    for path, split in survey.files.items():
        field = survey.split_field if split in (None, "train") else None
        sorter = Sorter(survey.settings, split or "train", field)
        yield from read_records(path, survey.settings, sorter, rejects)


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


FORMAT = Format("stagewise.documents", 1)
SET_ASIDE = "set_aside.jsonl"
BATCH = 2000


Texts = dict[Split, "array[int]"]  # the hashes of each split's


@dataclass
class Written:
    repeats: Repeats
    texts: Texts = field(default_factory=lambda: {split: array("Q") for split in SPLITS})
    ids: Texts = field(default_factory=lambda: {split: array("Q") for split in SPLITS})
    tally: Tally = field(default_factory=Tally)


def write_splits(folder: Path, decided: Iterable[Outcome], survey: Survey) -> Written:
    """Write each document once, with all its tags, and stop if those may have been misread."""
    settings, decided = survey.settings, iter(decided)
    done = Written(Repeats(settings.repeated_ids))
    with ExitStack() as stack:
        streams = {
            split: stack.enter_context(documents_of(split, folder).open("wb", buffering=2**20))
            for split in SPLITS
        }
        while batch := list(islice(decided, BATCH)):
            kept = list(done.repeats.firsts(batch))
            for it in kept:
                streams[it.split].write(it.line + b"\n")
                done.texts[it.split].append(it.text_hash)
                done.ids[it.split].append(it.id_hash)
            done.tally.add([it.labels for it in kept])
    for split in SPLITS:
        done.repeats.merge(documents_of(split, folder), split, done.tally)
    if survey.guesses_separator:
        ask_for_separator(settings.source, done.tally, settings.separator)
    check_tags(settings.source, done.tally, done.repeats.left_out, settings)
    done.repeats.ask_of_copies(settings.source, done.tally)
    return done


def account_for(done: Written, survey: Survey) -> None:
    """Say what was read, and what was left out."""
    for reason, count in done.repeats.left_out.items():
        note(f"left out {counted(count, 'record')} {reason}")
    findings = list(survey.findings)
    if done.tally.merged:
        findings.append(f"{counted(done.tally.merged, 'record')} merged into the same document")
    say("; ".join([f"convert: {done.tally}", *findings]))

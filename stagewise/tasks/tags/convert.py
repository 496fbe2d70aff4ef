"""Turning the user's records into documents, each written once and with all its tags.

Several records may be one document, as in a file with a row for each tag.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from io import StringIO
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import Question, counted, note, say
from stagewise.core.files import Format
from stagewise.core.splits import SPLITS, Split, Twins, id_hash
from stagewise.io.json_records import write_lines
from stagewise.io.records import Record
from stagewise.io.text import Rejects, setting_aside
from stagewise.tasks.tags.corpus import DOCUMENTS, FIELDS, split_path, text_hash
from stagewise.tasks.tags.ingest.documents import Document, MissingMark, read_records, to_document
from stagewise.tasks.tags.ingest.settings import NEEDED, SET_ASIDE_HINT, Convert, Fields
from stagewise.tasks.tags.ingest.splitting import DocumentHashes
from stagewise.tasks.tags.ingest.survey import (
    SplitField,
    Survey,
    Tally,
    ask_for_separator,
    check_tags,
    survey_source,
    without_notes,
)

FORMAT = Format("stagewise.documents", 1)
SET_ASIDE = "set_aside.jsonl"
BATCH = 2000  # records
TRIAL_RECORDS = 20_000
MOST_COMPARED = 200_000  # texts
CONFLICTS = 0.05  # the share of texts with another tag under another id that noise explains
NO_TEXT = "without text"
NO_TAGS = "whose tags are null or missing"
REPEATED = "with a repeated id"


class Row(NamedTuple):
    """A record as a line of the user's own split. What is left to chance is train for now."""

    id_hash: int
    text_hash: int
    split: Split
    line: bytes
    labels: list[str]


class LeftOut(NamedTuple):
    """A record that is no document. One with a `row` may still give its tags to another."""

    reason: str
    row: Row | None = None


def write_documents(folder: Path, survey: Survey) -> DocumentHashes:
    """Write a file for each of the user's own splits, and say what was read and left out."""
    aside = setting_aside(folder / SET_ASIDE, shown_as=DOCUMENTS / SET_ASIDE)
    with aside if survey.settings.set_aside else nullcontext(Rejects(SET_ASIDE_HINT)) as rejects:
        hashes, tally, left_out = _write_rows(folder, _read_rows(survey, rejects), survey)
    for reason, count in left_out.items():
        note(f"left out {counted(count, 'record')} {reason}")
    findings = [str(tally), *survey.findings]
    if tally.merged:
        findings.append(f"{counted(tally.merged, 'record')} merged into the same document")
    say(f"convert: {'; '.join(findings)}")
    return hashes


def write_fields(folder: Path, survey: Survey, twins: Twins) -> None:
    """Store how the records were read, so that predict reads new ones alike."""
    fields = survey.settings.model_dump(include=set(Fields.model_fields)) | {NEEDED: survey.needed}
    contents = {"fields": fields, "split": survey.settings.split, "twins": asdict(twins)}
    FORMAT.write_json(folder / FIELDS.name, contents, indent=None)


def convert_on_trial(settings: Convert) -> int:
    """Convert the first records, for the errors and questions that they raise, and count them."""
    survey = survey_source(settings)
    rows = _read_rows(survey, Rejects(stream=StringIO()))
    with TemporaryDirectory() as folder, without_notes():
        hashes, _, left_out = _write_rows(Path(folder), islice(rows, TRIAL_RECORDS), survey)
    documents = sum(map(len, hashes.ids.values()))
    return TRIAL_RECORDS if documents + left_out.total() >= TRIAL_RECORDS else documents


def _read_rows(survey: Survey, rejects: Rejects) -> Iterator[Row | LeftOut]:
    for path, split in survey.files.items():
        split_field = survey.split_field if split in (None, "train") else None
        to_row = RowMaker(survey.settings, split or "train", split_field)
        yield from read_records(path, survey.settings, to_row, rejects)


def _write_rows(
    folder: Path, rows: Iterator[Row | LeftOut], survey: Survey
) -> tuple[DocumentHashes, Tally, Counter[str]]:
    """Write each document once, with all its tags, and stop if those may have been misread."""
    settings = survey.settings
    repeats, tally, hashes = Repeats(settings), Tally(), DocumentHashes()
    with ExitStack() as stack:
        streams = {
            split: stack.enter_context(split_path(split, folder).open("wb", buffering=2**20))
            for split in SPLITS
        }
        while batch := list(islice(rows, BATCH)):
            documents = list(repeats.new_documents(batch))
            for row in documents:
                streams[row.split].write(row.line + b"\n")
                hashes.texts[row.split].append(row.text_hash)
                hashes.ids[row.split].append(row.id_hash)
            tally.add([row.labels for row in documents])
    for split in SPLITS:
        repeats.merge_tags(folder, split, tally)

    if survey.guesses_separator:
        ask_for_separator(settings, tally)
    check_tags(settings, tally, repeats.left_out)
    repeats.ask_about_conflicts(tally)
    return hashes, tally, repeats.left_out


class RowMaker:
    """Makes a row of each record of one file, or says why it is left out. It runs on any core."""

    def __init__(self, settings: Convert, split: Split, split_field: SplitField | None) -> None:
        self.settings, self.split, self.split_field = settings, split, split_field
        self.years, self.tags = settings.kept_years, set(settings.tags)

    def __call__(self, record: Record) -> Row | LeftOut:
        split = self.split_field.split_of(record) if self.split_field else self.split
        if self.split_field and split in self.split_field.untagged:
            return LeftOut(f"of {split}, where none has tags, so {split} is taken from train")

        document = to_document(record, self.settings)
        if not document.text:
            return LeftOut(NO_TEXT, self._row(document, split) if document.labels else None)
        if document.labels is None:
            cell = record.get(str(self.settings.labels))
            return LeftOut(cell.reason if isinstance(cell, MissingMark) else NO_TAGS)
        if document.year is None and self.settings.needs_year:
            return LeftOut("without a year")
        if self.years is not None and document.year not in self.years:
            return LeftOut("of other years")
        if self.tags and self.tags.isdisjoint(document.labels):
            row = self._row(document, split) if len(document.labels) == 1 else None
            return LeftOut("with none of convert.tags", row)
        return self._row(document, split)

    def _row(self, document: Document, split: Split) -> Row:
        if self.settings.split == "year":
            split = self.settings.split_of_year(document.year or 0)
        labels = document.labels or []
        return Row(id_hash(document.id), text_hash(document.text), split, document.line(), labels)


class Repeats:
    """Tells documents from their repeats. A document is an id with a text, unless ids decide."""

    def __init__(self, settings: Convert) -> None:
        self.settings = settings
        self.keeps_first = settings.repeated_ids == "first"
        self.left_out: Counter[str] = Counter()  # records, by the reason
        self._seen = HashSet()
        self._previous: Row | None = None  # which a record without text may continue
        # The reason and tags of records to merge: by split, by id, and by the text's hash.
        self._held: dict[Split, dict[bytes, dict[int, list[tuple[str, list[str]]]]]] = {
            split: {} for split in SPLITS
        }
        self._only_tags: dict[int, str] = {}  # by the text's hash
        self._conflicts: set[int] = set()  # texts that came again with another only tag

    def new_documents(self, batch: Sequence[Row | LeftOut]) -> Iterator[Row]:
        """Yield the documents that come for the first time, and hold the tags of the others."""
        keys = [self._key(row) for row in batch if isinstance(row, Row)]
        is_new = iter(self._seen.add(keys).tolist())
        for row in batch:
            if isinstance(row, LeftOut):
                self._leave_out(row.reason, row.row)
            elif next(is_new):
                self._previous = row
                self._note_conflict(row)
                yield row
            else:
                self._leave_out(REPEATED, row)

    def merge_tags(self, folder: Path, split: Split, tally: Tally) -> None:
        """Give the documents in a split's file the tags of their other records."""
        held = self._held.pop(split)

        def merged(line: bytes) -> bytes:
            if not (by_text := held.get(_id_part(line))):
                return line
            document = Document(**json.loads(line))
            tags = before = document.labels or []
            for reason, more_tags in by_text.get(text_hash(document.text), ()):
                tags = list(dict.fromkeys([*tags, *more_tags]))
                self.left_out -= Counter([reason])
                tally.merged += 1
            tally.extend(before, tags)
            return document._replace(labels=tags).line()

        if held:
            path = split_path(split, folder)
            draft = path.with_suffix(".merged")
            with path.open("rb", buffering=2**20) as lines:
                write_lines(draft, (merged(line.rstrip(b"\n")) for line in lines))
            draft.replace(path)

    def ask_about_conflicts(self, tally: Tally) -> None:
        """Stop if documents of one tag each often share their text, as rows of one document do."""
        share = len(self._conflicts) / max(len(self._only_tags), 1)
        if share > CONFLICTS and self.settings.repeated_ids == "auto" and not tally.has_lists:
            raise Question(
                f"{self.settings.source}: {share:.0%} of the texts come again with another id and "
                "another tag",
                {
                    "a text is one document, with a row for each tag": "convert.id: null",
                    "only rows with one id are one document": "convert.repeated_ids: merge",
                },
            )

    def _key(self, row: Row) -> int:
        return row.id_hash if self.keeps_first else (2 * row.id_hash + row.text_hash) % 2**64

    def _leave_out(self, reason: str, row: Row | None) -> None:
        """Count a record that is no new document, and hold any tags that it has for another."""
        self.left_out[reason] += 1
        if row is None or reason != NO_TEXT:
            self._previous = row
        document = self._previous
        if row and document and document.id_hash == row.id_hash and not self.keeps_first:
            by_text = self._held[document.split].setdefault(_id_part(row.line), {})
            tags = [sys.intern(tag) for tag in row.labels]
            by_text.setdefault(document.text_hash, []).append((reason, tags))

    def _note_conflict(self, row: Row) -> None:
        if len(row.labels) != 1:
            return
        (tag,) = row.labels
        if len(self._only_tags) < MOST_COMPARED:
            self._only_tags.setdefault(row.text_hash, sys.intern(tag))
        if self._only_tags.get(row.text_hash, tag) != tag:
            self._conflicts.add(row.text_hash)


def _id_part(line: bytes) -> bytes:
    """Cut a document's line after its id, which is quicker than parsing it."""
    return line[: line.index(b'","text":"')]


class HashSet:
    """A set of many millions of hashes, at eight bytes each."""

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
        is_first = np.zeros(len(hashes), dtype=bool)
        is_first[places] = True
        return is_first

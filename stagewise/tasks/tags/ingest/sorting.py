"""What becomes of each record: a line of one split, or a reason to leave it out."""

from collections.abc import Iterator
from typing import NamedTuple

from stagewise.core.splits import Split, id_hash
from stagewise.io.records import Record
from stagewise.io.text import Rejects
from stagewise.tasks.tags.corpus.twins import text_hash
from stagewise.tasks.tags.ingest.documents import Document, document
from stagewise.tasks.tags.ingest.labels import Marked, marked_reason
from stagewise.tasks.tags.ingest.records import read_records
from stagewise.tasks.tags.ingest.source import Convert
from stagewise.tasks.tags.ingest.split_field import SplitField
from stagewise.tasks.tags.ingest.survey import Survey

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

"""Whether the tags that were read make sense, and the question to ask if they may not."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from stagewise.core.console import Question, UserError, counted, listed
from stagewise.io.records import Record
from stagewise.io.split_files import UNLABELLED
from stagewise.io.text import BadRecord
from stagewise.tasks.tags.ingest.labels import (
    NO_VALUE,
    USUAL_SEPARATOR,
    marked_reason,
    parsed,
    places,
    switch,
)
from stagewise.tasks.tags.ingest.settings import Fields, as_text

PLACEHOLDERS = NO_VALUE - {"NA"} | {"None", "-", "--", "?", "."}
NO_TAG = "none", "nil", "missing"  # which may well be one class among several
NUMBER = re.compile(r"-?\d*\.?\d+(e-\d+)?|true|false|t|f", re.IGNORECASE)
LIST = re.compile(r"""^[\[({]['"]|['"][\])}]$|^\w+\(\[|^\[.*\[|^\[[^]]*$""")
CODE = re.compile("[A-Z]{2,4}")
MOST_JUDGED = 50_000  # of the most frequent tags


@dataclass
class Tally:
    tags: Counter[str] = field(default_factory=Counter)
    sizes: Counter[int] = field(default_factory=Counter)  # documents, by their number of tags
    merged: int = 0  # records that gave their tags to an earlier one

    def add(self, documents: Collection[Sequence[str]]) -> None:
        self.tags.update(chain.from_iterable(documents))
        self.sizes.update(map(len, documents))

    def replace(self, before: Sequence[str], after: Sequence[str]) -> None:
        """Count a document's added tags."""
        self.tags.update(after[len(before) :])
        self.sizes[len(before)] -= 1
        self.sizes[len(after)] += 1

    @property
    def has_lists(self) -> bool:
        return (
            sum(count for size, count in self.sizes.items() if size > 1) > self.sizes.total() / 50
        )

    def __str__(self) -> str:
        mean = self.tags.total() / max(self.sizes.total(), 1)
        frequent = ", ".join(f"{tag[:40]!r} ({count:,})" for tag, count in self.tags.most_common(5))
        untagged = f", and none in {self.sizes[0]:,}" if self.sizes[0] else ""
        return (
            f"{counted(len(self.tags), 'tag')}, {mean:.2f} per document{untagged}; the most "
            f"frequent: {frequent or 'none'}"
        )


def check_tags(source: str, tally: Tally, left_out: Collection[str], fields: Fields) -> None:
    """Stop if a tag may be none, or if what was left out as missing may be a tag."""
    if tally.sizes and not tally.tags:
        raise UserError(f"{source}: no document has a tag; check convert.labels")
    if not isinstance(fields.labels, str) or fields.vectors:
        return
    answered = {*fields.missing, *fields.not_missing}
    if marks := [mark for mark in _doubtful(tally, left_out) if mark not in answered]:
        raise missing_or_tag(source, marks, fields)
    lists = [tag for tag in tally.tags if tag not in answered and LIST.search(tag)]
    if sum(tally.tags[tag] for tag in lists) > tally.tags.total() / 50:
        raise Question(
            f"{source}: {lists[0][:60]!r} looks like a list, but cannot be read as one",
            {
                "it is a list": f"save {fields.labels} as JSON lists of tags",
                "it is one tag": _adding("not_missing", fields.not_missing, lists[:20]),
            },
        )


def missing_or_tag(source: object, marks: list[str], fields: Fields) -> Question:
    return Question(
        f"{source}: {fields.labels} holds {listed(map(repr, marks))}, which may be a tag or not",
        {
            "nobody tagged those documents": _adding("missing", fields.missing, marks),
            "it is a tag": _adding("not_missing", fields.not_missing, marks),
        },
    )


def ask_for_separator(source: str, tally: Tally, used: str | None) -> None:
    """Stop if tags that came as text may still be joined, after they were split at `used`."""
    tags = dict(tally.tags.most_common(MOST_JUDGED))
    if found := shown_separator(tags) if used else likely_separator(tags):
        raise Question(
            f"{source}: {found.example[:60]!r} may be one tag or several",
            {
                "several": f"convert.separator: {json.dumps(found.mark, ensure_ascii=False)}",
                "one": f"convert.separator: {json.dumps(used or _other_than(found.mark))}",
            },
        )


def _other_than(mark: str) -> str:
    return "|" if mark == USUAL_SEPARATOR else USUAL_SEPARATOR


def _doubtful(tally: Tally, left_out: Collection[str]) -> list[str]:
    tags = tally.tags
    marks = [
        tag for tag in tags if tag in PLACEHOLDERS or (tally.has_lists and tag.lower() in NO_TAG)
    ]
    # A tag would come in company too, where others do. But NA is at home among codes such as EU.
    is_missing = tally.has_lists and not tally.merged and not any(map(CODE.fullmatch, tags))
    for mark in ("NA", "N/A", "n/a"):
        if marked_reason(mark) in left_out and (mark in tags or not is_missing):
            marks.append(mark)
    is_scale = tags.keys() <= {"-1", "0", "1"} or "-2" in tags
    if UNLABELLED in tags and not is_scale:
        marks.append(UNLABELLED)
    return list(dict.fromkeys(marks))


def _adding(key: str, given: list[str], more: list[str]) -> str:
    return f"convert.{key}: {json.dumps([*given, *more], ensure_ascii=False)}"


def refuse_vectors(path: Path, records: Sequence[Record], fields: Fields) -> None:
    """Refuse lists of one length with nothing but 0 and 1, which would all be the same two tags."""
    if not isinstance(name := fields.labels, str) or fields.vectors:
        return
    lists = [items for record in records if (items := _items(record.get(name), fields))]
    is_split = all(len(items) > 1 for items in lists)
    if all(len(items) == 1 for items in lists):
        # Without a leading zero or a space among them, 10 and 11 are two classes.
        is_coded = any(re.match(r"0\d|\d[\d.]*[\s,|]", items[0]) for items in lists)
        lists = [places(items) for items in lists if is_coded]
    values = set(chain.from_iterable(lists))
    if not lists or not all(map(NUMBER.fullmatch, values)):
        return
    example = f"{path}: {name} looks like a vector, as in [{listed(lists[0], 8)}]"
    is_even = len(lists[0]) > 1 and len(set(map(len, lists))) == 1
    if is_even and all(it.isalpha() or abs(float(it)) <= 1 for it in values):
        answers = {
            "each place says 0 or 1 for one tag": "convert.vectors: true",
            "and these are the tags' names": "convert.vectors: [NAME, NAME, …]",
        }
        raise Question(example, answers)
    repeat_values = sum(len(set(items)) < len(items) for items in lists) > len(lists) / 2
    if is_split and repeat_values and fields.vectors is None:
        answers = {
            "each place is one tag": "save it with 0 and 1, and set convert.vectors: true",
            "the numbers are the tags": "convert.vectors: false",
        }
        raise Question(example, answers)


def switch_like(records: Sequence[Record]) -> list[str]:
    """List the fields that hold nothing but 0 and 1."""
    names = dict.fromkeys(chain.from_iterable(records))
    return [it for it in names if {switch(record.get(it)) for record in records} == {False, True}]


def _items(value: object, fields: Fields) -> list[str]:
    with suppress(BadRecord):  # the full reading will say it
        value = parsed(value.strip(), fields.separator) if isinstance(value, str) else value
        items = value if isinstance(value, list) else []
        return [text for it in items if (text := as_text(it, "")) and text not in NO_VALUE]
    return []


NEVER_IN_TAGS = ";|\t\n"
IN_NAMES = " _-."
MARK = re.compile(r"[\W_]")
LONG_MARK = re.compile(r" [^\w\s]+ | and | AND |;#")  # the last is SharePoint's
DECIMAL = re.compile(r"-?\d*\.\d+")


@dataclass(frozen=True)
class Evidence:
    """How the parts between a mark behave. Tags come alone and in any company; words do not."""

    mark: str
    example: str
    joined: int  # different cells with the mark
    cells: int  # different cells in all
    parts: int  # different parts of all cells
    alone: float  # the share of the parts of joined cells that are a whole cell elsewhere
    loose: float  # and of those that are, or that come both first and later
    is_varied: bool  # whether most documents have a joined cell of their own

    @property
    def is_shown(self) -> bool:
        is_list = self.mark == "," and self.loose > 0.8 and self.joined > 2 * self.parts
        return self.mark[0] in NEVER_IN_TAGS or is_list or (self.alone > 0.8 and self.joined > 2)

    @property
    def is_likely(self) -> bool:
        if self.is_shown or self.alone > 0.5 or (self.loose > 0.5 and self.parts < self.cells):
            return True
        if self.mark == "," and re.search(r",\S", self.example):
            return True
        if self.joined > self.parts and (self.mark not in IN_NAMES or self.loose > 0.3):
            return True
        return self.loose > 0.3 and (self.is_varied or self.mark == ",")


def shown_separator(cells: Mapping[str, int]) -> Evidence | None:
    return _best([found for found in _evidence(cells) if found.is_shown])


def likely_separator(cells: Mapping[str, int]) -> Evidence | None:
    return _best([found for found in _evidence(cells) if found.is_likely])


def _best(candidates: list[Evidence]) -> Evidence | None:
    def rank(found: Evidence) -> tuple[bool, float, int]:
        return found.mark[0] in NEVER_IN_TAGS, found.alone + found.loose, found.joined

    return max(candidates, key=rank, default=None)


def _evidence(cells: Mapping[str, int]) -> Iterator[Evidence]:
    cells = {cell: count for cell, count in cells.items() if not DECIMAL.fullmatch(cell)}
    text = "a".join(cells)
    for mark in sorted({*MARK.findall(text), *LONG_MARK.findall(text)}):
        split = {cell: [*filter(None, map(str.strip, cell.split(mark)))] for cell in cells}
        if not (joined := {cell: parts for cell, parts in split.items() if len(parts) > 1}):
            continue
        uses: Counter[str] = Counter()
        for cell, parts in joined.items():
            uses.update(dict.fromkeys(parts, cells[cell]))
        alone = {parts[0] for parts in split.values() if len(parts) == 1}
        first = {parts[0] for parts in joined.values()}
        later = {part for parts in joined.values() for part in parts[1:]}
        yield Evidence(
            mark,
            max(joined, key=cells.__getitem__),
            len(joined),
            len(cells),
            len(alone | uses.keys()),
            sum(uses[part] for part in alone) / uses.total(),
            sum(uses[part] for part in alone | (first & later)) / uses.total(),
            len(joined) > sum(cells.values()) / 2,
        )

"""Whether the tags that were read make sense, and the question to ask if they may not."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
    MissingMark,
    as_text,
    parse_cell,
    split_vector,
)
from stagewise.tasks.tags.ingest.settings import Convert, Fields

RARE = 1 / 50  # the share of documents or tags that may be odd without meaning anything
PLACEHOLDERS = NO_VALUE - {"NA"} | {"None", "-", "--", "?", "."}
NO_TAG = "none", "nil", "missing"  # which may well be one class among several
CODE = re.compile("[A-Z]{2,4}")
PIECE_OF_LIST = re.compile(r"""^[\[({]['"]|['"][\])}]$|^\w+\(\[|^\[.*\[|^\[[^]]*$""")

NUMBER = re.compile(r"-?\d*\.?\d+(e-\d+)?|true|false|t|f", re.IGNORECASE)
# Without a leading zero or a space among them, 10 and 11 are two classes.
VECTOR_AS_TEXT = re.compile(r"0\d|\d[\d.]*[\s,|]")

MARK = re.compile(r"[\W_]")
LONG_MARK = re.compile(r" [^\w\s]+ | and | AND |;#")  # the last is SharePoint's
NEVER_IN_TAGS = ";|\t\n"
IN_NAMES = " _-."
DECIMAL = re.compile(r"-?\d*\.\d+")
MOST_JUDGED = 50_000  # of the most frequent tags, for a separator


@dataclass
class Tally:
    """Counts of the tags that were read."""

    tags: Counter[str] = field(default_factory=Counter)
    sizes: Counter[int] = field(default_factory=Counter)  # documents, by their number of tags
    merged: int = 0  # records that gave their tags to an earlier one

    def add(self, documents: Collection[Sequence[str]]) -> None:
        self.tags.update(chain.from_iterable(documents))
        self.sizes.update(map(len, documents))

    def extend(self, before: Sequence[str], after: Sequence[str]) -> None:
        """Count the tags that were appended to a document's."""
        self.tags.update(after[len(before) :])
        self.sizes[len(before)] -= 1
        self.sizes[len(after)] += 1

    @property
    def has_lists(self) -> bool:
        with_several = sum(count for size, count in self.sizes.items() if size > 1)
        return with_several > RARE * self.sizes.total()

    def __str__(self) -> str:
        mean = self.tags.total() / max(self.sizes.total(), 1)
        frequent = ", ".join(f"{tag[:40]!r} ({count:,})" for tag, count in self.tags.most_common(5))
        untagged = f", and none in {self.sizes[0]:,}" if self.sizes[0] else ""
        return (
            f"{counted(len(self.tags), 'tag')}, {mean:.2f} per document{untagged}; the most "
            f"frequent: {frequent or 'none'}"
        )


def check_tags(settings: Convert, tally: Tally, left_out: Collection[str]) -> None:
    """Stop if a tag may be none, or if what was left out as missing may be a tag."""
    if tally.sizes and not tally.tags:
        raise UserError(f"{settings.source}: no document has a tag; check convert.labels")
    if not settings.tag_column:
        return
    answered = {*settings.missing, *settings.not_missing}
    if marks := [mark for mark in _doubtful_marks(tally, left_out) if mark not in answered]:
        raise missing_or_tag(settings, marks)
    pieces = [tag for tag in tally.tags if tag not in answered and PIECE_OF_LIST.search(tag)]
    if sum(tally.tags[tag] for tag in pieces) > RARE * tally.tags.total():
        raise Question(
            f"{settings.source}: {pieces[0][:60]!r} looks like a list, but cannot be read as one",
            {
                "it is a list": f"save {settings.labels} as JSON lists of tags",
                "it is one tag": _setting("not_missing", settings.not_missing + pieces[:20]),
            },
        )


def missing_or_tag(settings: Convert, marks: list[str]) -> Question:
    shown = listed(map(repr, marks))
    return Question(
        f"{settings.source}: {settings.labels} holds {shown}, which may be a tag or not",
        {
            "nobody tagged those documents": _setting("missing", settings.missing + marks),
            "it is a tag": _setting("not_missing", settings.not_missing + marks),
        },
    )


def _doubtful_marks(tally: Tally, left_out: Collection[str]) -> list[str]:
    tags, has_lists = tally.tags, tally.has_lists
    marks = [tag for tag in tags if tag in PLACEHOLDERS or (has_lists and tag.lower() in NO_TAG)]
    # A tag would come in company too, where others do. But NA is at home among codes such as EU.
    is_missing = has_lists and not tally.merged and not any(map(CODE.fullmatch, tags))
    for mark in ("NA", "N/A", "n/a"):
        if MissingMark(mark).reason in left_out and (mark in tags or not is_missing):
            marks.append(mark)
    is_scale = tags.keys() <= {"-1", "0", "1"} or "-2" in tags
    if UNLABELLED in tags and not is_scale:
        marks.append(UNLABELLED)
    return list(dict.fromkeys(marks))


def _setting(key: str, value: object) -> str:
    return f"convert.{key}: {json.dumps(value, ensure_ascii=False)}"


def refuse_vectors(path: Path, records: Sequence[Record], fields: Fields) -> None:
    """Refuse lists of one length with nothing but 0 and 1, which would all be the same two tags."""
    if not (column := fields.tag_column):
        return
    lists = [items for record in records if (items := _list_items(record.get(column), fields))]
    came_as_lists = all(len(items) > 1 for items in lists)
    if all(len(items) == 1 for items in lists):
        if not any(VECTOR_AS_TEXT.match(items[0]) for items in lists):
            return
        lists = [split_vector(items) for items in lists]
    values = set(chain.from_iterable(lists))
    if not all(map(NUMBER.fullmatch, values)):
        return

    cause = f"{path}: {column} looks like a vector, as in [{listed(lists[0], 8)}]"
    have_one_length = len(lists[0]) > 1 and len(set(map(len, lists))) == 1
    if have_one_length and all(value.isalpha() or abs(float(value)) <= 1 for value in values):
        answers = {
            "each place says 0 or 1 for one tag": "convert.vectors: true",
            "and these are the tags' names": "convert.vectors: [NAME, NAME, …]",
        }
        raise Question(cause, answers)
    with_repeats = sum(len(set(items)) < len(items) for items in lists)
    if came_as_lists and with_repeats > len(lists) / 2 and fields.vectors is None:
        answers = {
            "each place is one tag": "save it with 0 and 1, and set convert.vectors: true",
            "the numbers are the tags": "convert.vectors: false",
        }
        raise Question(cause, answers)


def _list_items(value: object, fields: Fields) -> list[str]:
    try:
        if isinstance(value, str):
            value = parse_cell(value.strip(), fields.separator)
        items = [as_text(item, "") for item in value] if isinstance(value, list) else []
    except BadRecord:  # the full reading will say it
        return []
    return [item for item in items if item and item not in NO_VALUE]


@dataclass(frozen=True)
class Separator:
    """A mark that may join tags in a cell, and how the parts between it behave.

    Tags come alone and in any company. The words of a name do not.
    """

    mark: str
    example: str
    joined: int  # different cells with the mark
    cells: int  # different cells in all
    parts: int  # different parts of all cells
    alone: float  # the share of the parts of joined cells that are a whole cell elsewhere
    loose: float  # and of those that are, or that come both first and later
    is_varied: bool  # whether most documents have a joined cell of their own

    @property
    def is_certain(self) -> bool:
        is_list = self.mark == "," and self.loose > 0.8 and self.joined > 2 * self.parts
        return self.mark[0] in NEVER_IN_TAGS or is_list or (self.alone > 0.8 and self.joined > 2)

    @property
    def is_likely(self) -> bool:
        if self.is_certain or self.alone > 0.5 or (self.loose > 0.5 and self.parts < self.cells):
            return True
        if self.mark == "," and re.search(r",\S", self.example):
            return True
        if self.joined > self.parts and (self.mark not in IN_NAMES or self.loose > 0.3):
            return True
        return self.loose > 0.3 and (self.is_varied or self.mark == ",")


def certain_separator(cells: Mapping[str, int]) -> Separator | None:
    """Find the mark that plainly joins tags. The cells come counted, by their text."""
    return _best(separator for separator in _separators(cells) if separator.is_certain)


def ask_for_separator(settings: Convert, tally: Tally) -> None:
    """Stop if tags that came as text may still be joined, after any split that was made."""
    tags = dict(tally.tags.most_common(MOST_JUDGED))
    if settings.separator:
        found = certain_separator(tags)
    else:
        found = _best(separator for separator in _separators(tags) if separator.is_likely)
    if found:
        other_mark = "|" if found.mark == USUAL_SEPARATOR else USUAL_SEPARATOR
        raise Question(
            f"{settings.source}: {found.example[:60]!r} may be one tag or several",
            {
                "several": _setting("separator", found.mark),
                "one": _setting("separator", settings.separator or other_mark),
            },
        )


def _best(separators: Iterable[Separator]) -> Separator | None:
    def rank(separator: Separator) -> tuple[bool, float, int]:
        is_never_in_tags = separator.mark[0] in NEVER_IN_TAGS
        return is_never_in_tags, separator.alone + separator.loose, separator.joined

    return max(separators, key=rank, default=None)


def _separators(cells: Mapping[str, int]) -> Iterator[Separator]:
    """Try each mark that the cells have."""
    cells = {cell: count for cell, count in cells.items() if not DECIMAL.fullmatch(cell)}
    text = "a".join(cells)  # with a letter, so that no mark spans two cells
    for mark in sorted({*MARK.findall(text), *LONG_MARK.findall(text)}):
        joined = []
        uses: Counter[str] = Counter()  # of the parts of joined cells
        alone, first, later = set[str](), set[str](), set[str]()
        for cell, count in cells.items():
            parts = [part.strip() for part in cell.split(mark) if part.strip()]
            if len(parts) > 1:
                joined.append(cell)
                uses.update(dict.fromkeys(parts, count))
                first.add(parts[0])
                later.update(parts[1:])
            else:
                alone.update(parts)
        if joined:
            yield Separator(
                mark=mark,
                example=max(joined, key=lambda cell: cells[cell]),
                joined=len(joined),
                cells=len(cells),
                parts=len(alone | uses.keys()),
                alone=sum(uses[part] for part in alone) / uses.total(),
                loose=sum(uses[part] for part in alone | (first & later)) / uses.total(),
                is_varied=len(joined) > sum(cells.values()) / 2,
            )

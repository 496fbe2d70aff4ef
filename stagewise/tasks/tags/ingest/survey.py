"""What the source shows, and the question to ask where it can be read in two ways.

A survey of the first records checks the fields, and finds the tags' separator and any split of the
user's own. The tags are checked once all are read.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stderr
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from io import StringIO
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from stagewise.core.console import Question, UserError, counted, listed, note
from stagewise.core.dvc_files import require_hashed
from stagewise.core.params import suggest
from stagewise.core.splits import SPLIT_NAMES, Split
from stagewise.io.records import GLANCE, Record
from stagewise.io.split_files import SPLIT_COLUMNS, UNLABELLED
from stagewise.io.text import BadRecord, Rejects, letters
from stagewise.tasks.tags.ingest.documents import (
    NO_VALUE,
    USUAL_SEPARATOR,
    Files,
    MissingMark,
    as_boolean,
    as_text,
    is_printed_list,
    labels_of,
    parse_cell,
    read_records,
    resembles,
    source_files,
    split_vector,
)
from stagewise.tasks.tags.ingest.settings import AUTO, SET_ASIDE_HINT, Convert, Fields

BIOASQ_TEXT = ["title", "abstractText"]
USUAL_FIELDS = {  # by which a header, or a JSON object's records, are known
    "id": "id",
    "text": ["text", *BIOASQ_TEXT],
    "labels": ["label", "labels", "tags", "meshMajor"],
}
PROSE_WORDS = 10  # in a field that is a text, and no name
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

T = TypeVar("T")


@dataclass(frozen=True)
class SplitField:
    """A field that says train, valid or test."""

    name: str
    untagged: frozenset[Split]  # the held-out splits in which no record has a tag

    def split_of(self, record: Record) -> Split:
        return SPLIT_NAMES[_word_in(record, self.name)]


@dataclass(frozen=True)
class Survey:
    settings: Convert  # with what the records showed
    files: Files
    findings: list[str]  # for the summary line
    guesses_separator: bool  # whether tags come as text, and the user named no separator
    needed: list[str]  # the fields of the text that no record lacked
    split_field: SplitField | None  # for the files that name no held-out split


def survey_source(settings: Convert) -> Survey:
    """Stop at a wrong name before the whole source is read, and settle what the records show."""
    files = source_files(settings)
    settings, findings = _with_usual_fields(files, settings)
    files, untagged = _without_untagged_splits(files, settings)
    findings += untagged
    require_hashed(files, Path(settings.source))
    needed = settings.text
    cells: Counter[str] = Counter()  # that hold tags as text
    with_minus_one: set[Split | None] = set()
    for path, split in files.items():
        records = _first_records(path, settings)
        _check_fields(path, records, settings)
        needed = [name for name in needed if all(name in record for record in records)]
        if settings.tag_column:
            values = [record.get(settings.tag_column) for record in records]
            cells.update(value.strip() for value in values if isinstance(value, str))
            if UNLABELLED in map(str, values):
                with_minus_one.add(split)
    answered = [*settings.missing, *settings.not_missing]
    if with_minus_one and with_minus_one <= {"valid", "test"} and UNLABELLED not in answered:
        raise _missing_or_tag(settings, [UNLABELLED])

    texts = {cell: count for cell, count in cells.items() if cell and not is_printed_list(cell)}
    guesses_separator = bool(texts) and not settings.separator
    if guesses_separator and (separator := _find_separator(texts, certain=True)):
        settings = settings.model_copy(update={"separator": separator.mark})
        findings.append(f"split at {separator.mark!r}")
    if "NA" not in answered and _has_na_among_tags(texts, settings.separator or USUAL_SEPARATOR):
        settings = settings.model_copy(update={"not_missing": [*settings.not_missing, "NA"]})
        findings.append("NA is a tag, as it comes among others")
    if split_field := _find_split_field(files, settings):
        findings.append(f"the split is as the field {split_field.name} says")
    return Survey(settings, files, findings, guesses_separator, needed, split_field)


def _with_usual_fields(files: Files, settings: Convert) -> tuple[Convert, list[str]]:
    """Put a field with a usual name in place of each `auto`, and say which text and tags."""
    unset = [key for key in USUAL_FIELDS if getattr(settings, key) in (AUTO, [AUTO])]
    if not unset:
        return settings, []
    path = min(files, key=lambda path: files[path] in ("valid", "test"))
    trial = settings.model_copy(update={key: USUAL_FIELDS[key] for key in unset})
    present = _field_names(_first_records(path, trial))

    def among(names: Sequence[str]) -> list[str]:
        return [field for name in names for field in present if letters(field) == letters(name)]

    texts = [*among(["title"]), *among(["text"])] if among(["text"]) else BIOASQ_TEXT
    labels = among(USUAL_FIELDS["labels"])
    if "labels" in unset and len(labels) > 1:
        answers = {f"those in {name}": _setting("labels", name) for name in labels}
        raise Question(f"{path}: {listed(labels)} may each hold the tags to learn", answers)
    is_found = {"text": set(texts) & set(present), "labels": labels}
    if lacking := [key for key in is_found if key in unset and not is_found[key]]:
        raise UserError(
            f"{path}: has the fields {listed(present, 12)}; name the right one in "
            + " and in ".join(f"convert.{key}" for key in lacking)
            + ("labels" in lacking) * _indicators_hint(_first_records(path, trial))
        )
    found = {"id": "pmid" if "pmid" in present else "id", "text": texts, "labels": "".join(labels)}
    settings = settings.model_copy(update={key: found[key] for key in unset})
    said = f"read from {listed([*settings.text, *settings.label_fields])}"
    return settings, [said] if set(unset) - {"id"} else []


def without_notes() -> AbstractContextManager[object]:
    """Keep back what the readers say, as the full reading will say it again."""
    return redirect_stderr(StringIO())


def _read(path: Path, settings: Convert, convert: Callable[[Record], T]) -> Iterator[T]:
    rejects = Rejects(SET_ASIDE_HINT, StringIO() if settings.set_aside else None)
    return read_records(path, settings, convert, rejects)


def _first_records(path: Path, settings: Convert) -> list[Record]:
    with without_notes():
        records = list(islice(_read(path, settings, dict), GLANCE))
    if not records:
        raise UserError(f"{path}: holds no records that can be read")
    return records


def _field_names(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(records)))


def _has_tags(record: Record, settings: Convert) -> bool:
    return labels_of(record, settings) not in (None, [], [UNLABELLED])


def _has_na_among_tags(cells: Collection[str], separator: str) -> bool:
    return any("NA" in map(str.strip, cell.split(separator)) for cell in cells if cell != "NA")


def _check_fields(path: Path, records: list[Record], settings: Convert) -> None:
    """Stop unless a file's first records have the fields that the parameters name."""
    present = _field_names(records)
    required = {"text": settings.text}
    if settings.needs_year:
        required["year"] = [settings.year]
    for parameter, names in required.items():
        if not set(names) & set(present):
            raise UserError(
                f"{path}: has no field {' or '.join(names)} (convert.{parameter}), only "
                f"{listed(present, 12)}{suggest(names[-1], present)}"
            )
    _require_labels(path, records, settings)
    for name in settings.text:
        if name not in present:
            _ask_for_text(path, name, records, settings)
            note(f"{path}: its first records have no {name} (convert.text), and no other text")
    if settings.id not in (None, "id") and not {settings.id, "id"} & set(present):
        note(f"{path}: has no field {settings.id} (convert.id), so the text's hash is the id")
    _refuse_vectors(path, records, settings)


def _require_labels(path: Path, records: list[Record], settings: Convert) -> None:
    present = _field_names(records)
    for name in settings.label_fields:
        if name in present or ("*" in name and any(fnmatchcase(field, name) for field in present)):
            continue
        hint = _indicators_hint(records) or suggest(name, present)
        raise UserError(
            f"{path}: has no field {name} (convert.labels), only {listed(present, 12)}{hint}"
        )


def _indicators_hint(records: list[Record]) -> str:
    indicators = [field for field in _field_names(records) if _is_indicator(field, records)]
    if len(indicators) < 2:
        return ""
    return f"; for a column of 0 and 1 per tag, list them: [{listed(indicators, 12)}]"


def _is_indicator(field: str, records: list[Record]) -> bool:
    return {as_boolean(record.get(field)) for record in records} == {False, True}


def _ask_for_text(path: Path, absent: str, records: list[Record], settings: Convert) -> None:
    """Stop if a field that no parameter names may be the text that is absent."""
    for name in _field_names(records):
        if name in settings.names:
            continue
        texts = [record[name] for record in records if isinstance(record.get(name), str)]
        is_prose = sum(len(text.split()) for text in texts) > PROSE_WORDS * len(texts)
        if is_prose or resembles(absent, name):
            replaced = [name if field == absent else field for field in settings.text]
            dropped = [field for field in settings.text if field != absent]
            raise Question(
                f"{path}: has no field {absent} (convert.text), but it has {name}",
                {
                    f"{name} is part of the text": f"convert.text: {json.dumps(replaced)}",
                    "it is not": f"convert.text: {json.dumps(dropped)}",
                },
            )


def _without_untagged_splits(files: Files, settings: Convert) -> tuple[Files, list[str]]:
    """Leave out a held-out split that has no tags at all, as a competition's test has none."""

    def fields_in(split: Split) -> set[str]:
        first_path = next(path for path in files if files[path] == split)
        return set(_field_names(_first_records(first_path, settings)))

    findings = []
    has_tags = partial(_has_tags, settings=settings)
    for split in ("valid", "test"):
        paths = [path for path in files if files[path] == split]
        with without_notes():
            if not paths or any(any(_read(path, settings, has_tags)) for path in paths):
                continue
        present = fields_in(split)
        if present <= fields_in("train") or present >= set(settings.label_fields):  # none misnamed
            files = {path: side for path, side in files.items() if side != split}
            names = listed(path.name for path in paths)
            findings.append(f"{names} has no tags, so {split} is taken from train")
    return files, findings


def _find_split_field(files: Files, settings: Convert) -> SplitField | None:
    """Find a field that says train and test. Only a likely one makes this read every record."""
    if settings.split == "year":
        return None
    paths = [path for path in files if files[path] in (None, "train")]
    candidates = _split_candidates(_first_records(paths[0], settings), settings)
    if not candidates:
        return None

    def words_and_tags(record: Record) -> tuple[list[str], bool]:
        return [_word_in(record, name) for name in candidates], _has_tags(record, settings)

    is_tagged: dict[str, dict[str, bool]] = {name: defaultdict(bool) for name in candidates}
    with without_notes():
        for path in paths:
            for words, has_tags in _read(path, settings, words_and_tags):
                for name, word in zip(candidates, words, strict=True):
                    is_tagged[name][word] |= has_tags
    return _confirm_split_field(settings.source, is_tagged)


def _split_candidates(records: Sequence[Record], settings: Convert) -> list[str]:
    """List the fields that may give the split. The first records may all be of one side."""
    candidates = []
    for name in sorted(set(_field_names(records)) - set(settings.names)):
        words = {_word_in(record, name) for record in records} - {""}
        if words & SPLIT_NAMES.keys() and _may_be_split(name, words):
            candidates.append(name)
    return candidates


def _confirm_split_field(
    source: str, is_tagged: Mapping[str, Mapping[str, bool]]
) -> SplitField | None:
    """Choose by all records. `is_tagged` says, by candidate and word, whether any had tags."""
    found = []
    for name in is_tagged:
        words = is_tagged[name].keys() - {""}
        if "train" in map(SPLIT_NAMES.get, words) and len(words) > 1 and _may_be_split(name, words):
            found.append(name)
    if not found:
        return None
    if len(found) > 1:
        raise UserError(f"{source}: {listed(found)} each say train, valid or test; keep only one")

    (name,) = found
    if others := sorted(is_tagged[name].keys() - SPLIT_NAMES.keys()):
        raise UserError(
            f"{source}: {name} also holds {listed(map(repr, others))}, and the split needs train, "
            "valid or test; if that field is no split, remove it"
        )
    splits = frozenset(SPLIT_NAMES[word] for word in is_tagged[name])
    tagged = {SPLIT_NAMES[word] for word, has_tags in is_tagged[name].items() if has_tags}
    return SplitField(name, splits - tagged - {"train"})


def _word_in(record: Record, name: str) -> str:
    return str(record.get(name) or "").strip().lower()


def _may_be_split(name: str, words: set[str]) -> bool:
    return words <= SPLIT_NAMES.keys() or letters(name) in SPLIT_COLUMNS


class Tally:
    def __init__(self) -> None:
        self.tags: Counter[str] = Counter()
        self.sizes: Counter[int] = Counter()  # documents, by their number of tags
        self.merged = 0  # records that gave their tags to an earlier one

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
        raise _missing_or_tag(settings, marks)
    pieces = [tag for tag in tally.tags if tag not in answered and PIECE_OF_LIST.search(tag)]
    if sum(tally.tags[tag] for tag in pieces) > RARE * tally.tags.total():
        raise Question(
            f"{settings.source}: {pieces[0][:60]!r} looks like a list, but cannot be read as one",
            {
                "it is a list": f"save {settings.labels} as JSON lists of tags",
                "it is one tag": _setting("not_missing", settings.not_missing + pieces[:20]),
            },
        )


def _missing_or_tag(settings: Convert, marks: list[str]) -> Question:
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


def _refuse_vectors(path: Path, records: Sequence[Record], fields: Fields) -> None:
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


def _find_separator(cells: Mapping[str, int], certain: bool) -> Separator | None:
    """Find the mark that is certain, or else likely, to join tags. The cells come counted."""

    def rank(found: Separator) -> tuple[bool, float, int]:
        return found.mark[0] in NEVER_IN_TAGS, found.alone + found.loose, found.joined

    qualifies = attrgetter("is_certain" if certain else "is_likely")
    return max(filter(qualifies, _separators(cells)), key=rank, default=None)


def ask_for_separator(settings: Convert, tally: Tally) -> None:
    """Stop if tags that came as text may still be joined, after any split that was made."""
    tags = dict(tally.tags.most_common(MOST_JUDGED))
    if found := _find_separator(tags, certain=bool(settings.separator)):
        other_mark = "|" if found.mark == USUAL_SEPARATOR else USUAL_SEPARATOR
        raise Question(
            f"{settings.source}: {found.example[:60]!r} may be one tag or several",
            {
                "several": _setting("separator", found.mark),
                "one": _setting("separator", settings.separator or other_mark),
            },
        )


def _separators(cells: Mapping[str, int]) -> Iterator[Separator]:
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

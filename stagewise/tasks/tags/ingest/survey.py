"""A look at the source before it is converted: whether it fits the parameters, and what it shows.

That is the separator of its tags, whether NA is one, and any split of the user's own.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stderr
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from stagewise.core.console import Question, UserError, listed, note
from stagewise.core.params import suggest
from stagewise.core.splits import SPLIT_NAMES, Split
from stagewise.io.records import GLANCE, Record
from stagewise.io.split_files import SPLIT_COLUMNS, UNLABELLED
from stagewise.io.text import Rejects, letters
from stagewise.tasks.tags.ingest.documents import Files, read_records, resembles, source_files
from stagewise.tasks.tags.ingest.label_checks import (
    certain_separator,
    missing_or_tag,
    refuse_vectors,
)
from stagewise.tasks.tags.ingest.labels import (
    USUAL_SEPARATOR,
    as_boolean,
    is_printed_list,
    labels_of,
)
from stagewise.tasks.tags.ingest.settings import SET_ASIDE_HINT, Convert

PROSE_WORDS = 10  # in a field that is a text, and no name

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
    files, findings = _without_untagged_splits(source_files(settings), settings)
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
        raise missing_or_tag(settings, [UNLABELLED])

    texts = {cell: count for cell, count in cells.items() if cell and not is_printed_list(cell)}
    guesses_separator = bool(texts) and not settings.separator
    if guesses_separator and (separator := certain_separator(texts)):
        settings = settings.model_copy(update={"separator": separator.mark})
        findings.append(f"split at {separator.mark!r}")
    if "NA" not in answered and _has_na_among_tags(texts, settings.separator or USUAL_SEPARATOR):
        settings = settings.model_copy(update={"not_missing": [*settings.not_missing, "NA"]})
        findings.append("NA is a tag, as it comes among others")
    if split_field := _find_split_field(files, settings):
        findings.append(f"the split is as the field {split_field.name} says")
    return Survey(settings, files, findings, guesses_separator, needed, split_field)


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
    if settings.id and not {settings.id, "id"} & set(present):
        note(f"{path}: has no field {settings.id} (convert.id), so the text's hash is the id")
    refuse_vectors(path, records, settings)


def _require_labels(path: Path, records: list[Record], settings: Convert) -> None:
    present = _field_names(records)
    for name in settings.label_fields:
        if name in present or ("*" in name and any(fnmatchcase(field, name) for field in present)):
            continue
        hint = suggest(name, present)
        indicators = [field for field in present if _is_indicator(field, records)]
        if len(indicators) > 1:
            hint = f"; for a column of 0 and 1 per tag, list them: [{listed(indicators, 12)}]"
        raise UserError(
            f"{path}: has no field {name} (convert.labels), only {listed(present, 12)}{hint}"
        )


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
    for name in _field_names(records):
        if name not in settings.names:
            words = {_word_in(record, name) for record in records} - {""}
            if words & SPLIT_NAMES.keys() and _may_be_split(name, words):
                candidates.append(name)
    return sorted(candidates)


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

"""The convert stage's parameters, and the files that they name."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import TypeVar

from stagewise.core.console import Question, UserError, listed, note
from stagewise.core.params import suggest
from stagewise.core.splits import SPLIT_NAMES, SPLITS, Split
from stagewise.io.records import GLANCE, Record
from stagewise.io.split_files import SPLIT_COLUMNS, UNLABELLED, file_split, split_sheets
from stagewise.io.text import Rejects, letters
from stagewise.tasks.tags.ingest.documents import data_files, read_records
from stagewise.tasks.tags.ingest.label_checks import (
    missing_or_tag,
    refuse_vectors,
    shown_separator,
    switch_like,
)
from stagewise.tasks.tags.ingest.labels import USUAL_SEPARATOR, is_printed_list, labels_of
from stagewise.tasks.tags.ingest.settings import HINT, Convert, Fields, resembles


def source_files(settings: Convert) -> dict[Path, Split | None]:
    """List the files with the splits that they name. Test is first, so it keeps a repeated id."""
    source = Path(settings.source)
    files = data_files(source)
    if not source.is_dir():
        if titles := split_sheets(source):
            raise UserError(
                f"{source}: its sheets {listed(titles)} name a split, and only one is read; save "
                "each as a file of that name in a folder, and give the folder as convert.source"
            )
        return {source: None}
    named = {path: split for path in files if (split := file_split(source, path))}
    if "train" not in named.values():
        if len(named) in (0, len(files)) or settings.split == "year":
            return dict.fromkeys(files)
        named = {path: named.get(path, "train") for path in files}
    if settings.split == "year":
        raise UserError(f"{source}: its files name the split, so convert.split cannot be year")
    if others := [path.name for path in files if path not in named]:
        note(f"{source}: passed over {listed(others)}, which name no split")
    return dict(sorted(named.items(), key=lambda item: -SPLITS.index(item[1])))


@dataclass(frozen=True)
class SplitField:
    name: str
    untagged: frozenset[Split]  # the held-out splits in which no record has a tag

    def split_of(self, record: Record) -> Split:
        return SPLIT_NAMES[word_in(record, self.name)]


def word_in(record: Record, name: str) -> str:
    return str(record.get(name) or "").strip().lower()


def candidates(first: Sequence[Record], fields: Fields) -> list[str]:
    """List the fields that may give the split. The first records may all be of one side."""
    names = dict.fromkeys(name for record in first for name in record if name not in fields.names)
    found = []
    for name in names:
        words = {word_in(record, name) for record in first} - {""}
        if words & SPLIT_NAMES.keys() and _is_plain(name, words):
            found.append(name)
    return found


def confirmed(source: str, seen: Iterable[tuple[str, str, bool]]) -> SplitField | None:
    """Choose by all records. Each gives a candidate's name, its word, and whether it has tags."""
    words: dict[str, dict[str, bool]] = {}
    for name, word, has_tags in sorted(seen):
        words.setdefault(name, {})[word] = has_tags
    found = []
    for name in words:
        filled = words[name].keys() - {""}
        if "train" in map(SPLIT_NAMES.get, filled) and len(filled) > 1 and _is_plain(name, filled):
            found.append(name)
    if not found:
        return None
    if len(found) > 1:
        raise UserError(f"{source}: {listed(found)} each say train, valid or test; keep only one")
    name = found[0]
    if others := sorted(words[name].keys() - SPLIT_NAMES.keys()):
        raise UserError(
            f"{source}: {name} also holds {listed(map(repr, others))}, and the split needs train, "
            "valid or test; if that field is no split, remove it"
        )
    tagged = {SPLIT_NAMES[word] for word, has_tags in words[name].items() if has_tags}
    splits = frozenset(SPLIT_NAMES[word] for word in words[name])
    return SplitField(name, splits - tagged - {"train"})


def _is_plain(name: str, words: set[str]) -> bool:
    return words <= SPLIT_NAMES.keys() or letters(name) in SPLIT_COLUMNS


T = TypeVar("T")
Files = dict[Path, Split | None]

PROSE_WORDS = 10  # in a field that is a text, and no name


@dataclass(frozen=True)
class Survey:
    settings: Convert  # with what the records showed
    files: Files  # with the splits that they name
    findings: list[str]  # for the summary line
    guesses_separator: bool  # whether tags come as text, and the user named no separator
    needed: list[str]  # the fields of the text that no record lacked
    split_field: SplitField | None  # for the files that name no held-out split


def survey_source(settings: Convert) -> Survey:
    """Stop at a wrong name before the whole source is read, and settle what the records show."""
    files, findings = _labelled(source_files(settings), settings)
    cells: Counter[str] = Counter()  # that hold tags as text
    needed, with_minus_one = settings.text, set()
    for path, split in files.items():
        records = _first_records(path, settings)
        _check_fields(path, records, settings)
        needed = [name for name in needed if all(name in record for record in records)]
        if isinstance(settings.labels, str) and not settings.vectors:
            values = [record.get(settings.labels) for record in records]
            cells.update(value.strip() for value in values if isinstance(value, str))
            if UNLABELLED in map(str, values):
                with_minus_one.add(split)
    answered = [*settings.missing, *settings.not_missing]
    if with_minus_one and with_minus_one <= {"valid", "test"} and UNLABELLED not in answered:
        raise missing_or_tag(settings.source, [UNLABELLED], settings)

    texts = {cell: count for cell, count in cells.items() if cell and not is_printed_list(cell)}
    guesses_separator = bool(texts) and not settings.separator
    if guesses_separator and (found := shown_separator(texts)):
        settings = settings.model_copy(update={"separator": found.mark})
        findings.append(f"split at {found.mark!r}")
    lists = (cell.split(settings.separator or USUAL_SEPARATOR) for cell in texts if cell != "NA")
    if "NA" not in answered and any("NA" in map(str.strip, tags) for tags in lists):
        settings = settings.model_copy(update={"not_missing": [*settings.not_missing, "NA"]})
        findings.append("NA is a tag, as it comes among others")
    if split_field := _split_field(files, settings):
        findings.append(f"the split is as the field {split_field.name} says")
    return Survey(settings, files, findings, guesses_separator, needed, split_field)


def _split_field(files: Files, settings: Convert) -> SplitField | None:
    """Find a field that says train and test. Only a likely one makes this read every record."""
    paths = [path for path in files if files[path] in (None, "train")]
    names = candidates(_first_records(paths[0], settings), settings)
    if not names or settings.split == "year":
        return None

    def words(record: Record) -> list[tuple[str, str, bool]]:
        return [(name, word_in(record, name), _has_tags(record, settings)) for name in names]

    with redirect_stderr(StringIO()):  # the full reading will say it
        seen = {word for path in paths for found in _read(path, settings, words) for word in found}
    return confirmed(settings.source, seen)


def _has_tags(record: Record, settings: Convert) -> bool:
    return labels_of(record, settings) not in (None, [], [UNLABELLED])


def _labelled(files: Files, settings: Convert) -> tuple[Files, list[str]]:
    """Leave out a held-out split that has no tags at all, as a competition's test has none."""

    def names(split: Split) -> set[str]:
        path = next(path for path in files if files[path] == split)
        return {name for record in _first_records(path, settings) for name in record}

    findings, has_tags = [], partial(_has_tags, settings=settings)
    for split in ("valid", "test"):
        paths = [path for path in files if files[path] == split]
        with redirect_stderr(StringIO()):  # the full reading will say it
            if not paths or any(any(_read(path, settings, has_tags)) for path in paths):
                continue
        held = names(split)
        if held <= names("train") or held >= set(settings.label_fields):  # so none is misnamed
            files = {path: side for path, side in files.items() if side != split}
            shown = listed(path.name for path in paths)
            findings.append(f"{shown} has no tags, so {split} is taken from train")
    return files, findings


def _read(path: Path, settings: Convert, convert: Callable[[Record], T]) -> Iterator[T]:
    rejects = Rejects(HINT, StringIO() if settings.set_aside else None)
    return read_records(path, settings, convert, rejects)


def _first_records(path: Path, settings: Convert) -> list[Record]:
    with redirect_stderr(StringIO()):  # the full reading will say it
        records = list(islice(_read(path, settings, dict), GLANCE))
    if not records:
        raise UserError(f"{path}: holds no records that can be read")
    return records


def _check_fields(path: Path, records: list[Record], settings: Convert) -> None:
    held = list(dict.fromkeys(name for record in records for name in record))
    wanted = {"text": settings.text}
    if settings.needs_year:
        wanted["year"] = [settings.year]
    for parameter, names in wanted.items():
        if not set(names) & set(held):
            raise UserError(
                f"{path}: has no field {' or '.join(names)} (convert.{parameter}), only "
                f"{listed(held, 12)}{suggest(names[-1], held)}"
            )
    _require_labels(path, records, held, settings)
    for name in (name for name in settings.text if name not in held):
        _ask_for_text(path, name, records, held, settings)
        note(f"{path}: its first records have no {name} (convert.text), and no other text")
    if settings.id and not {settings.id, "id"} & set(held):
        note(f"{path}: has no field {settings.id} (convert.id), so the text's hash is the id")
    refuse_vectors(path, records, settings)


def _ask_for_text(
    path: Path, absent: str, records: list[Record], held: list[str], settings: Convert
) -> None:
    """Stop if a field that no parameter names may be the text that is absent."""
    for name in (name for name in held if name not in settings.names):
        words = [
            len(text.split()) for record in records if isinstance(text := record.get(name), str)
        ]
        if resembles(absent, name) or sum(words) > PROSE_WORDS * len(words):
            with_it = [name if field == absent else field for field in settings.text]
            without = [field for field in settings.text if field != absent]
            raise Question(
                f"{path}: has no field {absent} (convert.text), but it has {name}",
                {
                    f"{name} is part of the text": f"convert.text: {json.dumps(with_it)}",
                    "it is not": f"convert.text: {json.dumps(without)}",
                },
            )


def _require_labels(path: Path, records: list[Record], held: list[str], settings: Convert) -> None:
    for name in settings.label_fields:
        if name in held or ("*" in name and any(fnmatchcase(it, name) for it in held)):
            continue
        hint = suggest(name, held)
        if len(switches := switch_like(records)) > 1:
            hint = f"; for a column of 0 and 1 per tag, list them: [{listed(switches, 12)}]"
        raise UserError(
            f"{path}: has no field {name} (convert.labels), only {listed(held, 12)}{hint}"
        )

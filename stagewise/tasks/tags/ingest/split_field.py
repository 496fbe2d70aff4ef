"""The user's own split, in a field that says train, valid or test."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stagewise.core.console import UserError, listed
from stagewise.core.splits import SPLIT_NAMES, Split
from stagewise.io.records import Record
from stagewise.io.split_files import SPLIT_COLUMNS
from stagewise.io.text import letters
from stagewise.tasks.tags.ingest.fields import Fields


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

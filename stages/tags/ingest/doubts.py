"""Whether the tags that were read make sense, and which parameter would mend them if not."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from stages.console import UserError, counted, listed, warn
from stages.formats.records import Record
from stages.formats.text.broken import BadRecord
from stages.tags.ingest.fields import Fields, as_text
from stages.tags.ingest.labels import NO_VALUE, places, switch
from stages.tags.ingest.lists import parsed

NO_TAG = {*map(str.lower, NO_VALUE), "none", "nil", "missing", "-", "--", "?", "."}
PLAIN_SEPARATORS, OTHER_SEPARATORS = "|;\t\n", ",/+: "  # the others are also found within tags
NUMBER = re.compile(r"-?\d*\.?\d+(e-\d+)?|true|false|t|f", re.IGNORECASE)
LIST = re.compile(r"""^[\[({]['"]|['"][\])}]$|^\w+\(\[|^\[.*\[|^\[[^]]*$""")
MOST_JUDGED = 50_000  # of the most frequent tags


@dataclass
class Tally:
    tags: Counter[str] = field(default_factory=Counter)
    sizes: Counter[int] = field(default_factory=Counter)  # documents, by their number of tags

    def add(self, documents: Collection[Sequence[str]]) -> None:
        self.tags.update(chain.from_iterable(documents))
        self.sizes.update(map(len, documents))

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


def doubts(tally: Tally, fields: Fields) -> Iterator[str]:
    """Say what looks wrong. Each of these can also be right, so none is an error."""
    if not tally.tags:
        yield "no document has a tag; check convert.labels"
    if not isinstance(fields.labels, str) or fields.vectors:
        return
    tags = dict(tally.tags.most_common(MOST_JUDGED))
    if marks := [it for it in tags if it.lower() in NO_TAG and it not in fields.not_missing]:
        yield (
            f"{listed(map(repr, marks))} is learned as a tag; if it means that nobody tagged the "
            f"document, set convert.missing: {json.dumps(marks)}, and if not, convert.not_missing"
        )
    if 0 < len(tags) <= 2 and all(NUMBER.fullmatch(it) and switch(it) is not None for it in tags):
        yield (
            f"the only tags are {listed(map(repr, sorted(tags)))}; if {fields.labels} says whether "
            f"a document has one tag, list it and its like, as convert.labels: [{fields.labels}]"
        )
    if odd := next(filter(LIST.search, tags), None):
        yield f"the tag {odd[:60]!r} looks like a list; save convert.labels as JSON lists"
    elif mark := _other_separator(tags, tally.has_lists):
        example = next(it for it in tags if mark in it)
        yield (
            f"{example[:60]!r} is one tag; if {json.dumps(mark)} separates tags, set "
            "convert.separator to that, though a list's items are never split"
        )


def _other_separator(tags: dict[str, int], has_lists: bool) -> str | None:
    total = sum(tags.values())
    for mark in PLAIN_SEPARATORS + ("" if has_lists else OTHER_SEPARATORS):
        if not any(mark in tag for tag in tags):
            continue
        split = {tag: {it.strip() for it in tag.split(mark)} for tag in tags}
        joined = [tag for tag, parts in split.items() if len(parts) > 1]
        is_common = sum(map(tags.__getitem__, joined)) > total / 5
        # Tags recur in other company, where the words of a name such as `New York` do not.
        uses = Counter(chain.from_iterable(split.values()))
        mixed = [tag for tag in joined if all(uses[it] > 1 for it in split[tag])]
        is_likely = len(tags) > total / 2 or mark in PLAIN_SEPARATORS
        is_likely |= mark == "," and any(uses[it] > 1 for tag in joined for it in split[tag])
        is_likely |= mark == "," and any(re.search(r",\S", tag) for tag in joined)
        if len(mixed) > max(len(joined) / 3, 1) or (is_common and is_likely):
            return mark
    return None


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
    remedy = "if each place says 0 or 1 for one tag, set convert.vectors to true, or to their names"
    is_even = len(lists[0]) > 1 and len(set(map(len, lists))) == 1
    if is_even and all(it.isalpha() or abs(float(it)) <= 1 for it in values):
        raise UserError(f"{example}; {remedy}")
    if is_split and sum(len(set(items)) < len(items) for items in lists) > len(lists) / 2:
        warn(f"{example}, but its values are taken for tags; {remedy}")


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

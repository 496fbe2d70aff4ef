"""Turn the user's records into documents, each once, split into train, valid and test."""

import json
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stages import params
from stages.console import UserError, counted, note, run, say
from stages.engine.splits import SPLITS, Split, Twins, id_hash, split_at, split_units
from stages.formats.files.atomic import atomic_folder
from stages.formats.files.versions import Format
from stages.formats.json.records import write_lines
from stages.formats.text.broken import Rejects, setting_aside
from stages.tags.corpus.paths import DOCUMENTS, FIELDS, documents_of
from stages.tags.corpus.twins import text_hash
from stages.tags.ingest.documents import Fields, Record, document, read_records
from stages.tags.ingest.repeats import Seen
from stages.tags.ingest.source import HINT, Convert, check_fields, source_files

FORMAT = Format("stagewise.documents", 1)
SET_ASIDE = "set_aside.jsonl"
BATCH = 2000


class Kept(NamedTuple):
    id_hash: int
    text_hash: int
    split: Split
    line: bytes


Outcome = Kept | str  # or why it is left out
Texts = dict[Split, "array[int]"]  # the hashes of each split's


class Sorter:
    """Decides on each record of one file, on any core."""

    def __init__(self, settings: Convert, own: Split | None, given: Collection[object]) -> None:
        self.settings, self.own = settings, own
        self.years, self.tags = settings.kept_years, set(settings.tags)
        self.test = 0 if "test" in given else settings.test
        self.valid = 0 if "valid" in given else settings.valid

    def __call__(self, record: Record) -> Outcome:
        its = document(record, self.settings)
        if not its.text:
            return "without text"
        if its.labels is None:
            return "whose tags are null or missing"
        if its.year is None and self.settings.needs_year:
            return "without a year"
        if self.years is not None and its.year not in self.years:
            return "of other years"
        if self.tags and self.tags.isdisjoint(its.labels):
            return "with none of convert.tags"
        of_id, of_text = id_hash(its.id), text_hash(its.text)
        draw = (of_text if self.settings.split == "text" else of_id) / 2**64
        return Kept(of_id, of_text, self._split(draw, its.year or 0), its.line())

    def _split(self, draw: float, year: int) -> Split:
        valid_from, test_from = self.settings.valid_from, self.settings.test_from
        if valid_from and test_from:
            return "test" if year >= test_from else "valid" if year >= valid_from else "train"
        if self.own in ("valid", "test"):
            return self.own
        return split_at(draw, self.valid, self.test)


def outcomes(
    files: Mapping[Path, Split | None], settings: Convert, rejects: Rejects
) -> Iterator[Outcome]:
    for path, split in files.items():
        yield from read_records(path, settings, Sorter(settings, split, files.values()), rejects)


def write_splits(folder: Path, decided: Iterable[Outcome]) -> tuple[Texts, Counter[str]]:
    """Write the splits, and count the records that are left out for each reason."""
    texts: Texts = {split: array("Q") for split in SPLITS}
    counts: Counter[str] = Counter()
    seen, decided = Seen(), iter(decided)
    with ExitStack() as stack:
        streams = {
            split: stack.enter_context(documents_of(split, folder).open("wb", buffering=2**20))
            for split in SPLITS
        }
        while batch := list(islice(decided, BATCH)):
            counts.update(outcome for outcome in batch if isinstance(outcome, str))
            kept = [outcome for outcome in batch if not isinstance(outcome, str)]
            firsts = seen.add([it.id_hash for it in kept]).tolist()
            for it, is_first in zip(kept, firsts, strict=True):
                if is_first:
                    streams[it.split].write(it.line + b"\n")
                    texts[it.split].append(it.text_hash)
                else:
                    counts["with a repeated id"] += 1
    return texts, counts


def twin_shares(texts: Texts) -> Twins:
    train = np.sort(texts["train"])
    held_out = (np.asarray(texts[split]) for split in SPLITS[1:])
    valid, test = (train.take(train.searchsorted(it), mode="clip") == it for it in held_out)
    return Twins(float(valid.mean()), float(test.mean()))


def deal_out(folder: Path, settings: Convert) -> Texts:
    """Split anew so few documents that chance left a split empty."""
    lines = [line for it in SPLITS for line in documents_of(it, folder).read_bytes().splitlines()]
    groups: dict[str, list[tuple[int, bytes]]] = {}
    for line, record in zip(lines, map(json.loads, lines), strict=True):
        of_text = text_hash(record["text"])
        name = str(of_text) if settings.split == "text" else record["id"]
        groups.setdefault(name, []).append((of_text, line))
    if len(groups) < len(SPLITS):
        raise UserError(
            f"{settings.source}: a split is empty: it has {counted(len(groups), 'different text')}"
        )
    dealt, texts = split_units(list(groups), settings.valid, settings.test), Texts()
    for split in SPLITS:
        own = [it for name in dealt if dealt[name] == split for it in groups[name]]
        write_lines(documents_of(split, folder), (line for _, line in own))
        texts[split] = array("Q", (of_text for of_text, _ in own))
    return texts


def main() -> None:
    settings = params.load("convert", Convert)
    files = source_files(settings)
    for path in files:
        check_fields(path, settings)
    with atomic_folder(DOCUMENTS) as folder:
        aside = setting_aside(folder / SET_ASIDE, shown_as=DOCUMENTS / SET_ASIDE)
        with aside if settings.set_aside else nullcontext(Rejects(HINT)) as rejects:
            texts, counts = write_splits(folder, outcomes(files, settings, rejects))
        for reason, count in counts.items():
            note(f"left out {counted(count, 'record')} {reason}")
        by_chance = settings.split != "year" and not any(files.values())
        if by_chance and not all(texts.values()) and sum(map(len, texts.values())) >= len(SPLITS):
            texts = deal_out(folder, settings)
        sizes = {split: len(own) for split, own in texts.items()}
        shown = ", ".join(f"{size:,} {split}" for split, size in sizes.items())
        if not all(sizes.values()):
            raise UserError(f"{settings.source}: a split is empty: it gives {shown}")
        twins = twin_shares(texts)
        twins.warn("documents", "convert.split: text keeps them together" if by_chance else "")
        fields = settings.model_dump(include=set(Fields.model_fields))
        described = {"fields": fields, "split": settings.split, "twins": asdict(twins)}
        FORMAT.write_json(folder / FIELDS.name, described, None)
    say(f"convert: {counted(sum(sizes.values()), 'document')} ({shown}) → {DOCUMENTS}")


if __name__ == "__main__":
    run(main)

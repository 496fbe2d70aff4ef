"""Turn the user's records into documents, each once, split into train, valid and test."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from itertools import islice
from pathlib import Path

from stages import params
from stages.console import UserError, counted, note, run, say
from stages.engine.splits import SPLITS, Split, id_hash, split_at, split_units
from stages.formats.files.atomic import atomic_folder
from stages.formats.files.versions import Format
from stages.formats.json.records import write_lines
from stages.formats.text.broken import Rejects, setting_aside
from stages.tags.corpus.paths import DOCUMENTS, FIELDS, documents_of
from stages.tags.ingest.documents import Fields, Record, document, read_records
from stages.tags.ingest.repeats import Seen
from stages.tags.ingest.source import HINT, Convert, check_fields, source_files

FORMAT = Format("stagewise.documents", 1)
SET_ASIDE = "set_aside.jsonl"
BATCH = 2000
Outcome = tuple[int, Split, bytes] | str  # the id's hash, split and line; or why it is left out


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
        hashed = id_hash(its.id)
        return hashed, self._split(hashed / 2**64, its.year or 0), its.line()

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


def write_splits(folder: Path, decided: Iterable[Outcome]) -> Counter[str]:
    """Write the splits, and count those that went to each and those left out for each reason."""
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
            firsts = seen.add([hashed for hashed, *_ in kept]).tolist()
            for (_, split, line), is_first in zip(kept, firsts, strict=True):
                counts[split if is_first else "with a repeated id"] += 1
                if is_first:
                    streams[split].write(line + b"\n")
    return counts


def deal_out(folder: Path, settings: Convert) -> dict[str, int]:
    """Split anew so few documents that chance left a split empty."""
    lines = [line for it in SPLITS for line in documents_of(it, folder).read_bytes().splitlines()]
    by_id = {json.loads(line)["id"]: line for line in lines}
    dealt = split_units(list(by_id), settings.valid, settings.test)
    own = {split: [by_id[name] for name in dealt if dealt[name] == split] for split in SPLITS}
    return {split: write_lines(documents_of(split, folder), own[split]) for split in SPLITS}


def main() -> None:
    settings = params.load("convert", Convert)
    files = source_files(settings)
    for path in files:
        check_fields(path, settings)
    with atomic_folder(DOCUMENTS) as folder:
        aside = setting_aside(folder / SET_ASIDE, shown_as=DOCUMENTS / SET_ASIDE)
        with aside if settings.set_aside else nullcontext(Rejects(HINT)) as rejects:
            counts = write_splits(folder, outcomes(files, settings, rejects))
        sizes: dict[str, int] = {split: counts.pop(split, 0) for split in SPLITS}
        for reason, count in counts.items():
            note(f"left out {counted(count, 'record')} {reason}")
        by_chance = settings.split == "hash" and not any(files.values())
        if by_chance and not all(sizes.values()) and sum(sizes.values()) >= len(SPLITS):
            sizes = deal_out(folder, settings)
        shown = ", ".join(f"{size:,} {split}" for split, size in sizes.items())
        if not all(sizes.values()):
            raise UserError(f"{settings.source}: a split is empty: it gives {shown}")
        fields = settings.model_dump(include=set(Fields.model_fields))
        FORMAT.write_json(folder / FIELDS.name, {"fields": fields}, None)
    say(f"convert: {counted(sum(sizes.values()), 'document')} ({shown}) → {DOCUMENTS}")


if __name__ == "__main__":
    run(main)

"""Turn the user's records into documents, each once, split into train, valid and test."""

import json
from array import array
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field
from itertools import compress, islice
from pathlib import Path

import numpy as np

from stages import params
from stages.console import UserError, counted, note, run, say, warn
from stages.engine.splits import SPLITS, Split, Twins, split_units
from stages.formats.files.atomic import atomic_folder
from stages.formats.files.versions import Format
from stages.formats.json.records import write_lines
from stages.formats.text.broken import Rejects, setting_aside
from stages.tags.corpus.paths import DOCUMENTS, FIELDS, documents_of
from stages.tags.corpus.twins import text_hash
from stages.tags.ingest.doubts import Tally, doubts
from stages.tags.ingest.fields import Fields
from stages.tags.ingest.repeats import Repeats, Seen
from stages.tags.ingest.sorting import Outcome, outcomes
from stages.tags.ingest.source import HINT, Convert, check_fields, source_files

FORMAT = Format("stagewise.documents", 1)
SET_ASIDE = "set_aside.jsonl"
BATCH = 2000
REPEATED = "with a repeated id"


Texts = dict[Split, "array[int]"]  # the hashes of each split's


@dataclass
class Written:
    texts: Texts = field(default_factory=lambda: {split: array("Q") for split in SPLITS})
    left_out: Counter[str] = field(default_factory=Counter)  # records, by the reason
    tally: Tally = field(default_factory=Tally)
    repeats: Repeats = field(default_factory=Repeats)


def write_splits(folder: Path, decided: Iterable[Outcome]) -> Written:
    done, seen, decided = Written(), Seen(), iter(decided)
    with ExitStack() as stack:
        streams = {
            split: stack.enter_context(documents_of(split, folder).open("wb", buffering=2**20))
            for split in SPLITS
        }
        while batch := list(islice(decided, BATCH)):
            done.left_out.update(outcome for outcome in batch if isinstance(outcome, str))
            kept = [outcome for outcome in batch if not isinstance(outcome, str)]
            firsts = seen.add([it.id_hash for it in kept]).tolist()
            for it, is_first in zip(kept, firsts, strict=True):
                if is_first:
                    streams[it.split].write(it.line + b"\n")
                    done.texts[it.split].append(it.text_hash)
                else:
                    done.left_out[REPEATED] += 1
                    done.repeats.add(it.line, it.text_hash, it.labels)
            done.tally.add([it.labels for it in compress(kept, firsts)])
    return done


def account_for(done: Written, folder: Path, settings: Convert) -> None:
    """Say what was read and what was left out, and warn if the tags make little sense."""
    for reason, count in done.left_out.items():
        verb = "merged" if (reason, settings.repeated_ids) == (REPEATED, "merge") else "left out"
        note(f"{verb} {counted(count, 'record')} {reason}")
    say(f"convert: {done.tally}")
    found = [
        *doubts(done.tally, settings),
        *done.repeats.losses(documents_of(it, folder) for it in SPLITS),
    ]
    if not done.tally.has_lists and (copies := _copied_share(done.texts)) > 0.2:
        found.append(
            f"{copies:.0%} of the documents repeat a text. For a row per document and tag, name "
            "the document's field in convert.id, and set convert.repeated_ids: merge"
        )
    for doubt in found:
        warn(f"{settings.source}: {doubt}")


def _copied_share(texts: Texts) -> float:
    hashes = np.concatenate([np.asarray(it[:1_000_000]) for it in texts.values()])
    return 1 - len(np.unique(hashes)) / len(hashes) if len(hashes) else 0.0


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
            done = write_splits(folder, outcomes(files, settings, rejects))
        account_for(done, folder, settings)
        texts = done.texts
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

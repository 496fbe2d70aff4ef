"""Turn the user's records into documents, each once, split into train, valid and test."""

from array import array
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from stagewise.core.console import counted, note, say
from stagewise.core.files import Format
from stagewise.core.splits import SPLITS, Split
from stagewise.tasks.tags.corpus.paths import documents_of
from stagewise.tasks.tags.ingest.label_checks import Tally, ask_for_separator, check_tags
from stagewise.tasks.tags.ingest.repeats import Repeats
from stagewise.tasks.tags.ingest.sorting import Outcome
from stagewise.tasks.tags.ingest.survey import Survey

FORMAT = Format("stagewise.documents", 1)
SET_ASIDE = "set_aside.jsonl"
BATCH = 2000


Texts = dict[Split, "array[int]"]  # the hashes of each split's


@dataclass
class Written:
    repeats: Repeats
    texts: Texts = field(default_factory=lambda: {split: array("Q") for split in SPLITS})
    ids: Texts = field(default_factory=lambda: {split: array("Q") for split in SPLITS})
    tally: Tally = field(default_factory=Tally)


def write_splits(folder: Path, decided: Iterable[Outcome], survey: Survey) -> Written:
    """Write each document once, with all its tags, and stop if those may have been misread."""
    settings, decided = survey.settings, iter(decided)
    done = Written(Repeats(settings.repeated_ids))
    with ExitStack() as stack:
        streams = {
            split: stack.enter_context(documents_of(split, folder).open("wb", buffering=2**20))
            for split in SPLITS
        }
        while batch := list(islice(decided, BATCH)):
            kept = list(done.repeats.firsts(batch))
            for it in kept:
                streams[it.split].write(it.line + b"\n")
                done.texts[it.split].append(it.text_hash)
                done.ids[it.split].append(it.id_hash)
            done.tally.add([it.labels for it in kept])
    for split in SPLITS:
        done.repeats.merge(documents_of(split, folder), split, done.tally)
    if survey.guesses_separator:
        ask_for_separator(settings.source, done.tally, settings.separator)
    check_tags(settings.source, done.tally, done.repeats.left_out, settings)
    done.repeats.ask_of_copies(settings.source, done.tally)
    return done


def account_for(done: Written, survey: Survey) -> None:
    """Say what was read, and what was left out."""
    for reason, count in done.repeats.left_out.items():
        note(f"left out {counted(count, 'record')} {reason}")
    findings = list(survey.findings)
    if done.tally.merged:
        findings.append(f"{counted(done.tally.merged, 'record')} merged into the same document")
    say("; ".join([f"convert: {done.tally}", *findings]))

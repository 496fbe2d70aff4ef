"""Choose labels and terms from train, and write every split as shards of numbers."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from stages import params
from stages.console import UserError, counted, progress_bar, run, say
from stages.engine.splits import SPLITS, id_hash
from stages.formats.atomic import atomic_folder, write_text
from stages.formats.parallel import ordered_map
from stages.tags.paths import FIELDS, TOKENS, documents_of
from stages.tags.pretrained import describe_encoder
from stages.tags.review import read_review
from stages.tags.shards import Tokenized, write_shards
from stages.tags.terms import BUCKETS, hashed_terms
from stages.tags.vocabulary import FORMAT, MANIFEST, Vocabulary

UNITS = 20  # hash buckets of test documents, for the report's intervals
BATCH_BYTES = 2**20


class Tokenize(params.Section):
    max_labels: int | None = Field(None, ge=1, description="Keep only the most frequent labels.")
    min_label_count: int = Field(1, ge=1, description="Training documents that a label needs.")
    max_tokens: int = Field(
        512, ge=8, description="A text is cut after this many words, or an encoder's tokens."
    )
    encoder: str | None = Field(
        None, description="A Hugging Face encoder's name or folder; null is the bag of terms."
    )
    max_terms: int = Field(
        50_000, ge=1, description="For the bag: the most frequent words and word pairs to keep."
    )
    min_term_count: int = Field(3, ge=1, description="For the bag: documents that a term needs.")


def batches(split: str, label: str) -> Iterator[list[bytes]]:
    """Of lines. Generated documents go to train alone."""
    path = documents_of(split)
    with path.open("rb") as stream, progress_bar(label, path.stat().st_size >> 20, "MB") as bar:
        while lines := stream.readlines(BATCH_BYTES):
            yield lines
            bar.update((stream.tell() >> 20) - bar.n)
    if split == "train" and (generated := read_review().in_file):
        yield list(generated.values())


def _count(settings: Tokenize, lines: list[bytes]) -> tuple[int, Counter[str], NDArray[np.uint32]]:
    """Documents, labels, and each document's distinct terms."""
    records = list(map(msgspec.json.decode, lines))
    texts = [""] if settings.encoder else [record["text"] for record in records]
    terms = np.concatenate([_distinct(hashed_terms(text, settings.max_tokens)) for text in texts])
    return len(records), Counter(tag for it in records for tag in set(it["labels"])), terms


def _distinct(values: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """np.unique takes several times as long on so few."""
    values.sort()
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def choose_vocabulary(settings: Tokenize) -> Vocabulary:
    encoder = describe_encoder(settings.encoder, settings.max_tokens) if settings.encoder else None
    documents, labels, terms = 0, Counter[str](), np.zeros(BUCKETS, np.uint32)
    for count, its_labels, its_terms in ordered_map(
        partial(_count, settings), batches("train", "vocabulary")
    ):
        documents += count
        labels.update(its_labels)
        np.add.at(terms, its_terms, np.uint32(1))

    ranked = sorted(labels, key=lambda name: (-labels[name], name))[: settings.max_labels]
    kept = [name for name in ranked if labels[name] >= settings.min_label_count]
    if not kept:
        raise UserError(
            f"no label has {counted(settings.min_label_count, 'training document')} "
            "(tokenize.min_label_count)"
        )
    known = _most_frequent(terms, settings)
    if not encoder and not len(known):
        raise UserError(
            f"no word is in {counted(settings.min_term_count, 'training document')} "
            "(tokenize.min_term_count)"
        )
    return Vocabulary(
        documents=documents,
        labels=kept,
        label_counts=[labels[name] for name in kept],
        max_tokens=settings.max_tokens,
        fields=json.loads(FIELDS.read_bytes())["fields"],
        encoder=encoder,
        terms=known.tolist(),
        term_counts=terms[known].tolist(),
    )


def _most_frequent(counts: NDArray[np.uint32], settings: Tokenize) -> NDArray[np.intp]:
    """Sorted. It raises the bar first, because sorting every bucket would take 200 MB."""
    least = settings.min_term_count
    while np.count_nonzero(counts >= 2 * least) > settings.max_terms:
        least *= 2
    frequent = np.flatnonzero(counts >= least)
    order = np.argsort(~counts[frequent], kind="stable")
    return np.sort(frequent[order[: settings.max_terms]])


def write_tokens(folder: Path, vocabulary: Vocabulary) -> dict[str, int]:
    """Returns each split's number of documents."""
    numbers = {name: number for number, name in enumerate(vocabulary.labels)}
    tokenizer = vocabulary.tokenizer
    dtype = "<u2" if max(tokenizer.size, len(numbers)) < 2**16 else "<u4"

    def pack(lines: list[bytes]) -> list[bytes]:
        return [
            Tokenized(
                tokenizer(record["text"]),
                sorted({numbers[name] for name in record["labels"] if name in numbers}),
                id_hash(record["id"]) % UNITS,
            ).packed(dtype)
            for record in map(msgspec.json.decode, lines)
        ]

    sizes: dict[str, int] = {
        split: write_shards(
            folder,
            split,
            chain.from_iterable(ordered_map(pack, batches(split, f"tokenize {split}"))),
        )
        for split in SPLITS
    }
    manifest = {**FORMAT.stamp, "dtype": dtype, "sizes": sizes, "test": _describe_test(vocabulary)}
    write_text(folder / MANIFEST, json.dumps({**manifest, "vocabulary": asdict(vocabulary)}) + "\n")
    return sizes


def _describe_test(vocabulary: Vocabulary) -> dict[str, object]:
    """Scores on other labels are not comparable, so the labels are part of the fingerprint."""
    digest, tags = hashlib.sha256(json.dumps(sorted(vocabulary.labels)).encode()), 0
    for line in chain.from_iterable(batches("test", "fingerprint")):
        digest.update(line)
        tags += len(msgspec.json.decode(line)["labels"])
    return {"fingerprint": digest.hexdigest()[:16], "tags": tags}


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each core has a process already
    vocabulary = choose_vocabulary(params.load("tokenize", Tokenize))
    with atomic_folder(TOKENS) as folder:
        sizes = write_tokens(folder, vocabulary)
    say(
        f"tokenize: {counted(sum(sizes.values()), 'document')}, with "
        f"{counted(len(vocabulary.labels), 'label')} and {vocabulary.tokenizer.size:,} kinds of "
        f"token → {TOKENS}"
    )


if __name__ == "__main__":
    run(main)

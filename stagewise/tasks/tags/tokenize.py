"""Choose labels and terms from train, and write every split as shards of numbers."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from stagewise.core import params
from stagewise.core.console import UserError, counted, progress_bar
from stagewise.core.parallel import ordered_map
from stagewise.core.splits import SPLITS, TEST_UNITS, id_hash
from stagewise.tasks.tags.corpus import FIELDS, documents_of, text_hash
from stagewise.tasks.tags.review import read_review
from stagewise.tasks.tags.shards import Tokenized, write_shards
from stagewise.tasks.tags.vocabulary import (
    BUCKETS,
    FORMAT,
    MANIFEST,
    Terms,
    Vocabulary,
    fetch_encoder,
)

BATCH_BYTES = 2**20


class Tokenize(params.Section):
    max_labels: int | None = Field(None, ge=1, description="Keep only this many frequent labels.")
    min_label_count: int = Field(1, ge=1, description="Training documents that a label needs.")
    max_tokens: int = Field(
        1024, ge=8, description="A text is cut after this many words, or an encoder's tokens."
    )
    encoder: str | None = Field(
        None, description="A Hugging Face encoder's name or folder; null is the bag of terms."
    )
    encoder_revision: str | None = Field(
        None, description="The encoder's commit, tag or branch; null is its latest."
    )
    max_terms: int = Field(
        50_000, ge=1, description="For the bag: how many of the most frequent terms to keep."
    )
    min_term_count: int = Field(2, ge=1, description="For the bag: documents that a term needs.")
    punctuation: bool = Field(True, description="For the bag: count marks and emoji as words.")
    prefix: int | None = Field(
        5, ge=1, description="For the bag: this many first letters of a word are a term too."
    )

    @model_validator(mode="after")
    def _revises_an_encoder(self) -> Self:
        if self.encoder_revision and not self.encoder:
            raise ValueError("encoder_revision needs an encoder")
        return self


def batches(split: str, label: str) -> Iterator[list[bytes]]:
    """Yield a split's lines in batches. Generated documents go to train alone."""
    path = documents_of(split)
    with path.open("rb") as stream, progress_bar(label, path.stat().st_size >> 20, "MB") as bar:
        while lines := stream.readlines(BATCH_BYTES):
            yield lines
            bar.update((stream.tell() >> 20) - bar.n)
    if split == "train" and (generated := read_review().in_file):
        yield list(generated.values())


def _count(settings: Tokenize, lines: list[bytes]) -> tuple[int, Counter[str], NDArray[np.uint32]]:
    """Count the documents and their labels, and list each document's distinct terms."""
    records = list(map(msgspec.json.decode, lines))
    texts = [""] if settings.encoder else [record["text"] for record in records]
    hashed = Terms(settings.max_tokens, settings.punctuation, settings.prefix).hashed
    terms = np.concatenate([_distinct(hashed(text)) for text in texts])
    return len(records), Counter(tag for it in records for tag in set(it["labels"])), terms


def _distinct(values: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Drop repeats, which np.unique takes several times as long to do on so few."""
    values.sort()
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def choose_vocabulary(settings: Tokenize) -> Vocabulary:
    name, revision = settings.encoder, settings.encoder_revision
    encoder = fetch_encoder(name, revision, settings.max_tokens) if name else None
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
        punctuation=settings.punctuation,
        prefix=settings.prefix,
    )


def _most_frequent(counts: NDArray[np.uint32], settings: Tokenize) -> NDArray[np.intp]:
    """Pick the most frequent terms. Raising the bar first spares 200 MB for sorting all buckets."""
    least = settings.min_term_count
    while np.count_nonzero(counts >= 2 * least) > settings.max_terms:
        least *= 2
    frequent = np.flatnonzero(counts >= least)
    order = np.argsort(~counts[frequent], kind="stable")
    return np.sort(frequent[order[: settings.max_terms]])


def write_tokens(folder: Path, vocabulary: Vocabulary) -> dict[str, int]:
    """Write the shards and their manifest, and return each split's number of documents."""
    numbers = {name: number for number, name in enumerate(vocabulary.labels)}
    tokenizer, described = vocabulary.tokenizer, json.loads(FIELDS.read_bytes())
    dtype = "<u2" if max(tokenizer.size, len(numbers)) < 2**16 else "<u4"

    def pack_one(record: dict[str, Any]) -> bytes:
        labels = sorted({numbers[name] for name in record["labels"] if name in numbers})
        by_text = described.get("split") == "text"  # then twins share a unit too
        unit = (text_hash(record["text"]) if by_text else id_hash(record["id"])) % TEST_UNITS
        unit = record.get("unit", unit)
        return Tokenized(tokenizer(record["text"]), labels, unit).packed(dtype)

    def pack(lines: list[bytes]) -> list[bytes]:
        return [pack_one(msgspec.json.decode(line)) for line in lines]

    sizes: dict[str, int] = {}
    for split in SPLITS:
        packed = ordered_map(pack, batches(split, f"tokenize {split}"))
        sizes[split] = write_shards(folder, split, chain.from_iterable(packed))
    manifest = {"dtype": dtype, "sizes": sizes, "test": _describe_test(vocabulary)}
    manifest["twins"] = described.get("twins")
    FORMAT.write_json(folder / MANIFEST, {**manifest, "vocabulary": asdict(vocabulary)}, None)
    return sizes


def _describe_test(vocabulary: Vocabulary) -> dict[str, object]:
    """Fingerprint the test, with the labels, as scores on other labels are not comparable."""
    digest = hashlib.sha256(json.dumps(sorted(vocabulary.labels)).encode())
    for line in chain.from_iterable(batches("test", "fingerprint")):
        digest.update(line)
    return {"fingerprint": digest.hexdigest()[:16]}

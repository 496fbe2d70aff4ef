"""Choosing labels and terms from train, and writing every split as shards of numbers."""

import hashlib
import json
import os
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
from stagewise.core.fold_paths import FOLD
from stagewise.core.parallel import ordered_map
from stagewise.core.splits import SPLITS, TEST_UNITS, id_hash
from stagewise.io.terms import BUCKETS, Terms
from stagewise.tasks.tags.corpus import FIELDS, split_path, text_hash
from stagewise.tasks.tags.review import read_review
from stagewise.tasks.tags.tokens import (
    FORMAT,
    MANIFEST,
    Tokenized,
    Vocabulary,
    fetch_encoder,
    write_shards,
)

BATCH_BYTES = 2**20
SLIPS = 0.01  # of the documents, which may have no label or two where the others have one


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
    encoder_tokens: int | None = Field(
        None,
        ge=8,
        description="If set, the encoder reads only this many tokens, and a bag of terms beside it "
        "reads max_tokens words.",
    )
    max_terms: int = Field(
        50_000, ge=1, description="For the bag: how many of the most frequent terms to keep."
    )
    min_term_count: int = Field(2, ge=1, description="For the bag: documents that a term needs.")
    punctuation: bool = Field(True, description="For the bag: count marks and emoji as words.")
    prefix: int | None = Field(
        5, ge=1, description="For the bag: this many first letters of a word are a term too."
    )
    short_text: int = Field(
        400,
        ge=0,
        description="For the bag: a text of at most this many characters also gives character "
        "n-grams, and more of its words' order.",
    )

    @model_validator(mode="after")
    def _has_an_encoder(self) -> Self:
        for name in ("encoder_revision", "encoder_tokens"):
            if getattr(self, name) and not self.encoder:
                raise ValueError(f"{name} needs an encoder")
        return self

    @property
    def terms(self) -> Terms | None:
        if self.encoder and not self.encoder_tokens:
            return None
        return Terms(self.max_tokens, self.punctuation, self.prefix, self.short_text, by_sign=True)


def choose_vocabulary(settings: Tokenize) -> Vocabulary:
    encoder = None
    if settings.encoder:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each core has a process already
        length = settings.encoder_tokens or settings.max_tokens
        encoder = fetch_encoder(settings.encoder, settings.encoder_revision, length)

    documents = with_one_label = 0
    label_counts: Counter[str] = Counter()
    term_counts = np.zeros(BUCKETS, np.uint32)
    batches = _line_batches("train", "vocabulary")
    for labels, terms in ordered_map(partial(_read_batch, settings.terms), batches):
        documents += len(labels)
        with_one_label += sum(len(tags) == 1 for tags in labels)
        label_counts.update(chain.from_iterable(labels))
        np.add.at(term_counts, terms, np.uint32(1))

    ranked = sorted(label_counts, key=lambda name: (-label_counts[name], name))
    ranked = ranked[: settings.max_labels]
    kept_labels = [name for name in ranked if label_counts[name] >= settings.min_label_count]
    if not kept_labels:
        raise UserError(
            f"no label has {counted(settings.min_label_count, 'training document')} "
            "(tokenize.min_label_count)"
        )
    kept_terms = _most_frequent(term_counts, settings)
    if settings.terms and not len(kept_terms):
        raise UserError(
            f"no word is in {counted(settings.min_term_count, 'training document')} "
            "(tokenize.min_term_count)"
        )
    return Vocabulary(
        documents=documents,
        labels=kept_labels,
        label_counts=[label_counts[name] for name in kept_labels],
        max_tokens=settings.max_tokens,
        fields=json.loads(FIELDS.read_bytes())["fields"],
        encoder=encoder,
        terms=kept_terms.tolist(),
        term_counts=term_counts[kept_terms].tolist(),
        punctuation=settings.punctuation,
        prefix=settings.prefix,
        short_text=settings.short_text,
        by_sign=True,
        one_label=len(label_counts) > 1 and with_one_label >= (1 - SLIPS) * documents,
    )


def _read_batch(
    terms: Terms | None, lines: list[bytes]
) -> tuple[list[set[str]], NDArray[np.uint32]]:
    """List each document's labels and, end to end, each one's distinct terms."""
    labels, hashes = [], [np.zeros(0, np.uint32)]
    for line in lines:
        document = msgspec.json.decode(line)
        labels.append(set(document["labels"]))
        if terms:
            hashes.append(_distinct(terms.hashed(document["text"])))
    return labels, np.concatenate(hashes)


def _distinct(values: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Drop repeats, which np.unique takes several times as long to do on so few."""
    values.sort()
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def _most_frequent(counts: NDArray[np.uint32], settings: Tokenize) -> NDArray[np.intp]:
    """Pick the most frequent terms. Raising the bar first spares 200 MB for sorting all buckets."""
    least = settings.min_term_count
    while np.count_nonzero(counts >= 2 * least) > settings.max_terms:
        least *= 2
    frequent = np.flatnonzero(counts >= least)
    descending = np.argsort(~counts[frequent], kind="stable")
    return np.sort(frequent[descending[: settings.max_terms]])


def write_tokens(folder: Path, vocabulary: Vocabulary) -> int:
    """Write the shards and their manifest, and return the number of documents."""
    converted = json.loads(FIELDS.read_bytes())
    tokenizer = vocabulary.tokenizer
    numbers = {name: number for number, name in enumerate(vocabulary.labels)}
    dtype = "<u2" if max(tokenizer.size, len(numbers)) < 2**16 else "<u4"

    def pack(lines: list[bytes]) -> list[bytes]:
        packed = []
        for line in lines:
            document = msgspec.json.decode(line)
            labels = sorted({numbers[name] for name in document["labels"] if name in numbers})
            unit = _test_unit(document, by_text=converted.get("split") == "text")
            packed.append(Tokenized(tokenizer(document["text"]), labels, unit).packed(dtype))
        return packed

    sizes = {}
    for split in SPLITS:
        batches = ordered_map(pack, _line_batches(split, f"tokenize {split}"))
        sizes[split] = write_shards(folder, split, chain.from_iterable(batches))
    manifest = {
        "dtype": dtype,
        "sizes": sizes,
        "test": {"fingerprint": _test_fingerprint(vocabulary)},
        "twins": converted.get("twins"),
        "vocabulary": asdict(vocabulary),
    }
    FORMAT.write_json(folder / MANIFEST, manifest, indent=None)
    return sum(sizes.values())


def _test_unit(document: dict[str, Any], by_text: bool) -> int:
    """Give the unit from the hash that chose the split. A twin has been given that of the first."""
    if "unit" in document:
        return document["unit"]
    return (text_hash(document["text"]) if by_text else id_hash(document["id"])) % TEST_UNITS


def _test_fingerprint(vocabulary: Vocabulary) -> str:
    """Hash the test, with the labels, as scores on other labels are not comparable."""
    digest = hashlib.sha256(json.dumps(sorted(vocabulary.labels)).encode())
    for lines in _line_batches("test", "fingerprint"):
        digest.update(b"".join(lines))
    return digest.hexdigest()[:16]


def _line_batches(split: str, title: str) -> Iterator[list[bytes]]:
    """Yield a split's lines in batches. Generated documents go to train alone."""
    path = split_path(split)
    with path.open("rb") as stream, progress_bar(title, path.stat().st_size >> 20, "MB") as bar:
        while lines := stream.readlines(BATCH_BYTES):
            yield lines
            bar.update((stream.tell() >> 20) - bar.n)
    if split == "train" and (generated := _generated_lines()):
        yield generated


def _generated_lines() -> list[bytes]:
    """List them. A fold takes only those whose prompts showed nothing but its own train."""
    lines = list(read_review().in_file.values())
    if not FOLD or not lines:
        return lines
    with split_path("train").open("rb") as stream:
        trained = {msgspec.json.decode(line)["id"] for line in stream}

    def is_safe(line: bytes) -> bool:
        record = msgspec.json.decode(line)
        if "examples" in record:
            return trained.issuperset(record["examples"])
        return "generated_by" not in record  # and so a person added it

    return list(filter(is_safe, lines))

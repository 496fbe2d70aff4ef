"""The labels and tokens that a model knows. They come from train, and travel in the model file.

Without an encoder, the tokens are terms: a text's words, their first letters, its pairs of words,
and the words of its title once more. They are hashed, so that counting them takes the same memory
for any corpus.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from stagewise.core.files import Format
from stagewise.tasks.tags.dataset.pretrained import EncoderTokenizer

BUCKETS = 2**24
WORD, WORD_OR_MARK = re.compile(r"\w+"), re.compile(r"\w+|[^\w\s]")
PAIR, TITLE = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)  # odd, to mix the bits
FORMAT = Format("stagewise.tokens", 1)
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Terms:
    """Which terms a text has."""

    most_words: int
    punctuation: bool
    prefix: int | None

    def hashed(self, text: str) -> NDArray[np.uint32]:
        """Hash a text's terms. A first line that has others after it is the title."""
        title, _, body = text.casefold().partition("\n")
        split = (WORD_OR_MARK if self.punctuation else WORD).findall
        words = split(title)
        in_title = len(words) if body else 0
        words = (words + split(body))[: self.most_words]
        own, letters = _hashes(words), self.prefix
        prefixes = _hashes([f"{it[:letters]}-" for it in words if letters and len(it) >= letters])
        pairs, titled = own[:-1] * PAIR + own[1:], own[:in_title] * TITLE
        return np.concatenate([own, pairs, titled, prefixes]) >> 8


def _hashes(words: list[str]) -> NDArray[np.uint32]:
    return np.fromiter(map(crc32, map(str.encode, words)), np.uint32, len(words))


class TermTokenizer:
    """Numbers the terms that it knows from 1, and drops the others; 0 pads."""

    padding = 0

    def __init__(self, known: NDArray[np.integer], terms: Terms) -> None:
        self.known, self.terms = known.astype(np.uint32), terms  # sorted
        self.size = len(known) + 1

    def __call__(self, text: str) -> NDArray[np.integer]:
        numbers = self._numbers(np.sort(self.terms.hashed(text)))
        return numbers[numbers > 0]

    def number(self, word: str) -> int:
        """Give the number of a whole word, or 0, which no text has, if it is unknown."""
        return int(self._numbers(self.terms.hashed(word))[0])

    def _numbers(self, terms: NDArray[np.uint32]) -> NDArray[np.integer]:
        places = np.searchsorted(self.known, terms)
        return np.where(self.known.take(places, mode="clip") == terms, places + 1, 0)


@dataclass(frozen=True)
class Vocabulary:
    documents: int  # in train
    labels: list[str]  # the most frequent first
    label_counts: list[int]
    max_tokens: int
    fields: dict[str, Any]  # of the user's records
    encoder: dict[str, Any] | None  # or else:
    terms: list[int]
    term_counts: list[int]
    punctuation: bool = False  # these defaults are for the files that lack the keys
    prefix: int | None = None

    @cached_property
    def tokenizer(self) -> TermTokenizer | EncoderTokenizer:
        if self.encoder:
            return EncoderTokenizer(self.encoder)
        terms = Terms(self.max_tokens, self.punctuation, self.prefix)
        return TermTokenizer(np.array(self.terms), terms)

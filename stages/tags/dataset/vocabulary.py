"""The labels and tokens that a model knows. They come from train, and travel in the model file.

Without an encoder, the tokens are terms: a text's words, its pairs of words, and the words of its
title once more. They are hashed, so that counting them takes the same memory for any corpus.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from stages.formats.files.versions import Format
from stages.tags.dataset.pretrained import EncoderTokenizer

BUCKETS = 2**24
WORD = re.compile(r"\w+")
PAIR, TITLE = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)  # odd, to mix the bits
FORMAT = Format("stagewise.tokens", 1)
MANIFEST = "manifest.json"


def hashed_terms(text: str, most_words: int) -> NDArray[np.uint32]:
    """Hash a text's terms. A first line that has others after it is the title."""
    title, _, body = text.casefold().partition("\n")
    words = WORD.findall(title)
    in_title = len(words) if body else 0
    words = (words + WORD.findall(body))[:most_words]
    own = np.fromiter(map(crc32, map(str.encode, words)), np.uint32, len(words))
    return np.concatenate([own, own[:-1] * PAIR + own[1:], own[:in_title] * TITLE]) >> 8


class TermTokenizer:
    """Numbers the terms that it knows from 1, and drops the others; 0 pads."""

    padding = 0

    def __init__(self, known: NDArray[np.integer], most_words: int) -> None:
        self.known, self.most_words = known.astype(np.uint32), most_words  # sorted
        self.size = len(known) + 1

    def __call__(self, text: str) -> NDArray[np.integer]:
        terms = np.sort(hashed_terms(text, self.most_words))
        places = np.searchsorted(self.known, terms)
        return places[self.known.take(places, mode="clip") == terms] + 1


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

    @cached_property
    def tokenizer(self) -> TermTokenizer | EncoderTokenizer:
        if self.encoder:
            return EncoderTokenizer(self.encoder)
        return TermTokenizer(np.array(self.terms), self.max_tokens)

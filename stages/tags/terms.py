"""A text as terms: its words, its pairs of words, and the words of its title once more.

Terms are hashed, so that counting them takes the same memory for any number of documents.
"""

import re
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

BUCKETS = 2**24
WORD = re.compile(r"\w+")
PAIR, TITLE = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)  # odd, to mix the bits


def hashed_terms(text: str, most_words: int) -> NDArray[np.uint32]:
    """A first line that has others after it is the title."""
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

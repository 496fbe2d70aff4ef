"""The terms of a text, by which the tagger and the table's text columns know it.

They are its words, their first letters, its pairs of words, and the words of its title once more.
A short text gives more: character n-grams, pairs with a word between, and its first and last word.
In a long one those would only crowd out the words.
Terms are hashed, so that counting them takes the same memory for any corpus.
"""

import re
from dataclasses import dataclass
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint32]

FIRST_NGRAM = 2**24  # the hashes of character n-grams start here, after those of words
BUCKETS = FIRST_NGRAM + 2**22
NGRAM_WEIGHT = 0.35  # beside a word, as each word has a dozen of them
SHORTEST_NGRAM, LONGEST_NGRAM = 3, 5
# Odd numbers, to mix the bits.
PAIR, TITLE, SKIP = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff"  # Thai, Chinese and the like
WORD = r"\w+"
WORD_OR_SIGN = rf"[{UNSPACED}]|[^\W_{UNSPACED}]+"
MARK = r"[^\w\s]"


@dataclass(frozen=True)
class Terms:
    max_words: int
    punctuation: bool
    prefix: int | None
    short_text: int = 0  # the most characters of one
    by_sign: bool = False  # whether a sign of a script without spaces is a word, and _ a space

    def hashed(self, text: str) -> Hashes:
        """Hash a text's terms. A first line that has others after it is the title."""
        text = text.casefold()
        title, _, body = text.partition("\n")
        words = self.words(title, self.punctuation)
        in_title = len(words) if body else 0
        words = (words + self.words(body, self.punctuation))[: self.max_words]
        single = _hashes(words)
        pairs = single[:-1] * PAIR + single[1:]
        terms = [single, pairs, single[:in_title] * TITLE, _hashes(self._prefixes(words))]
        if not 0 < len(text) <= self.short_text:
            return np.concatenate(terms) >> 8
        terms += [single[:-2] * SKIP + single[2:], single[:1] * SKIP, single[-1:] * SKIP * SKIP]
        return np.concatenate([np.concatenate(terms) >> 8, FIRST_NGRAM + (_ngrams(text) >> 10)])

    def words(self, text: str, with_marks: bool = False) -> list[str]:
        word = WORD_OR_SIGN if self.by_sign else WORD
        return re.findall(f"{word}|{MARK}" if with_marks else word, text)

    def _prefixes(self, words: list[str]) -> list[str]:
        if not self.prefix:
            return []
        return [f"{word[: self.prefix]}-" for word in words if len(word) >= self.prefix]


def _hashes(words: list[str]) -> Hashes:
    return np.fromiter(map(crc32, map(str.encode, words)), np.uint32, len(words))


def _ngrams(text: str) -> Hashes:
    """Hash the character n-grams of each word, with a space before and after it."""
    padded = f" {' '.join(text.split())} "
    codes = np.frombuffer(padded.encode("utf-32-le"), "<u4")
    hashes, in_one_word = codes[:-1] * PAIR + codes[1:], np.ones(len(codes) - 1, bool)
    ngrams = []
    for length in range(SHORTEST_NGRAM, LONGEST_NGRAM + 1):
        hashes = hashes[:-1] * PAIR + codes[length - 1 :]
        in_one_word = in_one_word[:-1] & (codes[length - 2 : -1] != ord(" "))
        ngrams.append(hashes[in_one_word] * SKIP)
    return np.concatenate(ngrams)


class TermTokenizer:
    """Numbers the terms that it knows from 1, and drops the others; 0 pads."""

    padding = 0

    def __init__(self, known: list[int], terms: Terms) -> None:
        self.known = np.array(known, np.uint32)  # hashes, sorted
        self.terms = terms
        self.size = len(known) + 1

    def __call__(self, text: str) -> NDArray[np.integer]:
        numbers = self._numbers(np.sort(self.terms.hashed(text)))
        return numbers[numbers > 0]

    def counted(self, tokens: NDArray[np.integer]) -> tuple[NDArray[np.integer], ...]:
        """Give a text's distinct tokens, and how often it has each."""
        return np.unique(tokens, return_counts=True)

    def number(self, word: str) -> int:
        """Give the number of a whole word, or 0, which no text has, if it is unknown."""
        return int(self._numbers(self.terms.hashed(word))[0])

    def rarities(self, documents: int, counts: list[int]) -> NDArray[np.float32]:
        """Weigh each token by its inverse document frequency, and a character n-gram less."""
        rarities = 1 + np.log(documents / np.array([documents, *counts]))
        rarities[1:][self.known >= FIRST_NGRAM] *= NGRAM_WEIGHT
        return rarities.astype(np.float32)

    def _numbers(self, terms: Hashes) -> NDArray[np.integer]:
        places = np.searchsorted(self.known, terms)
        return np.where(self.known.take(places, mode="clip") == terms, places + 1, 0)

"""Texts that differ in a few words, found by MinHash and confirmed by their pairs of words."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from unicodedata import normalize
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from stagewise.core.splits import id_hash

SHARED_PAIRS, SHARED_WORDS = 0.4, 2 / 3  # of those that either text has
FEWEST_PAIRS = 7  # as in a shorter text, one word can be all that it says
COMMON, FEWEST_COMMON = 0.1, 30  # of the texts: a pair that is in more belongs to a template
LONG = 20  # pairs; if such a text is little but a template, it is one of very many copies
BANDS, ROWS = 32, 3  # two texts that share half their pairs meet in a band in 99% of cases
MIXERS = np.random.default_rng(0).integers(2**62, size=BANDS * ROWS, dtype=np.uint64) * 2 + 1
MARKS_TO_SPACES = bytes(byte if chr(byte).isalnum() or byte > 127 else 32 for byte in range(256))
UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u9fff]")  # scripts in which each sign counts as a word

Hashes = NDArray[np.uint64]


class MinHash:
    """Compares texts by their shingles: the pairs of words that are not common in `sample`."""

    def __init__(self, sample: Sequence[str]) -> None:
        by_text = [np.unique(_word_pairs(text)) for text in sample]
        pairs, counts = np.unique(np.concatenate(by_text), return_counts=True)
        common = pairs[counts > max(COMMON * len(sample), FEWEST_COMMON)]
        self.common = np.insert(common, 0, 0)  # sorted, and never empty

    def shingles(self, text: str) -> Hashes:
        """Give the pairs to compare. A short text has one hash instead, of all its words."""
        pairs = _word_pairs(text)
        rare = pairs[self.common.take(self.common.searchsorted(pairs), mode="clip") != pairs]
        if len(rare) >= FEWEST_PAIRS:
            return rare
        if len(pairs) >= LONG:
            return pairs
        return np.array([pairs.sum() or id_hash(text)], np.uint64)

    def bands(self, texts: Sequence[str]) -> NDArray[np.uint32]:
        """Hash each text's signature, as [band, text]."""
        by_text = [self.shingles(text) for text in texts]
        shingles = np.concatenate(by_text)
        starts = np.cumsum([0, *map(len, by_text[:-1])])
        bands = np.zeros((BANDS, len(texts)), np.uint64)
        for number, mixer in enumerate(MIXERS):
            bands[number // ROWS] += np.minimum.reduceat(shingles * mixer, starts)
        return (bands >> 16).astype(np.uint32)

    def near_copy_test(self, text_of: Callable[[int], str]) -> Callable[[int, int], bool]:
        """Make the test of whether two texts, given by their numbers, are near copies."""

        @lru_cache(2**12)
        def shingles_and_words(number: int) -> tuple[set[int], set[bytes]]:
            text = text_of(number)
            return set(self.shingles(text).tolist()), set(_words(text))

        def are_near(one: int, other: int) -> bool:
            shingles, words = shingles_and_words(one)
            other_shingles, other_words = shingles_and_words(other)
            return (
                _jaccard(shingles, other_shingles) >= SHARED_PAIRS
                and _jaccard(words, other_words) >= SHARED_WORDS
            )

        return are_near


def candidate_pairs(
    batches: Iterable[NDArray[np.uint32]], scratch: Path
) -> Iterator[tuple[int, int]]:
    """Pair the texts that agree in a band. The bands wait on disk, so that one is in memory."""
    with ExitStack() as stack:
        files = [stack.enter_context(TemporaryFile(dir=scratch)) for _ in range(BANDS)]
        for bands in batches:
            for file, band in zip(files, bands, strict=True):
                file.write(band.tobytes())
        for file in files:
            file.seek(0)
            keys = np.frombuffer(file.read(), np.uint32)
            order = keys.argsort(kind="stable")
            agree = keys[order[1:]] == keys[order[:-1]]
            yield from zip(order[:-1][agree].tolist(), order[1:][agree].tolist(), strict=True)


def _words(text: str) -> list[bytes]:
    """Split a text into words, without their case and punctuation."""
    if not text.isascii():
        text = UNSPACED.sub(r" \g<0> ", normalize("NFKC", text))
    return text.casefold().encode(errors="replace").translate(MARKS_TO_SPACES).split()


def _word_pairs(text: str) -> Hashes:
    """Hash each two words in a row."""
    words = _words(text)
    hashes = np.fromiter(map(crc32, words), np.uint64, len(words))
    pairs = (hashes[:-1] << 32 | hashes[1:]) * MIXERS[0]
    return pairs ^ pairs >> 32


def _jaccard(first: Set[object], second: Set[object]) -> float:
    return len(first & second) / max(len(first | second), 1)

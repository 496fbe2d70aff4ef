"""Texts that differ in a few words, found by MinHash and confirmed by their pairs of words."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
SHARED = 0.5  # of the pairs that either text has
FEWEST_PAIRS = 7  # as in a shorter text, one word can be all that it says
COMMON, FEWEST_COMMON = 0.05, 30  # of the texts: a pair that is in more belongs to a template
BANDS, ROWS = 24, 3  # two texts that share half their pairs meet in a band in 96% of cases
MIXERS = np.random.default_rng(0).integers(2**62, size=BANDS * ROWS, dtype=np.uint64) * 2 + 1
MARKS = bytes(byte if chr(byte).isalnum() or byte > 127 else 32 for byte in range(256))
UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u9fff]")  # scripts in which each sign counts as a word


def word_pairs(text: str) -> Hashes:
    """Hash each two words in a row, whatever their case and punctuation."""
    text = text if text.isascii() else UNSPACED.sub(r" \g<0> ", text)
    words = text.casefold().encode(errors="replace").translate(MARKS).split()
    hashes = np.fromiter(map(crc32, words), np.uint64, len(words))
    pairs = (hashes[:-1] << 32 | hashes[1:]) * MIXERS[0]
    return pairs ^ pairs >> 32


class NearCopies:
    """Compares texts by the pairs of words that are not common in `sample`."""

    def __init__(self, sample: Sequence[str]) -> None:
        each = [np.unique(word_pairs(text)) for text in sample]
        pairs, counts = np.unique(np.concatenate(each), return_counts=True)
        self.common = pairs[counts > max(COMMON * len(sample), FEWEST_COMMON)]

    def bands(self, texts: Sequence[str]) -> NDArray[np.uint32]:
        """Hash each text's signature as [band, text]. A text that is too short has zeros."""
        each = [word_pairs(text) for text in texts]
        pairs, owners = np.concatenate(each), np.repeat(range(len(each)), list(map(len, each)))
        is_rare = ~np.isin(pairs, self.common)
        is_long = np.bincount(owners[is_rare], minlength=len(texts)) >= FEWEST_PAIRS
        pairs, owners = (values[is_rare & is_long[owners]] for values in (pairs, owners))
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        bands = np.zeros((BANDS, len(texts)), np.uint64)
        for number, mixer in enumerate(MIXERS if len(starts) else ()):
            bands[number // ROWS, is_long] += np.minimum.reduceat(pairs * mixer, starts)
        return (bands >> 16).astype(np.uint32)

    def confirmed(
        self,
        candidates: Iterable[tuple[int, int]],
        text_of: Callable[[int], str],
        sets: NDArray[np.intp],
    ) -> NDArray[np.intp]:
        """Join the `sets` of those candidates that are near copies. A set is its first text."""
        common = frozenset(self.common.tolist())

        @lru_cache(2**12)
        def pairs_of(number: int) -> frozenset[int]:
            return frozenset(word_pairs(text_of(number)).tolist()) - common

        def first_of(number: int) -> int:
            while sets[number] != number:
                sets[number] = sets[sets[number]]
                number = sets[number]
            return number

        for one, other in candidates:
            earlier, later = sorted([first_of(one), first_of(other)])
            if earlier != later:
                ours, theirs = pairs_of(one), pairs_of(other)
                if len(ours & theirs) >= SHARED * len(ours | theirs):
                    sets[later] = earlier
        while (sets != sets[sets]).any():
            sets = sets[sets]
        return sets


def candidates(bands: Iterable[NDArray[np.uint32]], scratch: Path) -> Iterator[tuple[int, int]]:
    """Pair the texts that agree in a band. The bands wait on disk, so that one is in memory."""
    with ExitStack() as stack:
        files = [stack.enter_context(TemporaryFile(dir=scratch)) for _ in range(BANDS)]
        for batch in bands:
            for file, band in zip(files, batch, strict=True):
                file.write(band.tobytes())
        for file in files:
            file.seek(0)
            keys = np.frombuffer(file.read(), np.uint32)
            order = keys.argsort(kind="stable")
            agree = (keys[order[1:]] == keys[order[:-1]]) & (keys[order[1:]] != 0)
            yield from zip(order[:-1][agree].tolist(), order[1:][agree].tolist(), strict=True)

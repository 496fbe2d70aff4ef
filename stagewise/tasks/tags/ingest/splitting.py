"""Moving the written documents to their splits, with copies and near copies on one side."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO
from unicodedata import normalize
from zlib import crc32

import msgspec
import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError
from stagewise.core.folds import current_fold
from stagewise.core.parallel import ordered_map
from stagewise.core.splits import (
    MANY_UNITS,
    SPLITS,
    TEST,
    TEST_UNITS,
    TRAIN,
    VALID,
    Samples,
    Sides,
    Twins,
    id_hash,
    left_out,
    split_samples,
)
from stagewise.tasks.tags.corpus import split_path
from stagewise.tasks.tags.ingest.settings import Convert

BATCH_BYTES = 2**18

# For near copies:
SAMPLED = 2000  # texts, to find a template's words
SHARED_PAIRS, SHARED_WORDS = 0.4, 2 / 3  # of those that either text has
FEWEST_PAIRS = 7  # as in a shorter text, one word can be all that it says
COMMON, FEWEST_COMMON = 0.1, 30  # of the texts: a pair that is in more belongs to a template
LONG = 20  # pairs; if such a text is little but a template, it is one of very many copies
BANDS, ROWS = 32, 3  # two texts that share half their pairs meet in a band in 99% of cases
MIXERS = np.random.default_rng(0).integers(2**62, size=BANDS * ROWS, dtype=np.uint64) * 2 + 1
MARKS_TO_SPACES = bytes(byte if chr(byte).isalnum() or byte > 127 else 32 for byte in range(256))
UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u9fff]")  # scripts in which each sign counts as a word

Hashes = NDArray[np.uint64]
TwinSets = NDArray[np.intp]  # for each document, the number of the first of its twins


class DocumentHashes:
    """The hashes of the texts and ids in each split's file, at eight bytes each."""

    def __init__(self) -> None:
        self.texts = {split: array("Q") for split in SPLITS}
        self.ids = {split: array("Q") for split in SPLITS}


class SplitFiles:
    """The documents of the three files, numbered through."""

    def __init__(self, files: Sequence[BinaryIO], given: Sides) -> None:
        self.files, self.given = files, given
        lengths_by_file = [np.fromiter(map(len, file), np.int64) for file in files]
        self.offsets = np.concatenate([lengths.cumsum() - lengths for lengths in lengths_by_file])

    def batches(self) -> Iterator[list[bytes]]:
        for file in self.files:
            file.seek(0)
            while lines := file.readlines(BATCH_BYTES):
                yield lines

    def years(self) -> NDArray[np.intp]:
        lines = chain.from_iterable(self.batches())
        return np.array([msgspec.json.decode(line)["year"] for line in lines])

    def text(self, number: int) -> str:
        file = self.files[self.given[number]]
        file.seek(self.offsets[number])
        return _text(file.readline())


def split_documents(folder: Path, hashes: DocumentHashes, settings: Convert) -> tuple[Twins, str]:
    """Rewrite the three files, which hold what the user's own split gave each, and sum them up."""
    sizes = [len(hashes.texts[split]) for split in SPLITS]
    if not sum(sizes):
        raise UserError(f"{settings.source}: a split is empty, as no document is left")
    given = np.repeat([TRAIN, VALID, TEST], sizes).astype(np.int8)
    texts = np.concatenate([hashes.texts[split] for split in SPLITS])
    ids = np.concatenate([hashes.ids[split] for split in SPLITS])

    with ExitStack() as stack:
        streams = [stack.enter_context(split_path(split, folder).open("rb")) for split in SPLITS]
        files = SplitFiles(streams, given)
        twins = _first_alike(texts)
        if settings.near_twins:
            twins = _join_near_copies(twins, files, folder)
        twins = _join_parts(twins, ids, given)

        names = texts if settings.split == "text" else ids
        valid = 0 if VALID in given or settings.split == "year" else settings.valid
        test = 0 if TEST in given or settings.split == "year" else settings.test
        samples = Samples(given, names=names, twins=twins)
        if fold := current_fold():
            years = files.years() if settings.split == "year" else None
            sides = fold.split(replace(samples, time=years), settings.valid, many=0)
        else:
            sides = split_samples(samples, valid, test, many=0)
        summary = _summary(sides)
        if not all(side in sides for side in (TRAIN, VALID, TEST)):
            remedy = ""
            if not np.array_equal(texts[twins], texts):
                remedy = "; if like texts are no copies, set convert.near_twins: false"
            raise UserError(f"{settings.source}: a split is empty: it gives {summary}{remedy}")
        _rewrite(folder, files, sides, names, twins)

    has_twin_in_train = np.isin(twins, twins[sides == TRAIN])
    shares = [float(has_twin_in_train[sides == side].mean()) for side in (VALID, TEST)]
    return Twins(valid=shares[0], test=shares[1]), summary


def _summary(sides: Sides) -> str:
    sizes = ", ".join(f"{(sides == side).sum():,} {split}" for side, split in enumerate(SPLITS))
    return f"{(sides <= TEST).sum():,} documents ({sizes}){left_out(sides, 'document')}"


def _text(line: bytes) -> str:
    return msgspec.json.decode(line)["text"]


def _first_alike(hashes: Hashes) -> TwinSets:
    _, firsts, codes = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[codes]


def _join_near_copies(twins: TwinSets, files: SplitFiles, scratch: Path) -> TwinSets:
    distinct = np.unique(twins)
    stride = len(distinct) // SAMPLED + 1
    minhash = MinHash([files.text(number) for number in distinct[::stride]])
    bands = ordered_map(lambda lines: minhash.bands(list(map(_text, lines))), files.batches())
    return _union(twins, _candidate_pairs(bands, scratch), minhash.near_copy_test(files.text))


def _join_parts(twins: TwinSets, ids: Hashes, given: Sides) -> TwinSets:
    """Join the texts that share an id in one given split, as they may be parts of one document."""
    firsts = _first_alike(ids + given.astype(np.uint64))
    later = np.flatnonzero(firsts != np.arange(len(ids)))
    if len(ids) - len(later) < MANY_UNITS:  # so few ids name kinds, and not documents
        return twins
    return _union(twins, zip(later, firsts[later], strict=True))


def _union(
    sets: TwinSets,
    pairs: Iterable[tuple[int, int]],
    belong_together: Callable[[int, int], bool] | None = None,
) -> TwinSets:
    """Join the sets of each pair, or of those that `belong_together`, by union-find."""

    def find(number: int) -> int:
        while sets[number] != number:
            sets[number] = sets[sets[number]]
            number = sets[number]
        return number

    for one, other in pairs:
        earlier, later = sorted([find(one), find(other)])
        if earlier != later and (belong_together is None or belong_together(one, other)):
            sets[later] = earlier
    while (sets != sets[sets]).any():
        sets = sets[sets]
    return sets


def _rewrite(folder: Path, files: SplitFiles, sides: Sides, names: Hashes, twins: TwinSets) -> None:
    """Write each document to its side. In the test, twins get the `unit` of the first of them."""
    paths = [split_path(split, folder) for split in SPLITS]
    follows_a_twin = (sides == TEST) & (names[twins] != names)
    with ExitStack() as stack:
        drafts = [stack.enter_context(path.with_suffix(".split").open("wb")) for path in paths]
        for number, line in enumerate(chain.from_iterable(files.batches())):
            if follows_a_twin[number]:
                unit = int(names[twins[number]]) % TEST_UNITS
                line = msgspec.json.encode(msgspec.json.decode(line) | {"unit": unit}) + b"\n"
            if sides[number] <= TEST:
                drafts[sides[number]].write(line)
    for path in paths:
        path.with_suffix(".split").replace(path)


class MinHash:
    """Finds texts that differ in a few words, by shingles: word pairs not common in `sample`."""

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


def _candidate_pairs(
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
    words = _words(text)
    hashes = np.fromiter(map(crc32, words), np.uint64, len(words))
    pairs = (hashes[:-1] << 32 | hashes[1:]) * MIXERS[0]
    return pairs ^ pairs >> 32


def _jaccard(first: Set[object], second: Set[object]) -> float:
    return len(first & second) / max(len(first | second), 1)

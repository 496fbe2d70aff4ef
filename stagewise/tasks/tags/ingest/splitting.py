"""Texts that differ in a few words, found by MinHash and confirmed by their pairs of words."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack
from functools import lru_cache, partial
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
    Split,
    Twins,
    id_hash,
    left_out,
    split_samples,
)
from stagewise.tasks.tags.corpus import documents_of
from stagewise.tasks.tags.ingest.settings import Convert

Hashes = NDArray[np.uint64]
SHARED_PAIRS, SHARED_WORDS = 0.4, 2 / 3  # of those that either text has
FEWEST_PAIRS = 7  # as in a shorter text, one word can be all that it says
COMMON, FEWEST_COMMON = 0.1, 30  # of the texts: a pair that is in more belongs to a template
LONG = 20  # pairs; if such a text is little but a template, it is one of very many copies
BANDS, ROWS = 32, 3  # two texts that share half their pairs meet in a band in 99% of cases
MIXERS = np.random.default_rng(0).integers(2**62, size=BANDS * ROWS, dtype=np.uint64) * 2 + 1
MARKS = bytes(byte if chr(byte).isalnum() or byte > 127 else 32 for byte in range(256))
UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u9fff]")  # scripts in which each sign counts as a word


def words_of(text: str) -> list[bytes]:
    """Split a text into words, without their case and punctuation."""
    text = text if text.isascii() else UNSPACED.sub(r" \g<0> ", normalize("NFKC", text))
    return text.casefold().encode(errors="replace").translate(MARKS).split()


def word_pairs(text: str) -> Hashes:
    """Hash each two words in a row."""
    words = words_of(text)
    hashes = np.fromiter(map(crc32, words), np.uint64, len(words))
    pairs = (hashes[:-1] << 32 | hashes[1:]) * MIXERS[0]
    return pairs ^ pairs >> 32


class NearCopies:
    """Compares texts by the pairs of words that are not common in `sample`."""

    def __init__(self, sample: Sequence[str]) -> None:
        each = [np.unique(word_pairs(text)) for text in sample]
        pairs, counts = np.unique(np.concatenate(each), return_counts=True)
        common = pairs[counts > max(COMMON * len(sample), FEWEST_COMMON)]
        self.common = np.insert(common, 0, 0)  # sorted, and never empty

    def telling(self, text: str) -> Hashes:
        """Give the pairs to compare. A short text has one hash instead, of all its words."""
        pairs = word_pairs(text)
        rare = pairs[self.common.take(self.common.searchsorted(pairs), mode="clip") != pairs]
        if len(rare) >= FEWEST_PAIRS:
            return rare
        return pairs if len(pairs) >= LONG else np.array([pairs.sum() or id_hash(text)], np.uint64)

    def bands(self, texts: Sequence[str]) -> NDArray[np.uint32]:
        """Hash each text's signature, as [band, text]."""
        each = list(map(self.telling, texts))
        pairs, starts = np.concatenate(each), np.cumsum([0, *map(len, each[:-1])])
        bands = np.zeros((BANDS, len(texts)), np.uint64)
        for number, mixer in enumerate(MIXERS):
            bands[number // ROWS] += np.minimum.reduceat(pairs * mixer, starts)
        return (bands >> 16).astype(np.uint32)

    def comparing(self, text_of: Callable[[int], str]) -> Callable[[int, int], bool]:
        """Make the test of whether two texts, given by their numbers, are near copies."""

        @lru_cache(2**12)
        def parts_of(number: int) -> tuple[set[int], set[bytes]]:
            text = text_of(number)
            return set(self.telling(text).tolist()), set(words_of(text))

        def are_near(one: int, other: int) -> bool:
            ours, theirs = parts_of(one), parts_of(other)
            pairs, words = _shared(ours[0], theirs[0]), _shared(ours[1], theirs[1])
            return pairs >= SHARED_PAIRS and words >= SHARED_WORDS

        return are_near


def _shared(ours: Set[object], theirs: Set[object]) -> float:
    return len(ours & theirs) / max(len(ours | theirs), 1)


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
            agree = keys[order[1:]] == keys[order[:-1]]
            yield from zip(order[:-1][agree].tolist(), order[1:][agree].tolist(), strict=True)


HashesBySplit = Mapping[Split, Sequence[int]]  # of the documents in each split's file
BATCH_BYTES = 2**18
SAMPLED = 2000  # texts, to find a template's words


class Written:
    """The documents of the three files, numbered through."""

    def __init__(self, files: Sequence[BinaryIO], given: Sides) -> None:
        self.files, self.given = files, given
        sizes = [np.fromiter(map(len, file), np.int64) for file in files]
        self.starts = np.concatenate([size.cumsum() - size for size in sizes])

    def batches(self) -> Iterator[list[bytes]]:
        for file in self.files:
            file.seek(0)
            yield from iter(partial(file.readlines, BATCH_BYTES), [])

    def text(self, number: int) -> str:
        file = self.files[self.given[number]]
        file.seek(self.starts[number])
        return _text(file.readline())


def split_documents(
    folder: Path, texts: HashesBySplit, ids: HashesBySplit, settings: Convert
) -> tuple[Twins, str]:
    """Rewrite the three files, which hold what the user's own split gave each, and sum them up."""
    given = np.repeat([TRAIN, VALID, TEST], [len(texts[split]) for split in SPLITS]).astype(np.int8)
    of_text, of_id = (np.concatenate([by[split] for split in SPLITS]) for by in (texts, ids))
    if not len(given):
        raise UserError(f"{settings.source}: a split is empty, as no document is left")
    with ExitStack() as stack:
        files = [stack.enter_context(documents_of(split, folder).open("rb")) for split in SPLITS]
        written = Written(files, given)
        _, firsts, codes = np.unique(of_text, return_index=True, return_inverse=True)
        twins = firsts[codes]
        if settings.near_twins:
            twins = _with_near_copies(written, twins, folder)
        twins = _with_parts(twins, of_id, given)
        names = of_text if settings.split == "text" else of_id
        valid = 0 if VALID in given or settings.split == "year" else settings.valid
        test = 0 if TEST in given or settings.split == "year" else settings.test
        sides = split_samples(Samples(given, names=names, twins=twins), valid, test, many=0)
        sizes = ", ".join(f"{(sides == side).sum():,} {name}" for side, name in enumerate(SPLITS))
        summary = f"{(sides <= TEST).sum():,} documents ({sizes}){left_out(sides, 'document')}"
        if not {TRAIN, VALID, TEST} <= set(np.unique(sides).tolist()):
            are_joined = not np.array_equal(of_text[twins], of_text)
            remedy = "; if like texts are no copies, set convert.near_twins: false" * are_joined
            raise UserError(f"{settings.source}: a split is empty: it gives {summary}{remedy}")
        _rewrite(written, sides, names, twins, folder)
    trained = twins[sides == TRAIN]
    shares = (float(np.isin(twins[sides == side], trained).mean()) for side in (VALID, TEST))
    return Twins(next(shares), next(shares)), summary


def _text(line: bytes) -> str:
    return str(msgspec.json.decode(line)["text"])


def _with_near_copies(written: Written, twins: NDArray[np.intp], folder: Path) -> NDArray[np.intp]:
    distinct = np.unique(twins)
    near = NearCopies(
        [written.text(number) for number in distinct[:: len(distinct) // SAMPLED + 1]]
    )
    bands = ordered_map(lambda lines: near.bands(list(map(_text, lines))), written.batches())
    return _joined(twins, candidates(bands, folder), near.comparing(written.text))


def _with_parts(twins: NDArray[np.intp], ids: NDArray[np.uint64], given: Sides) -> NDArray[np.intp]:
    """Join the texts that share an id in one given split, as they may be parts of one document."""
    _, firsts, codes = np.unique(ids + given.astype(np.uint64), True, return_inverse=True)
    if not MANY_UNITS <= len(firsts) < len(ids):  # so few ids name kinds, and not documents
        return twins
    later = np.flatnonzero(firsts[codes] != np.arange(len(ids)))
    return _joined(twins, zip(later, firsts[codes[later]], strict=True))


def _joined(
    sets: NDArray[np.intp],
    pairs: Iterable[tuple[int, int]],
    belong_together: Callable[[int, int], bool] | None = None,
) -> NDArray[np.intp]:
    """Join the sets of each pair, or of those that `belong_together`. A set is its first text."""

    def first_of(number: int) -> int:
        while sets[number] != number:
            sets[number] = sets[sets[number]]
            number = sets[number]
        return number

    for one, other in pairs:
        earlier, later = sorted([first_of(one), first_of(other)])
        if earlier != later and (belong_together is None or belong_together(one, other)):
            sets[later] = earlier
    while (sets != sets[sets]).any():
        sets = sets[sets]
    return sets


def _rewrite(
    written: Written, sides: Sides, names: NDArray[np.uint64], twins: NDArray[np.intp], folder: Path
) -> None:
    """Twins count as one sample of the test, so each is given the `unit` of the first."""
    paths = [documents_of(split, folder) for split in SPLITS]
    follows = (sides == TEST) & (names[twins] != names)
    with ExitStack() as stack:
        drafts = [stack.enter_context(path.with_suffix(".split").open("wb")) for path in paths]
        for number, line in enumerate(chain.from_iterable(written.batches())):
            if follows[number]:
                unit = int(names[twins[number]]) % TEST_UNITS
                line = msgspec.json.encode(json.loads(line) | {"unit": unit}) + b"\n"
            if sides[number] <= TEST:
                drafts[sides[number]].write(line)
    for path in paths:
        path.with_suffix(".split").replace(path)

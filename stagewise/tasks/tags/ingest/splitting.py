"""Moving the written documents to their splits, with copies and near copies on one side."""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import BinaryIO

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
    Twins,
    left_out,
    split_samples,
)
from stagewise.tasks.tags.corpus import split_path
from stagewise.tasks.tags.ingest.near_copies import Hashes, MinHash, candidate_pairs
from stagewise.tasks.tags.ingest.settings import Convert

BATCH_BYTES = 2**18
SAMPLED = 2000  # texts, to find a template's words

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
        sides = split_samples(Samples(given, names=names, twins=twins), valid, test, many=0)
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
    return str(msgspec.json.decode(line)["text"])


def _first_alike(hashes: Hashes) -> TwinSets:
    _, firsts, codes = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[codes]


def _join_near_copies(twins: TwinSets, files: SplitFiles, scratch: Path) -> TwinSets:
    distinct = np.unique(twins)
    stride = len(distinct) // SAMPLED + 1
    minhash = MinHash([files.text(number) for number in distinct[::stride]])
    bands = ordered_map(lambda lines: minhash.bands(list(map(_text, lines))), files.batches())
    return _union(twins, candidate_pairs(bands, scratch), minhash.near_copy_test(files.text))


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
                line = msgspec.json.encode(json.loads(line) | {"unit": unit}) + b"\n"
            if sides[number] <= TEST:
                drafts[sides[number]].write(line)
    for path in paths:
        path.with_suffix(".split").replace(path)

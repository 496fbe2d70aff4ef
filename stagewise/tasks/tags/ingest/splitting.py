"""Moving the written documents to their splits, with copies and near copies on one side."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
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
    Split,
    Twins,
    left_out,
    split_samples,
)
from stagewise.tasks.tags.corpus.paths import documents_of
from stagewise.tasks.tags.ingest.near_copies import NearCopies, candidates
from stagewise.tasks.tags.ingest.source import Convert

Hashes = Mapping[Split, Sequence[int]]  # of the documents in each split's file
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
    folder: Path, texts: Hashes, ids: Hashes, settings: Convert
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

"""Two ways for a score to flatter: rows that are there twice, and a column that is the answer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stages.console import listed, warn
from stages.engine.splits import Twins
from stages.table.dataset.rows import Rows, input_places

MIXER = np.uint64(0x9E3779B97F4A7C15)
GIVEN_AWAY = 0.95  # of the error of guessing, that one column removes
FEWEST_ERRORS = 8  # that guessing must make, or a column could be right by luck
MOST_CELLS = 4_000_000  # to read of a split


@dataclass(frozen=True)
class Repeats:
    groups: NDArray[np.int64]  # a number for each row, which those with the same inputs share
    by_chance: bool  # whether independent columns would repeat nearly as many

    def twins(self, train: NDArray[np.bool_], *held_out: NDArray[np.bool_]) -> Twins:
        has_twin = self.in_train(train)
        valid, test = (float(has_twin[rows].mean()) for rows in held_out)
        return Twins(valid, test, self.by_chance and bool(valid or test))

    def in_train(self, train: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.isin(self.groups, self.groups[train])


def find_repeats(columns: Iterable[NDArray[Any]], rows: int) -> Repeats:
    """Group the rows by their values, and compare with columns that are shuffled one by one."""
    rng, (real, shuffled) = np.random.default_rng(0), np.zeros((2, rows), np.uint64)
    for values in columns:
        if not _numbers_the_rows(values):
            codes = pd.factorize(values)[0].astype(np.uint64)
            real = pd.util.hash_array(real * MIXER + codes)
            shuffled = pd.util.hash_array(shuffled * MIXER + rng.permutation(codes))
    found, expected = (int(pd.Series(it).duplicated(keep=False).sum()) for it in (real, shuffled))
    # Far more is three times as many, or another quarter of the rows, and well beyond the noise.
    far_more = min(3 * expected, expected + rows / 4) + 4 * expected**0.5
    return Repeats(pd.factorize(real)[0], by_chance=found <= far_more)


def _numbers_the_rows(values: NDArray[Any]) -> bool:
    """Tell a serial number, which is an id wherever it starts and whatever it is called."""
    if values.dtype != float or not np.ptp(values) < 1.1 * len(values) or (values % 1).any():
        return False
    return len(pd.unique(values)) == len(values)


def warn_of_giveaways(folder: Path, manifest: Mapping[str, Any], fresh: NDArray[np.bool_]) -> None:
    """Answer valid's `fresh` rows by the nearest rows of train in one input, for each input."""
    train, valid = Rows(folder, "train"), Rows(folder, "valid")
    most, target = MOST_CELLS // train.width + 1, manifest["target"]
    known = train.sample_of(most)
    asked = valid.read(np.flatnonzero(fresh)[:: len(valid) // most + 1].tolist())
    answers, true = known[:, -2].astype(float), asked[:, -2].astype(float)
    if "classes" in target:
        shares = np.bincount(answers.astype(int), minlength=len(target["classes"])) / len(known)
        guessing = (1 - shares[true.astype(int)]).sum()
    else:  # by rank, so that a few large values do not decide
        answers, true = (np.sort(answers).searchsorted(it) / len(known) for it in (answers, true))
        guessing = (answers.var() + (true - answers.mean()) ** 2).sum()
    if (guessing if "classes" in target else len(true)) < FEWEST_ERRORS:
        return

    def errors(place: int) -> float:
        order = np.lexsort((answers, known[:, place]))
        values, starts, sizes = np.unique(known[order, place], True, return_counts=True)
        medians = answers[order[starts + sizes // 2]]  # which is the majority, if there is one
        said = medians[((values[1:] + values[:-1]) / 2).searchsorted(asked[:, place])]
        return (said != true).sum() if "classes" in target else ((said - true) ** 2).sum()

    telling = [
        name
        for name, places in input_places(manifest).items()
        if min(map(errors, places)) <= (1 - GIVEN_AWAY) * guessing
    ]
    if telling:
        warn(
            f"{listed(telling, 8)} alone {'each gives' if telling[1:] else 'gives'} "
            f"{target['name']} away. If that is known only once the answer is, make it "
            "`ignored` in convert.types"
        )

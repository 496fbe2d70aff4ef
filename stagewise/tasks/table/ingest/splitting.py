"""What the splitter needs to know of each row, and the unit that a row of the test is in."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.console import UserError, counted
from stagewise.core.splits import (
    SPLITS,
    TEST,
    TEST_UNITS,
    TRAIN,
    VALID,
    Samples,
    Sides,
    hashes,
    left_out,
    split_samples,
)
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.own_split import given_sides
from stagewise.tasks.table.ingest.twins import Repeats, repeats_of

Codes = NDArray[np.int64]


@dataclass(frozen=True)
class RowSplit:
    samples: Samples
    sides: Sides
    repeats: Repeats
    how: str

    @property
    def units(self) -> Codes:
        """Number the independent parts of the test: sets of groups, or blocks of time, or any."""
        samples, tested = self.samples, self.sides == TEST
        if samples.group is not None:
            return np.unique(samples.group[tested]).searchsorted(samples.group) % TEST_UNITS
        if samples.time is not None and TEST not in samples.given:
            times = np.unique(samples.time[tested])
            return times.searchsorted(samples.time) * TEST_UNITS // len(times)
        return (np.arange(len(tested)) if samples.twins is None else samples.twins) % TEST_UNITS


def split_rows(columns: Columns) -> RowSplit:
    settings, target = columns.settings, columns.values(columns.target)
    given, source = given_sides(columns)
    ways, group, time = [source] if source else [], None, None
    if settings.group:
        group = group_hashes(columns, name := columns.found[settings.group])
        ways.append(f"by {name}")
    if settings.time:
        time = _times(columns, name := columns.found[settings.time])
        undated = int(np.isnan(time).sum())
        ways.append(f"in order of {name}" + f" ({undated:,} without one train)" * bool(undated))
    repeats = repeats_of(columns, group)
    samples = Samples(
        given,
        strata=target.to_numpy() if target.dtype == float else target.factorize()[0],
        twins=repeats.sets if settings.group_twins and not repeats.by_chance else None,
        group=group,
        time=time,
    )
    # By time, the latest rows of train are then for whichever side the user did not give.
    valid = 0 if time is not None and VALID in given else settings.valid
    test = 0 if time is not None and TEST in given else settings.test
    sides = split_samples(samples, valid, test, seed=settings.seed)
    how = f"split {' and '.join(ways) or 'at random'}"
    for side in (side for side in (TRAIN, VALID, TEST) if side not in sides):
        rows = counted(len(sides), "row")
        raise UserError(
            f"{columns.table.path}: of {rows}, {how}, {SPLITS[side]} gets none"
            + left_out(sides, "row")
        )
    return RowSplit(samples, sides, repeats, how)


def group_hashes(columns: Columns, name: str) -> NDArray[np.uint64]:
    """Hash each row's group. A row without one is a group by itself."""
    values = columns.values(name, "category")
    codes, names = values.mask(values == "", " " + values.index.astype(str)).factorize()
    return hashes(names)[codes]


def _times(columns: Columns, name: str) -> NDArray[np.float64]:
    if columns.kinds[name] not in ("number", "date"):
        raise UserError(
            f"{columns.table.path}: {name} (convert.time) must be a date or a number; say which "
            "in convert.types"
        )
    return columns.values(name).to_numpy()


def undersampled(classes: Codes, ratio: float, seed: int) -> NDArray[np.bool_]:
    """Mark the rows to keep, so that no class has more than `ratio` times the rarest."""
    keys = pd.Series(np.random.default_rng([seed, 1]).random(len(classes))).groupby(classes)
    return (keys.rank(method="first") <= ratio * keys.size().min()).to_numpy()

"""Which pictures are for training, validation and testing."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import compress
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import Field

from stagewise.core.console import UserError, listed, note
from stagewise.core.splits import (
    SPLIT_NAMES,
    SPLITS,
    TEST,
    TRAIN,
    VALID,
    Samples,
    Shares,
    Sides,
    hashes,
    left_out,
    split_samples,
)


class Splitting(Shares):
    share_keys = "valid_share", "test_share"

    split: Literal["auto", "pictures", "blocks"] = Field(
        "auto", description="With auto: by folders such as test/, in blocks for slices, or singly."
    )
    group: re.Pattern[str] | None = Field(
        None, description=r"The part of a name that pictures of one split share, as in patient\d+."
    )
    valid_share: float = Field(0.15, gt=0, lt=1, description="Share of the data for validation.")
    test_share: float = Field(0.2, gt=0, lt=1, description="Share of the data for testing.")
    valid: list[str] = Field([], description="Names for validation, such as [tile_7, day2/*].")
    test: list[str] = Field([], description="Names for the test. The rest are for training.")


@dataclass(frozen=True)
class PictureSplit:
    sides: Sides
    units: list[str]  # a name that pictures share unless they are independent
    how: str


def split_pictures(
    names: list[str],
    twins: NDArray[np.intp],
    has_foreground: NDArray[np.bool_],
    slices: bool,
    settings: Splitting,
) -> PictureSplit:
    """Tell the splitter what is known of the pictures. `twins` has each one's first twin."""
    given = np.array([SPLITS.index(split) for split in _stated(names, settings)], np.int8)
    folders = [name.rpartition("/")[0] for name in names]
    samples = Samples(given, names=hashes(names), twins=twins)
    units, how = [names[first] for first in twins], "by picture"
    slices = slices and settings.split == "auto"
    if settings.group:
        units, how = [_group(name, settings.group) for name in names], "by group"
        samples = replace(samples, group=hashes(units))
    elif slices and len(set(compress(folders, given == TRAIN))) >= len(SPLITS):
        units, how = folders, "by folder or stack, as these hold consecutive slices"
        samples = replace(samples, group=hashes(units))
    if settings.split == "blocks" or (slices and samples.group is None):
        how = "in blocks of consecutive slices"
        samples = replace(samples, time=pd.factorize(hashes(units))[0], series=hashes(folders))

    named = [side for side in (VALID, TEST) if side in given]
    how = (how, f"as named and {how}", "as named")[len(named)]
    sides = _dealt(samples, settings.valid_share, settings.test_share)
    if len(named) < 2 and not {TRAIN, VALID, TEST} <= set(sides[has_foreground]):
        valid = 0 if VALID in named else settings.valid_share
        test = 0 if TEST in named else settings.test_share
        is_marked = np.isin(units, list(compress(units, has_foreground)))
        for part in filter(np.any, (is_marked, ~is_marked)):
            sides[part] = _dealt(samples[part], valid, test)
        how += ", with foreground in each split"
    if VALID in sides and TEST in sides:  # then the splitter only takes twins out
        sides = split_samples(replace(samples, given=sides), 0, 0)

    for side, split in enumerate(SPLITS):
        if side not in sides:
            raise UserError(
                f"a split {how.partition(',')[0]} of {listed(dict.fromkeys(units))} leaves nothing "
                f"for {split}{left_out(sides, 'picture')}; add pictures of other specimens, cut "
                "large ones into parts, or change patchify.split, group, valid or test"
            )
        if side not in sides[has_foreground]:
            raise UserError(
                f"no picture in {split} has any foreground, which training, the threshold and the "
                f"scores all need; add some, or share out {listed(compress(names, has_foreground))}"
                " with patchify.valid and patchify.test"
            )
    return PictureSplit(sides, units, how)


def _dealt(samples: Samples, valid: float, test: float) -> Sides:
    """Split the pictures. Blocks are measured in units, however many pictures each has."""
    if samples.time is None or samples.series is None:
        return split_samples(samples, valid, test)
    keys = np.rec.fromarrays([samples.given, samples.series, samples.time])
    _, firsts, unit_of = np.unique(keys, return_index=True, return_inverse=True)
    return split_samples(samples[firsts], valid, test)[unit_of]


def _group(name: str, pattern: re.Pattern[str]) -> str:
    if not (found := pattern.search(name)):
        raise UserError(f"params.yaml: patchify.group, {pattern.pattern}, is not in {name}")
    return found[found.lastindex or 0]


def _stated(names: list[str], settings: Splitting) -> list[str]:
    """Take the splits from the parameters, or else from words in the names. The rest is train."""
    owner: dict[str, str] = {}
    for split, pattern in ((it, each) for it in SPLITS[1:] for each in getattr(settings, it)):
        fits = [pattern] if pattern in names else [it for it in names if fnmatchcase(it, pattern)]
        if not fits or any(owner.setdefault(it, split) != split for it in fits):
            cause = "is in patchify.valid too" if fits else f"is none of {listed(names)}"
            raise UserError(f"params.yaml: patchify.{split}: {pattern!r} {cause}")
    words = (re.findall("[A-Z]?[a-z]+|[A-Z]+", it) for it in names)
    said = [next(filter(None, (SPLIT_NAMES.get(it.lower()) for it in own)), "") for own in words]
    in_folders = "" in said and all("/" in it for it, its in zip(names, said, strict=True) if its)
    if owner or settings.split != "auto" or not ("train" in said or in_folders):
        return [owner.get(it, "train") for it in names]
    if is_test := "valid" in said and "test" not in said:
        note("no folder is named test, so that for validation is the test")
    return ["test" if is_test and it == "valid" else it or "train" for it in said]

"""Which pictures are for training, validation and testing."""

import re
from fnmatch import fnmatchcase
from typing import Literal

import pandas as pd
from pydantic import Field

from stages.console import UserError, listed, note, warn
from stages.engine.splits import SPLIT_NAMES, SPLITS, Shares, split_in_time, split_units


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


def split_pictures(names: list[str], slices: bool, settings: Splitting) -> tuple[pd.DataFrame, str]:
    """Give each name its `split` and its independent `unit`, and say how they were chosen."""
    table = pd.DataFrame({"name": names, "split": _stated(names, settings), "unit": names})
    folders, free, how = table.name.str.rpartition("/")[0], table.split == "train", "by picture"
    if settings.group:
        table["unit"], how = [_group(it, settings.group) for it in names], "by group"
    elif slices and settings.split == "auto" and folders[free].nunique() >= len(SPLITS):
        table["unit"], how = folders, "by folder or stack, as these hold consecutive slices"
    in_blocks = settings.split == "blocks" or (settings.split, how, slices) == (
        "auto",
        "by picture",
        True,
    )
    lacking, shares = {*SPLITS[1:]} - {*table.split}, (settings.valid_share, settings.test_share)
    for _, part in table[free].groupby(folders.where(free & in_blocks, "")[free]):
        if len(units := list(part.unit.unique())) >= len(SPLITS):
            blocks = split_in_time(len(units), *shares, gap=0).items()
            in_order = {units[n]: split for split, block in blocks for n in block}
            chosen = part.unit.map(in_order if in_blocks else split_units(units, *shares))
            table.loc[part.index, "split"] = chosen.where(chosen.isin(lacking), "train")
    if empty := [it for it in SPLITS if it not in {*table.split}]:
        raise UserError(
            f"a split {how} of {listed(table.unit.unique())} leaves nothing for {empty[0]}; add "
            "pictures, cut large ones into parts, or change patchify.split, group, valid or test"
        )
    if both := [unit for unit, own in table.groupby("unit").split if own.nunique() > 1]:
        warn(f"the named splits share {listed(both)}, so the scores reward remembering them")
    how = "in blocks of consecutive slices" if in_blocks else how
    return table, ("as named", f"as named and {how}", how)[len(lacking)]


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

"""Which frames are for training, validation and testing."""

import json
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from stages.console import UserError, counted, listed
from stages.engine.splits import SPLITS, Shares, Split, split_in_time, split_units
from stages.xpoint.field.ranges import frame_range

MOST_BLOCKS = 10

Runs = dict[str, list[int]]  # frame numbers in order, by run


class Splitting(Shares):
    share_keys = "valid_share", "test_share"

    valid_share: float = Field(0.15, gt=0, lt=1, description="Share of the data for validation.")
    test_share: float = Field(0.2, gt=0, lt=1, description="Share of the data for testing.")
    gap: int = Field(1, ge=0, description="Frames left unused between two splits of one run.")
    train: list[str] = Field(
        [],
        description="The runs or frames to train on, such as [run_1*, 2-10, run_7:5-]. By default "
        "they are all that valid and test leave.",
    )
    valid: list[str] = Field(
        [], description="The runs or frames for validation, written like patchify.train."
    )
    test: list[str] = Field(
        [], description="The runs or frames for the test. Name both valid and test, or neither."
    )
    drop_twins: bool = Field(
        True, description="Unless you name the split, leave out frames that repeat another's field."
    )

    @model_validator(mode="after")
    def _leaves_no_split_empty(self) -> Self:
        if (self.train or self.valid or self.test) and not (self.valid and self.test):
            raise ValueError("to name the split yourself, name both valid and test")
        return self


@dataclass(frozen=True)
class Unit:
    """Frames that count as one independent sample: a run, or a block of time in one."""

    name: str
    run: str
    frames: list[int]
    twins: int = 0  # in valid and test: how many of the frames have their field in train too


def split_frames(runs: Runs, settings: Splitting) -> dict[Split, list[Unit]]:
    if settings.test:
        chosen = _named(runs, settings)
    elif len(runs) >= len(SPLITS):
        assigned = split_units(list(runs), settings.valid_share, settings.test_share)
        chosen = {s: {run: runs[run] for run in runs if assigned[run] == s} for s in SPLITS}
    else:
        chosen = _in_time(runs, settings)
    units: dict[Split, list[Unit]] = {split: [] for split in SPLITS}
    for split in SPLITS:
        for run, frames in chosen[split].items():
            units[split] += _units(run, frames, frames == runs[run], settings.gap)
    return units


def _in_time(runs: Runs, settings: Splitting) -> dict[Split, Runs]:
    chosen: dict[Split, Runs] = {split: {} for split in SPLITS}
    for run, frames in runs.items():
        if len(frames) < (fewest := len(SPLITS) + 2 * settings.gap):
            raise UserError(
                f"{run}: too few frames to split: it has {len(frames)}, and train, valid and test "
                f"with patchify.gap {settings.gap} between them take {fewest}; "
                "add frames, bring three runs or more, or lower the gap"
            )
        blocks = split_in_time(len(frames), settings.valid_share, settings.test_share, settings.gap)
        for split, block in blocks.items():
            chosen[split][run] = frames[block.start : block.stop]
    return chosen


def _named(runs: Runs, settings: Splitting) -> dict[Split, Runs]:
    owner: dict[tuple[str, int], Split] = {}
    for split in SPLITS:
        for selector in getattr(settings, split):
            for run, frame in _select(runs, selector, f"params.yaml: patchify.{split}"):
                if owner.setdefault((run, frame), split) != split:
                    raise UserError(
                        f"params.yaml: frame {frame} of {run} is in both "
                        f"patchify.{owner[run, frame]} and patchify.{split}"
                    )
    if not settings.train:
        held_out = set(owner)
        for run, frames in runs.items():
            for place, frame in enumerate(frames):
                nearby = frames[max(0, place - settings.gap) : place + settings.gap + 1]
                if not any((run, other) in held_out for other in nearby):
                    owner[run, frame] = "train"
        if len(owner) == len(held_out):
            raise UserError("params.yaml: patchify.valid, test and gap leave nothing to train on")
    chosen: dict[Split, Runs] = {split: {} for split in SPLITS}
    for run, frames in runs.items():
        for frame in (frame for frame in frames if (run, frame) in owner):
            chosen[owner[run, frame]].setdefault(run, []).append(frame)
    return chosen


def _select(runs: Runs, selector: str, where: str) -> list[tuple[str, int]]:
    def named(pattern: str) -> list[str]:
        return [pattern] if pattern in runs else [run for run in runs if fnmatchcase(run, pattern)]

    names, numbers = named(selector), frame_range("0-")
    if not names:
        pattern, _, frames = selector.rpartition(":")
        try:
            names, numbers = named(pattern or "*"), frame_range(frames)
        except ValueError:
            names = []
    if selected := [(run, frame) for run in names for frame in runs[run] if frame in numbers]:
        return selected
    known = listed(f"{run}:{frames[0]}-{frames[-1]}" for run, frames in runs.items())
    raise UserError(f"{where}: {selector!r} names none of the {counted(len(runs), 'run')}: {known}")


def _units(run: str, frames: list[int], whole: bool, gap: int) -> list[Unit]:
    if whole:
        return [Unit(run, run, frames)]
    count = min(MOST_BLOCKS, max(1, len(frames) // (gap + 1)))
    blocks = [block.tolist() for block in np.array_split(frames, count)]
    return [Unit(f"{run}:{block[0]}-{block[-1]}", run, block) for block in blocks]


def split_as_json(units: dict[Split, list[Unit]]) -> str:
    return json.dumps({split: list(map(asdict, units[split])) for split in SPLITS}, indent=1)


def read_split(path: Path, split: Split) -> list[Unit]:
    return [Unit(**unit) for unit in json.loads(path.read_text(encoding="utf-8"))[split]]

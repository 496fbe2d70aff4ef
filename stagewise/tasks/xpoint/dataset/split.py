"""Which frames are for training, validation and testing."""

import hashlib
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from itertools import compress
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from pydantic import Field, model_validator

from stagewise.core.console import UserError, counted, listed, note
from stagewise.core.splits import (
    SPLITS,
    Samples,
    Shares,
    Split,
    Twins,
    hashes,
    left_out,
    split_samples,
)
from stagewise.tasks.xpoint.field.frame import Array, Frame
from stagewise.tasks.xpoint.field.paths import FRAMES, LABELS, SPLIT
from stagewise.tasks.xpoint.field.physics import with_field
from stagewise.tasks.xpoint.field.points import read_labels
from stagewise.tasks.xpoint.field.ranges import frame_range
from stagewise.tasks.xpoint.field.store import FrameStore, Key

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
        True,
        description="Leave out frames that repeat another's field; false keeps them.",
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


def split_frames(
    runs: Runs, settings: Splitting, twins: Mapping[Key, bytes] | None = None
) -> tuple[dict[Split, list[Unit]], str]:
    """Split as named, or else by run, or else each run in time. Also say what was left out."""
    given = _named(runs, settings) if settings.test else {}
    keys = [(run, frame) for run in runs for frame in runs[run]]
    keys = [key for key in keys if key in given or not given]
    names = hashes(run for run, _ in keys)
    samples = Samples(
        names=names,
        given=np.array([SPLITS.index(given.get(key, "train")) for key in keys]),
        twins=None if twins is None else hashes(twins[key].hex() for key in keys),
    )
    if not given and len(runs) >= len(SPLITS):
        samples = replace(samples, group=names)
    elif not given:
        _require_enough(runs, settings.gap)
        samples = replace(samples, series=names, time=np.array([frame for _, frame in keys]))
    sides = split_samples(samples, settings.valid_share, settings.test_share, gap=settings.gap)
    units: dict[Split, list[Unit]] = {split: [] for split in SPLITS}
    for side, split in enumerate(SPLITS):
        chosen: Runs = {}
        for run, frame in compress(keys, sides == side):
            chosen.setdefault(run, []).append(frame)
        if not chosen:
            raise UserError(
                f"params.yaml: every frame of patchify.{split} repeats a field of a held-out "
                "split; name other frames"
            )
        for run, frames in chosen.items():
            units[split] += _units(run, frames, frames == runs[run], settings.gap)
    return units, left_out(sides, "frame")


def _require_enough(runs: Runs, gap: int) -> None:
    for run, frames in runs.items():
        if len(frames) < (fewest := len(SPLITS) + 2 * gap):
            raise UserError(
                f"{run}: too few frames to split: it has {len(frames)}, and train, valid and test "
                f"with patchify.gap {gap} between them take {fewest}; "
                "add frames, bring three runs or more, or lower the gap"
            )


def _named(runs: Runs, settings: Splitting) -> dict[Key, Split]:
    owner: dict[Key, Split] = {}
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
    return owner


def _select(runs: Runs, selector: str, where: str) -> list[Key]:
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


Digests = Mapping[Key, bytes]


def field_digests(store: FrameStore, keys: Iterable[Key]) -> Digests:
    def digest(key: Key) -> bytes:
        stored, hashed = store.runs[key[0]], hashlib.sha256()
        for component in stored.field:
            hashed.update(component[list(stored.files).index(key[1])])
        return hashed.digest()

    return {key: digest(key) for key in keys}


def without_twins(runs: Runs, digests: Digests) -> Runs:
    """Keep each field once, in the longest run that has it."""
    owners: dict[bytes, Key] = {}
    for run in sorted(runs, key=lambda it: -len(runs[it])):
        for number in runs[run]:
            owners.setdefault(digests[run, number], (run, number))
    if twins := [key for key, digest in digests.items() if owners[digest] != key]:
        (run, number), where = owners[digests[twins[0]]], listed(dict(twins))
        note(
            f"left out {counted(len(twins), 'frame')} of {where}, whose fields are there already: "
            f"{twins[0][0]}:{twins[0][1]} is {run}:{number} (patchify.drop_twins)"
        )
    kept = {run: [it for it in runs[run] if owners[digests[run, it]] == (run, it)] for run in runs}
    return {run: frames for run, frames in kept.items() if frames}


def with_twins_counted(
    units: Mapping[Split, list[Unit]], digests: Digests
) -> dict[Split, list[Unit]]:
    trained = {digests[unit.run, number] for unit in units["train"] for number in unit.frames}

    def with_count(unit: Unit) -> Unit:
        return replace(unit, twins=sum(digests[unit.run, it] in trained for it in unit.frames))

    return {
        split: own if split == "train" else list(map(with_count, own))
        for split, own in units.items()
    }


def twin_shares(valid: Sequence[Unit], test: Sequence[Unit]) -> Twins:
    def share(units: Sequence[Unit]) -> float:
        return sum(it.twins for it in units) / sum(len(it.frames) for it in units)

    return Twins(share(valid), share(test))


T = TypeVar("T")

MOST_CELLS = 2**24


@dataclass(frozen=True)
class Labelled:
    run: str
    frame: Frame
    points: Array

    def rng(self) -> np.random.Generator:
        """Seed the frame's noise: the same for every model, whatever else is in the split."""
        return np.random.default_rng([zlib.crc32(self.run.encode()), self.frame.number])

    def with_noise(self, noise: Array) -> Frame:
        """Add (2, nx, ny) to the frame's B."""
        return with_field(self.frame, np.stack([self.frame.bx, self.frame.by]) + noise)


class LabelledSplit:
    def __init__(self, split: Split) -> None:
        self.units = {unit.name: unit for unit in read_split(SPLIT, split)}
        labels = read_labels(LABELS)
        keys = [(unit.run, number) for unit in self.units.values() for number in unit.frames]
        self.labels = {key: labels[key] for key in keys}

    def map(self, work: Callable[[Labelled], T]) -> Iterator[T]:
        """Do `work` on every frame, on all cores."""

        def on_frame(key: Key, frame: Frame) -> T:
            return work(Labelled(key[0], frame, self.labels[key]))

        with FrameStore(FRAMES) as store:
            yield from store.map_frames(on_frame, self.labels)

    def sample(self) -> Iterator[Labelled]:
        """Yield the frames or, if they have over MOST_CELLS, as many as fit, evenly spaced."""
        with FrameStore(FRAMES) as store:
            cells = sum(math.prod(store.runs[run].grid.shape) for run, _ in self.labels)
            for key in list(self.labels)[:: -(-cells // MOST_CELLS)]:
                yield Labelled(key[0], store.frame(*key), self.labels[key])

    def frames(self, only: str | None = None) -> Iterator[Labelled]:
        """Yield the frames of every unit, or of the one named."""
        with FrameStore(FRAMES) as store:
            for unit in [self.units[only]] if only else self.units.values():
                for number in unit.frames:
                    points = self.labels[unit.run, number]
                    yield Labelled(unit.run, store.frame(unit.run, number), points)

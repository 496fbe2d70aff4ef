"""Which frames are for training, validation and testing, and reading the frames of one split."""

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
from stagewise.core.files import write_text
from stagewise.core.splits import SPLITS, Samples, Shares, Split, hashes, left_out, split_samples
from stagewise.tasks.xpoint.field.frame import Array, Frame
from stagewise.tasks.xpoint.field.paths import FRAMES, LABELS, SPLIT
from stagewise.tasks.xpoint.field.physics import with_field
from stagewise.tasks.xpoint.field.points import read_labels
from stagewise.tasks.xpoint.field.ranges import frame_range
from stagewise.tasks.xpoint.field.store import FrameStore, Key

MOST_BLOCKS = 10  # of time, in one split of one run
MOST_CELLS = 2**24  # in the frames that a threshold or a rival is tuned on

Runs = dict[str, list[int]]  # frame numbers in order, by run
Digests = Mapping[Key, bytes]  # a hash of each frame's field, which twins share
T = TypeVar("T")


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


Units = dict[Split, list[Unit]]


def frame_keys(units: Iterable[Unit]) -> list[Key]:
    return [(unit.run, number) for unit in units for number in unit.frames]


def split_store(store: FrameStore, keys: Iterable[Key], settings: Splitting) -> tuple[Units, str]:
    """Split these frames of the store, and say in words what was left out."""
    digests = {key: _field_digest(store, key) for key in keys}
    runs = _by_run(digests)
    if settings.drop_twins and not settings.test:
        runs = _without_twins(runs, digests)
    units, remark = split_frames(runs, settings, digests if settings.drop_twins else None)

    trained = {digests[key] for key in frame_keys(units["train"])}
    for held_out in (units["valid"], units["test"]):
        for index, unit in enumerate(held_out):
            twins = sum(digests[unit.run, number] in trained for number in unit.frames)
            held_out[index] = replace(unit, twins=twins)
    return units, remark


def split_frames(
    runs: Runs, settings: Splitting, digests: Digests | None = None
) -> tuple[Units, str]:
    """Split as the user named, or else by run, or else each run in time; say what was left out."""
    keys = [(run, number) for run in runs for number in runs[run]]
    named = _named_splits(runs, settings) if settings.test else {}
    if named:
        keys = [key for key in keys if key in named]
    run_hashes = hashes(run for run, _ in keys)
    samples = Samples(
        names=run_hashes,
        given=np.array([SPLITS.index(named.get(key, "train")) for key in keys]),
        twins=None if digests is None else hashes(digests[key].hex() for key in keys),
    )
    if not named and len(runs) >= len(SPLITS):
        samples = replace(samples, group=run_hashes)
    elif not named:
        _require_enough_frames(runs, settings.gap)
        samples = replace(samples, series=run_hashes, time=np.array([number for _, number in keys]))
    sides = split_samples(samples, settings.valid_share, settings.test_share, gap=settings.gap)

    units: Units = {split: [] for split in SPLITS}
    for side, split in enumerate(SPLITS):
        for run, frames in _by_run(compress(keys, sides == side)).items():
            if frames == runs[run]:
                units[split].append(Unit(run, run, frames))
            else:
                units[split] += _time_blocks(run, frames, settings.gap)
        if not units[split]:
            raise UserError(
                f"params.yaml: every frame of patchify.{split} repeats a field of a held-out "
                "split; name other frames"
            )
    return units, left_out(sides, "frame")


def _by_run(keys: Iterable[Key]) -> Runs:
    runs: Runs = {}
    for run, number in keys:
        runs.setdefault(run, []).append(number)
    return runs


def _time_blocks(run: str, frames: list[int], gap: int) -> list[Unit]:
    count = min(MOST_BLOCKS, max(1, len(frames) // (gap + 1)))
    blocks = [block.tolist() for block in np.array_split(frames, count)]
    return [Unit(f"{run}:{block[0]}-{block[-1]}", run, block) for block in blocks]


def _require_enough_frames(runs: Runs, gap: int) -> None:
    fewest = len(SPLITS) + 2 * gap
    for run, frames in runs.items():
        if len(frames) < fewest:
            raise UserError(
                f"{run}: too few frames to split: it has {len(frames)}, and train, valid and test "
                f"with patchify.gap {gap} between them take {fewest}; "
                "add frames, bring three runs or more, or lower the gap"
            )


def _named_splits(runs: Runs, settings: Splitting) -> dict[Key, Split]:
    """Give each frame the split that params.yaml names. By default, train takes the rest."""
    split_of: dict[Key, Split] = {}
    for split in SPLITS:
        for selector in getattr(settings, split):
            for run, number in _select(runs, selector, f"params.yaml: patchify.{split}"):
                if split_of.setdefault((run, number), split) != split:
                    raise UserError(
                        f"params.yaml: frame {number} of {run} is in both "
                        f"patchify.{split_of[run, number]} and patchify.{split}"
                    )
    if settings.train:
        return split_of

    held_out = set(split_of)
    for run, frames in runs.items():
        for index, number in enumerate(frames):
            nearby = frames[max(0, index - settings.gap) : index + settings.gap + 1]
            if not any((run, other) in held_out for other in nearby):
                split_of[run, number] = "train"
    if len(split_of) == len(held_out):
        raise UserError("params.yaml: patchify.valid, test and gap leave nothing to train on")
    return split_of


def _select(runs: Runs, selector: str, where: str) -> list[Key]:
    """List the frames of a run, a pattern of runs, a range of frames, or RUN:RANGE."""

    def runs_like(pattern: str) -> list[str]:
        return [pattern] if pattern in runs else [run for run in runs if fnmatchcase(run, pattern)]

    names, numbers = runs_like(selector), frame_range("0-")
    if not names:
        pattern, _, span = selector.rpartition(":")
        try:
            names, numbers = runs_like(pattern or "*"), frame_range(span)
        except ValueError:
            names = []
    if selected := [(run, number) for run in names for number in runs[run] if number in numbers]:
        return selected
    known = listed(f"{run}:{frames[0]}-{frames[-1]}" for run, frames in runs.items())
    raise UserError(f"{where}: {selector!r} names none of the {counted(len(runs), 'run')}: {known}")


def _field_digest(store: FrameStore, key: Key) -> bytes:
    run, number = key
    stored, digest = store.runs[run], hashlib.sha256()
    row = list(stored.files).index(number)
    for component in stored.field:
        digest.update(component[row])
    return digest.digest()


def _without_twins(runs: Runs, digests: Digests) -> Runs:
    """Keep each field once, in the longest run that has it."""
    originals: dict[bytes, Key] = {}
    for run in sorted(runs, key=lambda run: -len(runs[run])):
        for number in runs[run]:
            originals.setdefault(digests[run, number], (run, number))
    kept = set(originals.values())
    if twins := [key for key in digests if key not in kept]:
        twin_run, twin_number = twins[0]
        run, number = originals[digests[twins[0]]]
        note(
            f"left out {counted(len(twins), 'frame')} of {listed(_by_run(twins))}, whose fields "
            f"are there already: {twin_run}:{twin_number} is {run}:{number} (patchify.drop_twins)"
        )
    return _by_run(key for key in digests if key in kept)


def write_split(path: Path, units: Units) -> None:
    plain = {split: [asdict(unit) for unit in units[split]] for split in SPLITS}
    write_text(path, json.dumps(plain, indent=1))


def read_split(path: Path, split: Split) -> list[Unit]:
    return [Unit(**unit) for unit in json.loads(path.read_text(encoding="utf-8"))[split]]


def twin_share(units: Sequence[Unit]) -> float:
    """Compute the share of the frames that have their field in train too."""
    return sum(unit.twins for unit in units) / len(frame_keys(units))


@dataclass(frozen=True)
class Labelled:
    """A whole frame with its X-points, as fractional indices (n, 2)."""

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
    """The whole frames of one split, read as they are reached."""

    def __init__(self, split: Split) -> None:
        self.units = {unit.name: unit for unit in read_split(SPLIT, split)}
        labels = read_labels(LABELS)
        self.labels = {key: labels[key] for key in frame_keys(self.units.values())}

    def frames(self, unit: str | None = None) -> Iterator[Labelled]:
        """Yield the frames of every unit, or of the one named."""
        return self._read(frame_keys([self.units[unit]]) if unit else self.labels)

    def sample(self) -> Iterator[Labelled]:
        """Yield the frames or, if they have over MOST_CELLS, as many as fit, evenly spaced."""
        with FrameStore(FRAMES) as store:
            cells = sum(math.prod(store.runs[run].grid.shape) for run, _ in self.labels)
        return self._read(list(self.labels)[:: math.ceil(cells / MOST_CELLS)])

    def map(self, work: Callable[[Labelled], T]) -> Iterator[T]:
        """Do `work` on every frame, on all cores."""

        def on_frame(key: Key, frame: Frame) -> T:
            return work(Labelled(key[0], frame, self.labels[key]))

        with FrameStore(FRAMES) as store:
            yield from store.map_frames(on_frame, self.labels)

    def _read(self, keys: Iterable[Key]) -> Iterator[Labelled]:
        with FrameStore(FRAMES) as store:
            for run, number in keys:
                yield Labelled(run, store.frame(run, number), self.labels[run, number])

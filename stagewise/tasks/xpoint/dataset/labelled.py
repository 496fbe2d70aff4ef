"""Whole frames of a split, with their X-points."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from stagewise.core.splits import Split
from stagewise.tasks.xpoint.dataset.split import read_split
from stagewise.tasks.xpoint.field.frame import Array, Frame
from stagewise.tasks.xpoint.field.paths import FRAMES, LABELS, SPLIT
from stagewise.tasks.xpoint.field.physics import with_field
from stagewise.tasks.xpoint.field.points import read_labels
from stagewise.tasks.xpoint.field.store import FrameStore, Key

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

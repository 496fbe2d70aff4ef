"""Patches, cut from the store as they are asked for, and changed at random for training."""

from dataclasses import dataclass

import numpy as np
from pydantic import Field

from stagewise.core.params import Section
from stagewise.io.images.pixels.scaling import Scaling
from stagewise.io.images.pixels.stacks import IGNORED
from stagewise.tasks.masks.dataset.files import PICTURES


class Augmentation(Section):
    flips: bool = Field(True, description="Flip at random; not if the direction has a meaning.")
    turns: bool = Field(True, description="Turn by a random number of right angles.")
    brightness: float = Field(
        0.3, ge=0, description="How far brightness and contrast change, in standard deviations."
    )


@dataclass(frozen=True)
class Patches:
    places: list[list[int]]  # each a picture, and the row and column of a corner
    size: int
    scaling: Scaling
    changes: Augmentation | None

    def __len__(self) -> int:
        return len(self.places)

    def sample(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return pixels (channels, size, size) and labels. A small picture gets an ignored rim."""
        number, *corner = self.places[index]
        ((pixels, labels),) = PICTURES.read([number], *(slice(it, it + self.size) for it in corner))
        rim = [(0, self.size - it) for it in labels.shape]
        inputs = np.pad(self.scaling(pixels), [(0, 0), *rim], mode="symmetric")
        patch = np.concatenate([inputs, np.pad(labels, rim, constant_values=IGNORED)[None]])
        if changes := self.changes:
            patch = np.flip(patch, tuple(it for it in (1, 2) if changes.flips and rng.integers(2)))
            patch = np.rot90(patch, int(rng.integers(4)) * changes.turns, (1, 2))
            contrast, shift = rng.normal(0, changes.brightness, 2).tolist()
            patch[:-1] = patch[:-1] * 2**contrast + shift
        return patch[:-1].copy(), patch[-1].astype(np.int64, order="C")

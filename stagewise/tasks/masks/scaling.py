"""Bringing pixels of any type and unit to a mean of 0 and a standard deviation of 1."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import Question, UserError, counted
from stagewise.io.images.stacks import Pixels, white

MOST_PIXELS = 2**18  # of one picture, that its statistics come from
STRANGE = 30  # times as large or as small as the usual numbers
UNITS = "8 and 16 bits count as 0 to 1, and other types as they are"


@dataclass(frozen=True)
class Scaling:
    """Each channel's mean and spread, once 8 and 16 bits are brought to the range from 0 to 1."""

    mean: list[float]
    spread: list[float]
    types: list[str] = field(default_factory=list)  # of the training pictures' numbers

    @classmethod
    def of(cls, pictures: Iterable[Pixels], channels: int) -> Self:
        """Measure the pictures, and weigh them all alike, whatever their size."""
        moments, types = [], set()
        for pixels in pictures:
            sample = _sample(pixels)
            if sample.size:
                moments.append(np.broadcast_to([sample.mean(1), sample.var(1)], (2, channels)))
                types.add(pixels.dtype.name)
        means, variances = np.swapaxes(moments, 0, 1)
        spread = np.sqrt(variances.mean(axis=0) + means.var(axis=0))
        return cls(means.mean(axis=0).tolist(), np.where(spread, spread, 1).tolist(), sorted(types))

    @property
    def channels(self) -> int:
        return len(self.mean)

    def __call__(self, pixels: Pixels) -> NDArray[np.float32]:
        """Scale a picture. Grey fills all three colours, and what is not finite becomes 0."""
        mean = np.reshape(self.mean, (-1, 1, 1))
        spread = np.reshape(self.spread, (-1, 1, 1))
        scaled = ((pixels / np.float64(white(pixels)) - mean) / spread).astype(np.float32)
        return np.nan_to_num(scaled, copy=False, posinf=0, neginf=0)

    def require_channels(self, pixels: Pixels, where: str) -> None:
        """Refuse a picture with other channels than in training. Grey passes for colour."""
        if len(pixels) != self.channels and (len(pixels), self.channels) != (1, 3):
            given = counted(len(pixels), "channel")
            raise UserError(f"{where}: has {given}, and the model learned from {self.channels}")

    def require_units(self, pixels: Pixels, where: str) -> None:
        """Ask about a picture that seems to be in other units than those of training."""
        size = magnitude(pixels)
        usual = np.sqrt(np.mean(np.square(self.mean) + np.square(self.spread)))
        same_range = white(pixels) > 1 and pixels.dtype.name in self.types
        only_dark = pixels.dtype == np.uint8 and size < usual <= 1
        if size and not (same_range or only_dark or _are_near(size, usual)):
            raise Question(
                f"{where}: its numbers are {size / usual:.2g} times those that the model "
                f"learned from; {UNITS}",
                {
                    "if it is in other units": "save it like the training pictures",
                    "if it really is so dark or bright": "--any-scale",
                },
            )


def magnitude(pixels: Pixels) -> float:
    """Measure the root mean square of a picture's finite pixels."""
    sample = _sample(pixels)
    return float(np.sqrt(np.square(sample).mean())) if sample.size else 0


def require_one_unit(magnitudes: Sequence[tuple[float, str, str]]) -> None:
    """Compare pictures of different number types, from each one's magnitude, type and file."""
    by_type = defaultdict(list)
    for size, dtype, file in sorted(magnitudes):
        by_type[dtype].append((size, file))
    medians = [pictures[len(pictures) // 2] for pictures in by_type.values()]
    (least, dark), (most, bright) = min(medians), max(medians)
    if least and not _are_near(most, least):
        raise UserError(
            f"{bright}: its numbers are {most / least:.0f} times those of {dark}. "
            f"{UNITS}; save all with one type and unit"
        )


def _are_near(size: float, other: float) -> bool:
    return 1 / STRANGE < size / other < STRANGE


def _sample(pixels: Pixels) -> NDArray[np.float64]:
    """Take finite pixels from all over a picture, as [channel, pixel]."""
    step = 1 + int((pixels[0].size / MOST_PIXELS) ** 0.5)
    sample = pixels[:, ::step, ::step].reshape(len(pixels), -1) / np.float64(white(pixels))
    return sample[:, np.isfinite(sample).all(axis=0)]

"""Where the square windows of a frame or a picture lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import minimum_filter1d

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Lattice:
    """Squares that take no notice of what is to be found, so that it lies anywhere in them."""

    size: int
    starts: tuple[Indices, Indices]

    def corner(self, window: int) -> Indices:
        """Find the first cell of a window. They are numbered in C order."""
        row, column = divmod(window, len(self.starts[1]))
        return np.array([self.starts[0][row], self.starts[1][column]])

    def lowest(self, values: NDArray[Any]) -> NDArray[Any]:
        """Find the lowest of (nx, ny) values in each window, flat. The axes must not wrap."""
        for axis, starts in enumerate(self.starts):
            ahead = minimum_filter1d(
                values, self.size, axis, mode="nearest", origin=-(self.size // 2)
            )
            values = ahead.take(starts, axis)
        return values.ravel()


def lattice_starts(
    shape: Sequence[int],
    size: int,
    stride: int,
    rng: np.random.Generator,
    periodic: Sequence[bool] = (False, False),
    overhang: int = 0,
) -> tuple[Indices, Indices]:
    """Space windows `stride` apart. They wrap around a periodic axis, and stop at walls.

    Few windows hold a cell near a wall. To make up for that, those which would reach up to
    `overhang` cells beyond it are moved inside, and each of them counts.
    """
    starts = []
    for length, wraps in zip(shape, periodic, strict=True):
        lattice, last = np.arange(-rng.integers(stride), length, stride), max(length - size, 0)
        inside = np.unique(lattice % length if wraps else lattice.clip(0, last))
        moved = np.repeat([0, last], 0 if wraps else overhang // stride)
        starts.append(np.concatenate([inside, moved]))
    return starts[0], starts[1]

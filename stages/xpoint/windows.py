"""Where patches can be cut from a frame, and cutting them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stages.xpoint.frame import Array, Grid
from stages.xpoint.patches import MARGIN

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Windows:
    """A lattice of squares that takes no notice of the X-points, so they lie anywhere in them."""

    grid: Grid
    size: int
    starts: tuple[Indices, Indices]
    points: Array

    def occupied(self) -> NDArray[np.bool_]:
        """Which windows hold an X-point, flat in C order."""
        covers = []
        for axis, starts in enumerate(self.starts):
            within = np.floor(self.points[:, axis] + 0.5) - starts[:, None]
            within = within % self.grid.shape[axis] if self.grid.periodic[axis] else within
            covers.append(((within >= 0) & (within < self.size)).astype(np.float32))
        return np.ravel(covers[0] @ covers[1].T > 0)

    def cut(self, features: Array, window: int) -> tuple[Array, Array]:
        """The features in one window, and the X-points in and around it as indices into it."""
        row, column = divmod(window, len(self.starts[1]))
        corner = np.array([self.starts[0][row], self.starts[1][column]])
        i, j = corner[:, None] + np.arange(self.size)
        points = self._images - corner
        near = ((points >= -MARGIN) & (points < self.size + MARGIN)).all(axis=1)
        return features.take(i, 1, mode="wrap").take(j, 2, mode="wrap"), points[near]

    @cached_property
    def _images(self) -> Array:
        """The points with their periodic images: on a small frame, several may be near a window."""
        shifts = np.unique(np.mgrid[-1:3, -1:3].reshape(2, -1).T * self.grid.boxsize, axis=0)
        return (self.points + shifts[:, None]).reshape(-1, 2)


def lay_windows(
    grid: Grid, points: Array, size: int, stride: int, rng: np.random.Generator
) -> Windows:
    """Windows wrap around a periodic axis, and stop at walls."""
    starts = []
    for length, periodic in zip(grid.shape, grid.periodic, strict=True):
        lattice = np.arange(-rng.integers(stride), length, stride)
        starts.append(np.unique(lattice % length if periodic else lattice.clip(0, length - size)))
    return Windows(grid, size, (starts[0], starts[1]), points)

"""The windows of a frame that patches are cut from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stagewise.core.patches import Lattice
from stagewise.tasks.xpoint.field.frame import Array, Grid

MARGIN = 12  # X-points this many cells outside a patch are kept, as their targets may reach in


@dataclass(frozen=True)
class Windows(Lattice):
    grid: Grid
    points: Array

    def empty(self) -> NDArray[np.bool_]:
        """Mark which windows hold no X-point."""
        covers = []
        for axis, starts in enumerate(self.starts):
            within = np.floor(self.points[:, axis] + 0.5) - starts[:, None]
            within = within % self.grid.shape[axis] if self.grid.periodic[axis] else within
            covers.append(((within >= 0) & (within < self.size)).astype(np.float32))
        return np.ravel(covers[0] @ covers[1].T == 0)

    def cut(self, features: Array, window: int) -> tuple[Array, Array]:
        """Cut out a window's features, and the X-points in and around it as indices into it."""
        corner = self.corner(window)
        i, j = corner[:, None] + np.arange(self.size)
        points = self._images - corner
        near = ((points >= -MARGIN) & (points < self.size + MARGIN)).all(axis=1)
        return features.take(i, 1, mode="wrap").take(j, 2, mode="wrap"), points[near]

    @cached_property
    def _images(self) -> Array:
        """The points with their periodic images: on a small frame, several may be near a window."""
        shifts = np.unique(np.mgrid[-1:3, -1:3].reshape(2, -1).T * self.grid.boxsize, axis=0)
        return (self.points + shifts[:, None]).reshape(-1, 2)

"""A box with walls or periodic sides: distances in it, and who is near whom."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from stages.particles.trajectory import Array


class Box:
    """Positions are [..., axis]."""

    def __init__(self, bounds: Sequence[Sequence[float]], periodic: Sequence[bool]) -> None:
        self.lower, self.upper = np.array(bounds, float).T
        self.periodic = np.array(periodic, bool)
        self.periods = (self.upper - self.lower) * self.periodic  # 0 between walls
        self._divisors = np.where(self.periodic, self.periods, np.inf)

    def shortest(self, displacement: Array) -> Array:
        """The way to the nearest periodic image."""
        if not self.periodic.any():
            return displacement
        return displacement - self.periods * np.rint(displacement / self._divisors)

    def wrapped(self, positions: Array) -> Array:
        return positions - self.periods * np.floor((positions - self.lower) / self._divisors)

    def velocities(self, frames: Array) -> Array:
        """Per step, between each of `frames` and the next."""
        return self.shortest(np.diff(frames, axis=0))

    def to_walls(self, positions: Array) -> Array:
        """[particle, wall], and negative beyond it."""
        distances = np.hstack([positions - self.lower, self.upper - positions])
        return distances[:, np.tile(~self.periodic, 2)]

    def tree(self, positions: Array) -> KDTree:
        if not self.periodic.any():
            return KDTree(positions)
        inside = self.wrapped(positions) - self.lower
        inside[self.periodic & ((inside < 0) | (inside >= self.periods))] = 0  # by rounding
        return KDTree(inside, boxsize=self.periods)

    def neighbours(self, positions: Array, radius: float) -> NDArray[np.int64]:
        """[(sender, receiver), edge] for every two particles within `radius`, both ways."""
        pairs = self.tree(positions).query_pairs(radius, output_type="ndarray").T
        return np.hstack([pairs, pairs[::-1]])

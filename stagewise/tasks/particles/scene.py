"""The box that particles move in, and all else that convert learns of a data set from train."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from stagewise.core.console import listed
from stagewise.core.files import Format
from stagewise.tasks.particles.trajectories import Array

FORMAT = Format("stagewise.scene", 1)
FAR = 0.5  # of the box's longest side


class Box:
    """A box with walls or periodic sides. Positions in it are [..., axis]."""

    def __init__(self, bounds: Sequence[Sequence[float]], periodic: Sequence[bool]) -> None:
        self.lower, self.upper = np.array(bounds, float).T
        self.periodic = np.array(periodic, bool)
        self.longest_side = (self.upper - self.lower).max()
        self.periods = (self.upper - self.lower) * self.periodic  # 0 between walls
        self._divisors = np.where(self.periodic, self.periods, np.inf)

    def shortest(self, displacement: Array) -> Array:
        """Return the way to the nearest periodic image."""
        if not self.periodic.any():
            return displacement
        return displacement - self.periods * np.rint(displacement / self._divisors)

    def wrapped(self, positions: Array) -> Array:
        return positions - self.periods * np.floor((positions - self.lower) / self._divisors)

    def velocities(self, frames: Array) -> Array:
        """Return the velocity per step between each of `frames` and the next."""
        return self.shortest(np.diff(frames, axis=0))

    def to_walls(self, positions: Array) -> Array:
        """Measure the distances [particle, wall], which are negative beyond the wall."""
        distances = np.hstack([positions - self.lower, self.upper - positions])
        return distances[:, np.tile(~self.periodic, 2)]

    def any_far_outside(self, positions: Array) -> bool:
        """Tell whether a particle is so far beyond a wall that it cannot belong in this box."""
        return bool((self.to_walls(positions) < -FAR * self.longest_side).any())

    def tree(self, positions: Array) -> KDTree:
        if not self.periodic.any():
            return KDTree(positions)
        inside = self.wrapped(positions) - self.lower
        inside[self.periodic & ((inside < 0) | (inside >= self.periods))] = 0  # by rounding
        return KDTree(inside, boxsize=self.periods)

    def neighbours(self, positions: Array, radius: float) -> NDArray[np.int64]:
        """List [(sender, receiver), edge] for every two particles within `radius`, both ways."""
        pairs = self.tree(positions).query_pairs(radius, output_type="ndarray").T
        return np.hstack([pairs, pairs[::-1]])


def format_vector(values: Iterable[float]) -> str:
    return f"[{', '.join(f'{value:z.3g}' for value in values)}]"


@dataclass(frozen=True)
class Scene:
    """A data set's description. Velocities and accelerations are differences per step, by axis."""

    bounds: list[list[float]]
    periodic_boundary_conditions: list[bool]
    default_connectivity_radius: float
    vel_mean: list[float]
    vel_std: list[float]
    acc_mean: list[float]
    acc_std: list[float]
    gravity: list[float]
    particle_types: list[int]
    prescribed_types: list[int]
    material_mean: float
    material_std: float  # 0 if there is no material property, or only one value of it
    dim: int
    dt: float | None
    sequence_length: int | None  # if all trajectories share one

    @cached_property
    def box(self) -> Box:
        return Box(self.bounds, self.periodic_boundary_conditions)

    def free(self, types: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Mark the particles whose motion is to be predicted."""
        return ~np.isin(types, self.prescribed_types)

    def unknown(self, types: NDArray[np.int64]) -> str:
        """Name the types that train lacks."""
        return listed(map(str, np.setdiff1d(types, self.particle_types)))

    def save(self, path: Path) -> None:
        FORMAT.write_json(path, asdict(self), indent=2)


def read_scene(path: Path) -> Scene:
    values = FORMAT.read_json(path)
    return Scene(**{key: value for key, value in values.items() if key not in FORMAT.stamp})

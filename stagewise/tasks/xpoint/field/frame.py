"""A snapshot of a 2-D magnetic field, and the grid it lives on."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Periodic = tuple[bool, bool]

CELLS_AT_ONCE = 2**22  # in the frames that are worked on side by side: about half a gigabyte


@dataclass(frozen=True)
class Grid:
    """Evenly spaced samples, indexed [x, y]. `origin` is where sample [0, 0] lies."""

    shape: tuple[int, int]
    origin: tuple[float, float] = (0.0, 0.0)
    spacing: tuple[float, float] = (1.0, 1.0)
    periodic: Periodic = (False, False)

    def __str__(self) -> str:
        x, y = self.axis(0), self.axis(1)
        return f"{len(x)}×{len(y)}, x {x[0]:.4g} to {x[-1]:.4g}, y {y[0]:.4g} to {y[-1]:.4g}"

    def axis(self, axis: int) -> Array:
        """Return the samples' coordinates along one axis."""
        return self.origin[axis] + self.spacing[axis] * np.arange(self.shape[axis], dtype=float)

    def coordinates(self, indices: Array) -> Array:
        """Turn fractional indices (n, 2) into the grid's own units."""
        return np.add(self.origin, indices * self.spacing)

    def indices(self, coordinates: Array) -> Array:
        """Turn coordinates (n, 2) into fractional indices."""
        return (coordinates - self.origin) / self.spacing

    def wrap(self, indices: Array) -> Array:
        """Bring indices (n, 2) into [0, size) along the periodic axes."""
        # The second remainder is for -1e-17, which the first rounds up to the size itself.
        return np.where(self.periodic, indices % self.shape % self.shape, indices)

    def offsets(self, start: Array, end: Array) -> Array:
        """Return `end - start` in cells, the short way round where the domain is periodic."""
        direct = end - start
        return direct - np.round(direct / self.shape) * self.shape * self.periodic

    def turns(self, start: Array | Indices, end: Array | Indices) -> Indices:
        """Count the whole periods by which `end` lies beyond `start`."""
        return np.round((end - start) / self.shape * self.periodic).astype(int)

    @property
    def frames_at_once(self) -> int:
        """Count the frames of this size that may be worked on side by side."""
        return CELLS_AT_ONCE // (self.shape[0] * self.shape[1])

    @property
    def filter_modes(self) -> list[str]:
        """Say what lies beyond the ends of each axis, as scipy.ndimage names it."""
        return ["wrap" if periodic else "nearest" for periodic in self.periodic]

    @property
    def boxsize(self) -> Array:
        """Give the periods as scipy's KDTree takes them, with 0 for a walled axis."""
        return np.multiply(self.shape, self.periodic, dtype=float)


@dataclass(frozen=True)
class Frame:
    """One snapshot: Bx = ∂ψ/∂y, By = −∂ψ/∂x and Jz = −∇²ψ, each float32 of the grid's shape."""

    file: str
    number: int
    time: float
    grid: Grid
    psi: Array
    bx: Array
    by: Array
    jz: Array
    plane: str = "xy"  # what its file calls the two axes
    masked: Mask | None = None  # the samples at which B is not known, and only filled in
    samples: Mapping[str, Array] = field(default_factory=dict)  # other fields, by name
    reading: str = ""  # how its file was read, in words

    @property
    def x(self) -> Array:
        return self.grid.axis(0)

    @property
    def y(self) -> Array:
        return self.grid.axis(1)

    def unmasked(self, points: Array) -> Array:
        """Drop the points, as rows that start with indices, in cells with a masked corner."""
        if self.masked is None:
            return points
        indices = points[:, :2].T
        i, j = np.stack([np.floor(indices), np.ceil(indices)], axis=1).astype(int)
        corners = self.masked[i[:, None] % self.grid.shape[0], j % self.grid.shape[1]]
        return points[~corners.any(axis=(0, 1))]


@dataclass(frozen=True)
class Run:
    """One simulation. `frames()` reads its `count` frames one at a time, in order."""

    name: str
    count: int
    frames: Callable[[], Iterator[Frame]]
    files: frozenset[Path] = frozenset()  # that the frames are read from


def periodic_name(periodic: Periodic) -> str:
    """Name the periodic axes as `xy`, `x`, `y` or `none`."""
    return "x" * periodic[0] + "y" * periodic[1] or "none"


def periodic_axes(name: str) -> Periodic:
    """Tell from `xy`, `x`, `y` or `none` whether each axis is periodic."""
    return "x" in name, "y" in name

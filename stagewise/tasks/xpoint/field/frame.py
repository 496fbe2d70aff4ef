"""A snapshot of a 2-D magnetic field, its grid, and deriving ψ, B and Jz to second order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import fft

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
        return CELLS_AT_ONCE // (self.shape[0] * self.shape[1])

    @property
    def axes_by_boundary(self) -> tuple[list[int], list[int]]:
        """List the walled axes and the periodic ones, counted from the end."""
        walled = [axis for axis in (-2, -1) if not self.periodic[axis]]
        return walled, [axis for axis in (-2, -1) if self.periodic[axis]]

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
    return "x" in name, "y" in name


def derivative(values: Array, grid: Grid, axis: int, jump: float = 0.0) -> Array:
    """Take central differences, one-sided at walls. `jump` is what `values` gain over a period."""
    step = grid.spacing[axis]
    if not grid.periodic[axis]:
        return np.gradient(values, step, axis=axis, edge_order=2)
    rows = np.moveaxis(values, axis, 0)
    wrapped = np.concatenate([rows[-1:] - jump, rows, rows[:1] + jump])
    return np.moveaxis(wrapped[2:] - wrapped[:-2], 0, axis) / (2 * step)


def field_from_flux(psi: Array, grid: Grid) -> tuple[Array, Array]:
    """Return Bx = ∂ψ/∂y and By = −∂ψ/∂x."""
    bx = derivative(psi, grid, 1, flux_per_period(psi, 1))
    by = -derivative(psi, grid, 0, flux_per_period(psi, 0))
    return bx, by


def flux_per_period(psi: Array, axis: int) -> float:
    """Estimate what ψ gains over a period: under a mean field B is periodic and ψ is not."""
    rows = np.moveaxis(psi, axis, 0)
    before, after = np.diff(rows[-3:], axis=0), np.diff(rows[:3], axis=0)
    across = (4 * (before[1] + after[0]) - before[0] - after[1]) / 6  # cubic interpolation
    gains = rows[-1] + across - rows[0]
    # A gain that is lost in the scatter of its own estimates is interpolation error.
    return float(gains.mean()) if abs(gains.mean()) > gains.std() else 0.0


def current(bx: Array, by: Array, grid: Grid) -> Array:
    """Return Jz = ∂By/∂x − ∂Bx/∂y."""
    return derivative(by, grid, 0) - derivative(bx, grid, 1)


def divergence(bx: Array, by: Array, grid: Grid) -> Array:
    return derivative(bx, grid, 0) + derivative(by, grid, 1)


def flux_from_field(bx: Array, by: Array, grid: Grid) -> Array:
    """Solve for the ψ of zero mean whose slopes fit B best.

    Least squares spreads noise and divergence evenly, where integrating along lines would leave
    streaks. Its normal equations are a Poisson problem, which Fourier modes solve along a periodic
    axis and cosines between walls.
    """
    source, ramps, eigenvalues = np.zeros(grid.shape), [], []
    for axis, (component, sign) in enumerate([(by, -1), (bx, 1)]):
        size, step, wraps = grid.shape[axis], grid.spacing[axis], grid.periodic[axis]
        slope, rows = np.moveaxis(component, axis, 0), np.moveaxis(source, axis, 0)
        # Between two samples, the slope is their mean. None leads through a wall.
        before, after = (slope[-1], slope[0]) if wraps else (-slope[0], -slope[-1])
        rows[1:-1] += (slope[2:] - slope[:-2]) * (sign / 2 / step)
        rows[[0, -1]] += np.array([slope[1] - before, after - slope[-2]]) * (sign / 2 / step)
        ramps.append(wraps * sign * slope.mean(dtype=float) * step * np.arange(size))
        angles = np.pi * np.arange(size) / size * (2 if wraps else 1)
        eigenvalues.append((2 * np.cos(angles) - 2) / step**2)

    walled, periodic = grid.axes_by_boundary
    modes = fft.dctn(source, axes=walled, overwrite_x=True)
    if periodic:
        modes = fft.rfftn(modes, axes=periodic)
    divisors = np.add.outer(eigenvalues[0][: len(modes)], eigenvalues[1][: modes.shape[1]])
    divisors[0, 0] = np.inf
    modes /= divisors
    if periodic:
        sizes = [grid.shape[axis] for axis in periodic]
        modes = fft.irfftn(modes, sizes, axes=periodic, overwrite_x=True)
    psi = fft.idctn(modes, axes=walled, overwrite_x=True)
    psi += ramps[0][:, None] - ramps[0].mean()
    psi += ramps[1] - ramps[1].mean()
    return psi


def with_field(frame: Frame, field: Array) -> Frame:
    """Give the frame another B, with the ψ and Jz that go with it. ψ keeps its mean."""
    bx, by = field
    psi = (flux_from_field(bx, by, frame.grid) + frame.psi.mean(dtype=float)).astype(np.float32)
    return replace(frame, bx=bx, by=by, psi=psi, jz=current(bx, by, frame.grid).astype(np.float32))


def noise_share(bx: Array, by: Array) -> float:
    """Estimate the white noise on B quickly, as a share of its rms. Other noise reads too low.

    Second differences along both axes leave little of a smooth field and six times the noise. Their
    median ignores current sheets, and is 0.6745 of a normal distribution's deviation. Samples that
    are NaN are left out.
    """
    rows = np.stack([part[:-2:3] - 2 * part[1:-1:3] + part[2::3] for part in (bx, by)])
    ripple = rows[..., :-2:3] - 2 * rows[..., 1:-1:3] + rows[..., 2::3]
    ripple = ripple[np.isfinite(ripple)]
    if not ripple.size:
        return 0.0
    unit = rms(bx[np.isfinite(bx)], by[np.isfinite(by)]) or 1
    return float(np.median(np.abs(ripple))) / 6 / 0.6745 / unit


def largest(values: Array) -> float:
    """Return the greatest magnitude."""
    return max(float(values.max()), -float(values.min()))


def rms(*components: Array) -> float:
    """Return the root mean square over all samples of all components."""
    return float(np.sqrt(np.mean([np.square(part, dtype=float).mean() for part in components])))

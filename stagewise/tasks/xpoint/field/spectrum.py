"""Fields as sums of waves, and the power of B by wavenumber and direction.

The waves are Fourier modes along a periodic axis, and cosines between walls. All functions work on
the last two axes. A wave's amplitude does not depend on the number of samples, so leaving out the
shortest waves, or adding empty ones, gives the same field on another grid.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from stagewise.tasks.xpoint.field.frame import Array, Grid, Indices, derivative, divergence, rms

Modes = NDArray[Any]  # complex, unless both axes are walled

PER_OCTAVE, OCTAVES = 4, 10
RINGS = np.pi * 2.0 ** ((np.arange(PER_OCTAVE * OCTAVES) + 0.5) / PER_OCTAVE - OCTAVES)  # rad/cell
SECTORS = 3  # of equal angle, from waves along x to waves along y
BANDS = np.array([0.63, 1.0, 1.65])  # rad/cell

Stretch = tuple[float, float]  # see isotropic_stretch


def to_modes(values: Array, grid: Grid) -> Modes:
    """Transform samples into the amplitudes of their waves."""
    walled, periodic = grid.axes_by_boundary
    modes = fft.dctn(values, axes=walled, norm="forward")
    return fft.rfftn(modes, axes=periodic, norm="forward") if periodic else modes


def from_modes(modes: Modes, grid: Grid) -> Array:
    walled, periodic = grid.axes_by_boundary
    if periodic:
        sizes = [grid.shape[axis] for axis in periodic]
        modes = fft.irfftn(modes, sizes, axes=periodic, norm="forward")
    return fft.idctn(modes, axes=walled, norm="forward")


def filtered(values: Array, grid: Grid, gain: Array) -> Array:
    return from_modes(to_modes(values, grid) * gain, grid)


def wavenumbers(grid: Grid) -> tuple[Array, Array]:
    """Return the modes' wavenumbers in radians per cell, as a column for x and a row for y."""
    kx, ky = (
        _orders(grid, axis) * np.float32(np.pi * (1 + grid.periodic[axis]) / grid.shape[axis])
        for axis in (0, 1)
    )
    return kx[:, None], ky[None, :]


def resized(grid: Grid, shape: tuple[int, int]) -> Grid:
    """Cover the same domain with another number of samples."""
    spacing = np.multiply(grid.spacing, grid.shape) / shape
    origin = grid.origin + np.where(grid.periodic, 0, (spacing - grid.spacing) / 2)
    return Grid(shape, tuple(origin.tolist()), tuple(spacing.tolist()), grid.periodic)


def resampled(values: Array, grid: Grid, other: Grid) -> Array:
    """Move values to a `resized` grid, keeping the waves that both grids can hold."""
    if other.shape == grid.shape:
        return values
    modes, shared = to_modes(values, grid), []
    for axis in (0, 1):
        held = min(grid.shape[axis], other.shape[axis]) / (1 + grid.periodic[axis])
        old, new = np.abs(_orders(grid, axis)), np.abs(_orders(other, axis))
        shared.append((np.flatnonzero(old < held), np.flatnonzero(new < held)))
    (old_i, new_i), (old_j, new_j) = shared
    shape = (*modes.shape[:-2], len(_orders(other, 0)), len(_orders(other, 1)))
    moved = np.zeros(shape, modes.dtype)
    moved[..., new_i[:, None], new_j] = modes[..., old_i[:, None], old_j]
    return from_modes(moved, other)


def divergent_part(field: Array, grid: Grid) -> Array:
    """Find the gradient (2, nx, ny) that has all the divergence of B, and is normal to walls."""
    walled, periodic = grid.axes_by_boundary
    grid = replace(grid, spacing=(1.0, grid.spacing[1] / grid.spacing[0]))  # to stay within float32
    modes = fft.dstn(divergence(field[0], field[1], grid), axes=walled, norm="forward")
    modes = fft.rfftn(modes, axes=periodic, norm="forward") if periodic else modes
    slopes = []
    for axis, k in enumerate(wavenumbers(grid)):
        if not grid.periodic[axis]:  # sines start one wave later than cosines
            k = k + np.float32(np.pi / grid.shape[axis])
        slopes.append(np.sin(k) / np.float32(grid.spacing[axis]))
    squares = slopes[0] ** 2 + slopes[1] ** 2
    modes /= -np.where(squares > 1e-10 * squares.max(), squares, np.inf)
    if periodic:
        modes = fft.irfftn(modes, [grid.shape[axis] for axis in periodic], periodic, norm="forward")
    potential = fft.idstn(modes, axes=walled, norm="forward")
    return np.stack([_slope(potential, grid, axis) for axis in (0, 1)])


def _slope(potential: Array, grid: Grid, axis: int) -> Array:
    """Take central differences of a sum of sines, which turns its sign beyond a wall."""
    slope = derivative(potential, grid, axis)
    if not grid.periodic[axis]:
        rows, ends = np.moveaxis(potential, axis, 0), np.moveaxis(slope, axis, 0)
        ends[0], ends[-1] = rows[0] + rows[1], -(rows[-2] + rows[-1])
        ends[[0, -1]] /= 2 * grid.spacing[axis]
    return slope


def _orders(grid: Grid, axis: int) -> Array:
    """List how many periods, or between walls half periods, each mode has along an axis."""
    size = grid.shape[axis]
    if not grid.periodic[axis]:
        return np.arange(size, dtype="f4")
    halved = axis == 1 or not grid.periodic[1]
    return np.round((fft.rfftfreq if halved else fft.fftfreq)(size, 1 / size)).astype("f4")


@dataclass(frozen=True)
class Spectrum:
    """The modes' mean power, scaled so that white noise has its variance in every row.

    Both are (SECTORS + 1, rings): a row for each sector of the part of B without divergence, and
    one for the rest. `modes` has how many each mean was taken over, and `weights` leads from a row
    to its share of B's mean square, with the last ring standing for all beyond. `evenness` has,
    for each of BANDS, the median power over the frame by its mean: near 1 for noise, which is
    everywhere, and far less for thin sheets. `divergence_evenness` is the same for the rest, in the
    first band.
    """

    power: Array
    modes: Array
    weights: Array
    evenness: Array
    divergence_evenness: float


@dataclass(frozen=True)
class Solenoidal:
    """The part of B that has no divergence, (2, nx, ny) in multiples of `unit`."""

    field: Array
    unit: float
    grid: Grid
    stretch: Stretch


def isotropic_stretch(field: Array, grid: Grid) -> Stretch:
    """Find the factors on wavenumbers per cell that make them alike in every direction.

    Cells may be oblong because the field's structures are, or for no such reason. So this takes
    the shape of the structures, as far as it lies between a square in cells and one in space.
    """
    dx, dy = np.abs(grid.spacing)
    bx, by = float(field[0].std()), float(field[1].std())
    if not bx or not by:
        return 1.0, 1.0
    ratio = float(np.median([by * dx / (bx * dy), 1, dx / dy]))
    return max(1, 1 / ratio), max(1, ratio)


def polar(grid: Grid, stretch: Stretch) -> tuple[Array, Array]:
    """Give each mode's place among the rings and among the sectors, as fractional indices."""
    kx, ky = wavenumbers(grid)
    kx, ky = np.abs(kx) * np.float32(stretch[0]), np.abs(ky) * np.float32(stretch[1])
    k = np.maximum(np.hypot(kx, ky) / np.float32(RINGS[0]), 1)
    return PER_OCTAVE * np.log2(k), np.arctan2(ky, kx) * (SECTORS / (np.pi / 2)) - 0.5


def nearest_ring(rings: Array) -> Indices:
    """Round places among the rings. All beyond the last ring share the index after it."""
    return np.rint(rings).clip(max=len(RINGS)).astype(int)


def analyse(bx: Array, by: Array, grid: Grid) -> tuple[Solenoidal, Spectrum]:
    """Take the divergence off B, and measure the power of both parts, for an rms of 1."""
    unit = rms(bx, by) or 1.0
    field = np.stack([bx, by], dtype=np.float32) / np.float32(unit)
    divergent = divergent_part(field, grid)
    field -= divergent
    solenoidal = Solenoidal(field, unit, grid, isotropic_stretch(field, grid))
    rings, sectors = polar(grid, solenoidal.stretch)
    bins = np.rint(sectors).clip(0, SECTORS - 1) * (len(RINGS) + 1)
    bins = (bins.astype(int) + nearest_ring(rings)).ravel()
    bins[0] = len(RINGS)  # the mean field is left out, with the waves beyond the last ring

    def binned(values: Array | None = None) -> NDArray[Any]:
        """Sum the modes' values, or count the modes, as (SECTORS, rings)."""
        return np.bincount(bins, values, SECTORS * (len(RINGS) + 1)).reshape(SECTORS, -1)[:, :-1]

    def binned_power(waves: list[Modes]) -> NDArray[Any]:
        return binned(np.abs(waves[0]).ravel() ** 2) + binned(np.abs(waves[1]).ravel() ** 2)

    def evenness(waves: list[Modes], band: float) -> float:
        gain = np.exp(-((rings - float(PER_OCTAVE * np.log2(band / RINGS[0]))) ** 2) / 2)
        local = np.ravel(sum(from_modes(part * gain, grid)[::2, ::2] ** 2 for part in waves))
        return float(np.median(local) / np.log(2) / (local.mean() or 1))

    waves = [to_modes(component, grid) for component in divergent]
    del divergent
    divergent_power = binned_power(waves).sum(axis=0)
    divergence_evenness = evenness(waves, BANDS[0])

    waves = [to_modes(component, grid) for component in solenoidal.field]
    power = np.vstack([binned_power(waves), divergent_power])
    counts = binned()
    modes = np.vstack([counts, counts.sum(axis=0)])
    power *= np.prod(grid.shape) * 2 ** (2 - sum(grid.periodic)) / np.maximum(modes, 1)
    weights = np.append(modes[SECTORS, :-1], bins.size - modes[SECTORS, :-1].sum()) / bins.size / 2
    in_bands = np.array([evenness(waves, band) for band in BANDS])
    return solenoidal, Spectrum(power, modes, weights, in_bands, divergence_evenness)

"""Fields as sums of waves: Fourier modes along a periodic axis, and cosines between walls.

All work on the last two axes. A wave's amplitude does not depend on the number of samples, so
leaving out the shortest waves, or adding empty ones, gives the same field on another grid.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from stagewise.tasks.xpoint.field.frame import Array, Grid
from stagewise.tasks.xpoint.field.physics import derivative, divergence

Modes = NDArray[Any]  # complex, unless both axes are walled


def to_modes(values: Array, grid: Grid) -> Modes:
    walled, periodic = _axes(grid)
    modes = fft.dctn(values, axes=walled, norm="forward")
    return fft.rfftn(modes, axes=periodic, norm="forward") if periodic else modes


def from_modes(modes: Modes, grid: Grid) -> Array:
    walled, periodic = _axes(grid)
    if periodic:
        sizes = [grid.shape[axis] for axis in periodic]
        modes = fft.irfftn(modes, sizes, axes=periodic, norm="forward")
    return fft.idctn(modes, axes=walled, norm="forward")


def filtered(values: Array, grid: Grid, gain: Array) -> Array:
    """Multiply each wave by its gain."""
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
        ours, theirs = _orders(grid, axis), _orders(other, axis)
        held = min(grid.shape[axis], other.shape[axis]) / (1 + grid.periodic[axis])
        shared.append([np.flatnonzero(np.abs(it) < held) for it in (ours, theirs)])
    (old_i, new_i), (old_j, new_j) = shared
    shape = (*modes.shape[:-2], *(len(_orders(other, axis)) for axis in (0, 1)))
    moved = np.zeros(shape, modes.dtype)
    moved[..., new_i[:, None], new_j] = modes[..., old_i[:, None], old_j]
    return from_modes(moved, other)


def divergent_part(field: Array, grid: Grid) -> Array:
    """Find the gradient (2, nx, ny) that has all the divergence of B, and is normal to walls."""
    walled, periodic = _axes(grid)
    grid = replace(grid, spacing=(1.0, grid.spacing[1] / grid.spacing[0]))  # to stay within float32
    modes = fft.dstn(divergence(field[0], field[1], grid), axes=walled, norm="forward")
    modes = fft.rfftn(modes, axes=periodic, norm="forward") if periodic else modes
    # Sines start one wave later than cosines.
    angles = (
        k + np.float32(np.pi / size * (not wraps))
        for k, size, wraps in zip(wavenumbers(grid), grid.shape, grid.periodic, strict=True)
    )
    slopes = [np.sin(k) / np.float32(step) for k, step in zip(angles, grid.spacing, strict=True)]
    squares = slopes[0] ** 2 + slopes[1] ** 2
    modes /= -np.where(squares > 1e-10 * squares.max(), squares, np.inf)
    if periodic:
        modes = fft.irfftn(modes, [grid.shape[it] for it in periodic], periodic, norm="forward")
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


def _axes(grid: Grid) -> tuple[list[int], list[int]]:
    """List the walled axes and the periodic ones, counted from the end."""
    walled, periodic = ([n - 2 for n in (0, 1) if grid.periodic[n] == it] for it in (False, True))
    return walled, periodic


def _orders(grid: Grid, axis: int) -> Array:
    size = grid.shape[axis]
    if not grid.periodic[axis]:
        return np.arange(size, dtype="f4")
    halved = axis == 1 or not grid.periodic[1]
    return np.round((fft.rfftfreq if halved else fft.fftfreq)(size, 1 / size)).astype("f4")

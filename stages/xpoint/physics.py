"""ψ, B and Jz from one another, to second order, on periodic and walled domains."""

import numpy as np
from scipy import fft

from stages.xpoint.frame import Array, Grid


def derivative(values: Array, grid: Grid, axis: int, jump: float = 0.0) -> Array:
    """Central differences, one-sided at walls. `jump` is what `values` gain over one period."""
    step = grid.spacing[axis]
    if not grid.periodic[axis]:
        return np.gradient(values, step, axis=axis, edge_order=2)
    rows = np.moveaxis(values, axis, 0)
    wrapped = np.concatenate([rows[-1:] - jump, rows, rows[:1] + jump])
    return np.moveaxis(wrapped[2:] - wrapped[:-2], 0, axis) / (2 * step)


def field_from_flux(psi: Array, grid: Grid) -> tuple[Array, Array]:
    bx = derivative(psi, grid, 1, flux_per_period(psi, 1))
    by = -derivative(psi, grid, 0, flux_per_period(psi, 0))
    return bx, by


def flux_per_period(psi: Array, axis: int) -> float:
    """What ψ gains over a period: under a mean field B is periodic and ψ is not."""
    rows = np.moveaxis(psi, axis, 0)
    before, after = np.diff(rows[-3:], axis=0), np.diff(rows[:3], axis=0)
    across = (4 * (before[1] + after[0]) - before[0] - after[1]) / 6  # cubic interpolation
    gains = rows[-1] + across - rows[0]
    # A gain that is lost in the scatter of its own estimates is interpolation error.
    return float(gains.mean()) if abs(gains.mean()) > gains.std() else 0.0


def current(bx: Array, by: Array, grid: Grid) -> Array:
    return derivative(by, grid, 0) - derivative(bx, grid, 1)


def divergence(bx: Array, by: Array, grid: Grid) -> Array:
    return derivative(bx, grid, 0) + derivative(by, grid, 1)


def flux_from_field(bx: Array, by: Array, grid: Grid) -> Array:
    """The ψ of zero mean whose slopes fit B best.

    Least squares spreads noise and divergence evenly, where integrating along lines would leave
    streaks. Its normal equations are a Poisson problem, which Fourier modes solve along a periodic
    axis and cosines between walls.
    """
    source, ramp, eigenvalues = np.zeros(grid.shape), np.zeros(grid.shape), np.zeros(grid.shape)
    for axis, slope in enumerate([-by, bx]):
        size, step = grid.shape[axis], grid.spacing[axis]
        rows = np.moveaxis(np.asarray(slope, dtype=float), axis, 0)
        links = (rows + np.roll(rows, -1, axis=0)) / 2  # the slope from each sample to the next
        if grid.periodic[axis]:
            ramp += np.expand_dims(links.mean() * step * np.arange(size), 1 - axis)
        else:
            links[-1] = 0
        source += np.moveaxis(links - np.roll(links, 1, axis=0), 0, axis) / step
        angles = np.pi * np.arange(size) / size * (2 if grid.periodic[axis] else 1)
        eigenvalues += np.expand_dims((2 * np.cos(angles) - 2) / step**2, 1 - axis)
    eigenvalues[0, 0] = np.inf

    walled = [axis for axis in (0, 1) if not grid.periodic[axis]]
    periodic = [axis for axis in (0, 1) if grid.periodic[axis]]
    modes = fft.fftn(fft.dctn(source, axes=walled), axes=periodic) / eigenvalues
    psi = fft.idctn(fft.ifftn(modes, axes=periodic).real, axes=walled) + ramp
    return psi - psi.mean()


def noise_share(bx: Array, by: Array) -> float:
    """An estimate of the white noise on B, as a share of its rms.

    Second differences along both axes leave little of a smooth field and six times the noise. Their
    median ignores current sheets, and is 0.6745 of a normal distribution's deviation.
    """
    ripple = np.diff(np.diff(np.stack([bx, by]), 2, axis=1), 2, axis=2)
    return float(np.median(np.abs(ripple[:, ::3, ::3]))) / 6 / 0.6745 / (rms(bx, by) or 1)


def rms(*components: Array) -> float:
    """The root mean square over all samples of all components."""
    return float(np.sqrt(np.mean([np.square(part, dtype=float).mean() for part in components])))

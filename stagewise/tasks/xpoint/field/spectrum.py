"""The power of B by wavenumber and direction, in few enough numbers to store with a patch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.tasks.xpoint.field.frame import Array, Grid, Indices
from stagewise.tasks.xpoint.field.physics import rms
from stagewise.tasks.xpoint.field.waves import (
    Modes,
    divergent_part,
    from_modes,
    to_modes,
    wavenumbers,
)

PER_OCTAVE, OCTAVES = 4, 10
RINGS = np.pi * 2.0 ** ((np.arange(PER_OCTAVE * OCTAVES) + 0.5) / PER_OCTAVE - OCTAVES)  # rad/cell
SECTORS = 3  # of equal angle, from waves along x to waves along y
BANDS = np.array([0.63, 1.0, 1.65])  # rad/cell

Stretch = tuple[float, float]  # see isotropic_stretch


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
class Curled:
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
    (dx, dy), (bx, by) = np.abs(grid.spacing), (float(part.std()) for part in field)
    if not bx or not by:
        return 1.0, 1.0
    ratio = float(np.median([by * dx / (bx * dy), 1, dx / dy]))
    return max(1, 1 / ratio), max(1, ratio)


def polar(grid: Grid, stretch: Stretch) -> tuple[Array, Array]:
    """Give each mode's place among the rings and among the sectors, as fractional indices."""
    kx, ky = (np.abs(k) * np.float32(it) for k, it in zip(wavenumbers(grid), stretch, strict=True))
    k = np.maximum(np.hypot(kx, ky) / np.float32(RINGS[0]), 1)
    return PER_OCTAVE * np.log2(k), np.arctan2(ky, kx) * (SECTORS / (np.pi / 2)) - 0.5


def nearest_ring(rings: Array) -> Indices:
    """Round places among the rings. All beyond the last ring share the index after it."""
    return np.rint(rings).clip(max=len(RINGS)).astype(int)


def analyse(bx: Array, by: Array, grid: Grid) -> tuple[Curled, Spectrum]:
    """Take the divergence off B, and measure the power of both parts, for an rms of 1."""
    unit = rms(bx, by) or 1.0
    field = np.stack([bx, by], dtype=np.float32) / np.float32(unit)
    divergent = divergent_part(field, grid)
    field -= divergent
    curled = Curled(field, unit, grid, isotropic_stretch(field, grid))
    rings, sectors = polar(grid, curled.stretch)
    bins = np.rint(sectors).clip(0, SECTORS - 1) * (len(RINGS) + 1)
    bins = (bins.astype(int) + nearest_ring(rings)).ravel()
    bins[0] = len(RINGS)  # the mean field is left out, with the waves beyond the last ring

    def summed(values: Array | None = None) -> NDArray[Any]:
        return np.bincount(bins, values, SECTORS * (len(RINGS) + 1)).reshape(SECTORS, -1)[:, :-1]

    def evenness(waves: list[Modes], band: float) -> float:
        gain = np.exp(-((rings - float(PER_OCTAVE * np.log2(band / RINGS[0]))) ** 2) / 2)
        local = np.ravel(sum(from_modes(it * gain, grid)[::2, ::2] ** 2 for it in waves))
        return float(np.median(local) / np.log(2) / (local.mean() or 1))

    waves = [to_modes(it, grid) for it in divergent]
    del divergent
    rest, of_rest = sum(summed(np.abs(it).ravel() ** 2) for it in waves), evenness(waves, BANDS[0])
    waves = [to_modes(it, grid) for it in curled.field]
    by_sector = sum(summed(np.abs(it).ravel() ** 2) for it in waves)
    power, modes = (
        np.vstack([a, np.sum(b, axis=0)]) for a, b in [(by_sector, rest), [summed()] * 2]
    )
    power *= np.prod(grid.shape) * 2 ** (2 - sum(grid.periodic)) / np.maximum(modes, 1)
    weights = np.append(modes[SECTORS, :-1], bins.size - modes[SECTORS, :-1].sum()) / bins.size / 2
    in_bands = np.array([evenness(waves, it) for it in BANDS])
    return curled, Spectrum(power, modes, weights, in_bands, of_rest)

"""The restorer's samples: clean surroundings of a patch, and the same with noise and filtered.

A loader reads each one and draws its random numbers. `finish_batch` then adds the noise and filters
it, for a whole batch and on the device that trains.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from stagewise.core.console import counted, warn
from stagewise.tasks.xpoint.augmentation import (
    SWAP_AXES,
    SYMMETRIES,
    Noise,
    transformed_field,
)
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Indices
from stagewise.tasks.xpoint.field.paths import FRAMES
from stagewise.tasks.xpoint.field.spectrum import (
    PER_OCTAVE,
    RINGS,
    SECTORS,
    Spectrum,
    Stretch,
    analyse,
    polar,
    resized,
    wavenumbers,
)
from stagewise.tasks.xpoint.field.store import FrameStore, Key
from stagewise.tasks.xpoint.labels.denoising import ORDER, NoiseFloor, noise_floor
from stagewise.tasks.xpoint.model.method import Model
from stagewise.tasks.xpoint.model.restorer import (
    BAND,
    coarsening,
    noise_conditions,
    square_cell_weights,
)
from stagewise.tasks.xpoint.patches import PatchStore

RIM = 8  # a sample loses one part in this many at each edge, where the filter saw too little
SMOOTHED = 0.25  # the share of the samples whose field is smoothed first, for larger eddies
CROWDED = 0.4  # the share of particle-in-cell noise that gathers in the sheets, as particles do
WEAKEST = 0.04  # noise, as a share of the strongest
RECIPES = 3000  # for all frames together; estimating a noise takes as long as the rest of a sample
RADII = np.linspace(0, np.pi * 2**0.5, 256, dtype="f4")  # rad/cell, at which spectra are tabulated


@dataclass(frozen=True)
class FrameSummary:
    """What a sample needs to know of its whole frame."""

    spectrum: Spectrum
    unit: float
    stretch: Stretch
    cutoff: float | None  # if the frame has noise of its own


def _summarise(key: Key, frame: Frame) -> tuple[Key, FrameSummary]:
    solenoidal, spectrum = analyse(frame.bx, frame.by, frame.grid)
    floor = noise_floor(spectrum)
    cutoff = float(floor.cutoffs.max()) if floor and floor.share > 0.01 else None
    return key, FrameSummary(spectrum, solenoidal.unit, solenoidal.stretch, cutoff)


class Recipe(NamedTuple):
    """A smoothing and a kind of noise for one frame, and the noise as `predict` would judge it."""

    smoothing: "Smoothing"
    noise: Noise
    share: float
    floor: NoiseFloor


class Ingredients(NamedTuple):
    """A sample's arrays on the network's grid, or a batch's tensors, which have an axis more."""

    modes: Any  # (2, size, size): the cosines of the clean B
    white: Any  # (2, size, size): white noise
    amplitudes: Any  # of the noise's waves, at the RADII
    smoothing: Any  # the gain on the clean B, at the RADII
    crowding: Any  # how far the noise gathers in the sheets
    cutoffs: Any  # (SECTORS,), in octaves above the first ring
    conditions: Any
    error: Any

    def finish_batch(self) -> list[Tensor]:
        """Turn a batch into the bands, conditions and error of `Inputs`, and the clean B."""
        modes, white, amplitudes, smoothing, crowding, cutoffs, conditions, error = self
        size = white.shape[-1]
        waves = _waves(size, white.device)
        clean = waves.summed(modes * _looked_up(smoothing, waves.radii))

        in_sheets = (1 - clean.square().sum(1, keepdim=True) / 2).clamp(min=0)
        density = 1 + crowding[:, None, None, None] * in_sheets
        white = white * (density / density.mean((2, 3), keepdim=True)).sqrt()

        # `restore` takes a frame's divergence off, so the noise must have none, also where it is
        # crowded. A wide network would learn the noise from it, and then do worse on frames.
        noise = torch.view_as_real(torch.fft.rfft2(white))
        noise = noise - waves.normal * (waves.normal * noise).sum(1, keepdim=True)
        noise *= _looked_up(amplitudes, waves.periodic_radii)[..., None]
        noisy = clean + torch.fft.irfft2(torch.view_as_complex(noise.contiguous()), (size, size))

        # The filter of `network_inputs`.
        beyond = waves.octaves - (cutoffs @ waves.sectors).view(-1, 1, size, size)
        kept, longer = (torch.sigmoid(-ORDER * math.log(2) * (beyond + by)) for by in (0, BAND))
        modes = waves.analysed(noisy)
        filtered, shortest = waves.summed(modes * kept), waves.summed(modes * (kept - longer))

        inner = slice(size // RIM, size - size // RIM)
        bands = [band[..., inner, inner] for band in (filtered, shortest, noisy - filtered)]
        return [torch.cat(bands, dim=1), conditions, error, clean[..., inner, inner].contiguous()]


class FieldSamples:
    """Each patch's surroundings on the network's grid, clean and with noise."""

    def __init__(self, patches: PatchStore, settings: Model) -> None:
        self._patches, self._settings, self._size = patches, settings, patches.size
        self._keys, self._centres = patches.places
        with FrameStore(FRAMES) as store:
            self._summaries = dict(store.map_frames(_summarise, dict.fromkeys(self._keys)))
        self._numbers = {key: number for number, key in enumerate(self._summaries)}
        self._recipes: dict[tuple[int, int], Recipe] = {}
        if noisy := sum(summary.cutoff is not None for summary in self._summaries.values()):
            warn(
                f"{FRAMES}: has noise in {counted(noisy, 'frame')} to learn from. The network sees "
                "them filtered, and so can do little better than the filter; train on clean frames"
            )

    def __len__(self) -> int:
        return len(self._keys)

    def sample(self, index: int, rng: np.random.Generator) -> Ingredients:
        smoothing, noise, share, floor = self._recipe(self._keys[index], rng)
        symmetry = int(rng.integers(SYMMETRIES)) if self._settings.symmetries else 0
        if symmetry & SWAP_AXES:
            floor = replace(floor, cutoffs=floor.cutoffs[::-1])
        size = self._size
        clean, zoom = self._surroundings(index, coarsening(floor))
        modes = fft.dct(transformed_field(clean, symmetry), axis=2, norm="forward")[..., :size]
        modes = fft.dct(modes, axis=1, norm="forward")[:, :size]

        # The noise's divergence is taken off ahead of the network, so none is drawn.
        power = replace(noise, divergence=0).power(RADII / zoom) / (1 + noise.divergence)
        is_crowded = not noise.divergence and rng.random() < CROWDED
        return Ingredients(
            modes,
            rng.standard_normal((2, size, size), dtype=np.float32),
            (share * np.sqrt(power) / zoom).astype(np.float32),
            smoothing.gain(RADII / zoom).astype(np.float32),
            np.float32(rng.uniform(1, 8) * is_crowded),
            np.log2(floor.cutoffs * zoom / RINGS[0]).astype(np.float32),
            *noise_conditions(floor, 1 / zoom),
        )

    def _recipe(self, key: Key, rng: np.random.Generator) -> Recipe:
        """Pick one of the frame's recipes, each of which is made once, from a seed of its own."""
        seed = self._numbers[key], int(rng.integers(math.ceil(RECIPES / len(self._summaries))))
        if seed not in self._recipes:
            summary, rng = self._summaries[key], np.random.default_rng(seed)
            smoothing = _drawn_smoothing(summary, rng)
            noise, share = drawn_noise(self._settings, rng)
            power = summary.spectrum.power * smoothing.gain(RINGS) ** 2
            floor = _estimated_floor(replace(summary.spectrum, power=power), noise, share, rng)
            self._recipes[seed] = Recipe(smoothing, noise, share, floor)
        return self._recipes[seed]

    def _surroundings(self, index: int, zoom: float) -> tuple[Array, float]:
        """Read B for a patch whose cells are about `zoom` times as wide, with the true factor."""
        key, size, store = self._keys[index], self._size, self._patches.frames
        summary, grid = self._summaries[key], store.runs[key[0]].grid
        zoom = min(zoom, 2 * max(grid.shape) / size)
        step = max(1, int(zoom / 3))  # what lies between these samples would be dropped anyway
        counts, rows = [], []
        for axis, stretch in enumerate(summary.stretch):
            count = max(size, fft.next_fast_len(round(size * zoom * stretch / step) - 2, real=True))
            counts.append(count)
            rows.append(_rows_around(grid, axis, self._centres[index, axis], count, step))

        coarse = resized(Grid((counts[0], counts[1]), spacing=grid.spacing), (size, size))
        weights = square_cell_weights(coarse) / np.float32(summary.unit)
        zoom = (counts[0] / summary.stretch[0] + counts[1] / summary.stretch[1]) / 2 * step / size
        return store.field_at(key, *rows) * weights, zoom


class Waves(NamedTuple):
    """What `finish_batch` needs of a square grid's cosines and, for noise, of its Fourier modes."""

    to_modes: Tensor  # (size, size), along one axis
    from_modes: Tensor
    radii: Tensor  # the place of each cosine among the RADII
    octaves: Tensor  # above the first ring
    sectors: Tensor  # (SECTORS, size²), the share of each in a cosine's cut-off
    periodic_radii: Tensor
    normal: Tensor  # in which a Fourier mode has divergence; central differences are too coarse

    def analysed(self, fields: Tensor) -> Tensor:
        return self.to_modes @ fields @ self.to_modes.T

    def summed(self, modes: Tensor) -> Tensor:
        return self.from_modes @ modes @ self.from_modes.T


def _looked_up(spectra: Tensor, radii: Tensor) -> Tensor:
    """Spread spectra (batch, RADII) over the modes, as (batch, 1, nx, ny)."""
    return spectra.index_select(1, radii.flatten()).view(-1, 1, *radii.shape)


@cache
def _waves(size: int, device: torch.device) -> Waves:
    walled, periodic = Grid((size, size)), Grid((size, size), periodic=(True, True))
    rings, sectors = polar(walled, (1, 1))
    shares = [np.interp(sectors.ravel(), range(SECTORS), row) for row in np.eye(SECTORS)]
    wave_vectors = np.stack(np.broadcast_arrays(*wavenumbers(periodic)))

    def numbers(values: object) -> Tensor:
        return torch.from_numpy(np.array(values, np.float32)).to(device)

    def radii(grid: Grid) -> Tensor:
        return numbers(np.hypot(*wavenumbers(grid)) / RADII[1]).round().long()

    return Waves(
        numbers(fft.dct(np.eye(size), axis=0, norm="forward")),
        numbers(fft.idct(np.eye(size), axis=0, norm="forward")),
        radii(walled),
        numbers(rings / PER_OCTAVE),
        numbers(shares),
        radii(periodic),
        numbers(wave_vectors / np.hypot(*wave_vectors).clip(1e-6))[..., None],
    )


def _rows_around(grid: Grid, axis: int, centre: float, count: int, step: int) -> Indices:
    """Choose rows around `centre`: wrapped if periodic, and mirrored if the walls are too close."""
    size, span = grid.shape[axis], count * step
    start = int(centre - span / 2)
    if grid.periodic[axis]:
        return (start + step * np.arange(count)) % size
    first, last = sorted((0, size - span))
    rows = (min(max(start, first), last) + step * np.arange(count)) % (2 * size)
    return np.minimum(rows, 2 * size - 1 - rows)


def drawn_noise(settings: Model, rng: np.random.Generator) -> tuple[Noise, float]:
    """Draw a kind of noise and its strength, which is more often high than low."""
    share = settings.noise * WEAKEST ** (rng.random() ** 1.6)
    if rng.random() >= settings.correlated_share:
        return Noise(), share
    blur = settings.noise_length * rng.uniform(0.25, 1)
    if rng.random() < 0.25:
        return Noise(blur), share
    slope = rng.uniform(0.5, 2.6)
    knee = 0.15 * 5 ** rng.random()
    rise = 2 * int(rng.integers(2))
    blur = 0.7 * blur if rng.random() < 0.4 else 0.0
    return Noise(blur, slope, knee, rise, divergence=0), share


def _estimated_floor(
    clean: Spectrum, noise: Noise, share: float, rng: np.random.Generator
) -> NoiseFloor:
    """Estimate the noise as `predict` would from the whole frame, with the errors that it makes."""
    power = share**2 * noise.power(RINGS)
    scatter = np.exp(rng.standard_normal(clean.power.shape) / np.sqrt(clean.modes.clip(2)))
    added = np.outer([1] * SECTORS + [noise.divergence], power) * scatter * (clean.modes > 0)
    noisy = Spectrum(clean.power + added, clean.modes, clean.weights, np.array([0, 0, 1.0]), 1.0)
    return noise_floor(noisy) or NoiseFloor(power + 1e-12, share, np.full(SECTORS, np.pi))


@dataclass(frozen=True)
class Smoothing:
    """A low-pass filter for the clean field. Without a cut-off, it changes nothing."""

    cutoff: float | None  # rad/cell
    order: float
    scale: float = 1.0  # that keeps the rms

    def gain(self, k: Array) -> Array:
        return self.scale / (1 + (k / (self.cutoff or np.inf)) ** self.order)


def _drawn_smoothing(summary: FrameSummary, rng: np.random.Generator) -> Smoothing:
    """Take off a frame's own noise if it has any, or else now and then its smaller eddies."""
    variances = summary.spectrum.power[:SECTORS].mean(axis=0) * summary.spectrum.weights
    if summary.cutoff or rng.random() >= SMOOTHED or not variances.any():
        return Smoothing(summary.cutoff, ORDER)
    eddies = np.exp(np.average(np.log(RINGS), weights=variances))
    smoothing = Smoothing(0.8 * eddies * 5 ** rng.random(), rng.uniform(2, 6))
    kept = float(np.average(smoothing.gain(RINGS) ** 2, weights=variances))
    return replace(smoothing, scale=kept**-0.5)

"""The restorer's training samples: a patch's surroundings on its grid, clean and with noise."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.fft import next_fast_len

from stagewise.core.console import counted, warn
from stagewise.tasks.xpoint.dataset.augmentation import (
    SWAP_AXES,
    SYMMETRIES,
    Noise,
    transformed_field,
)
from stagewise.tasks.xpoint.dataset.patches import PatchStore
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Indices
from stagewise.tasks.xpoint.field.spectrum import (
    RINGS,
    SECTORS,
    Solenoidal,
    Spectrum,
    Stretch,
    analyse,
    filtered,
    resampled,
    resized,
    wavenumbers,
)
from stagewise.tasks.xpoint.field.store import FrameStore, Key
from stagewise.tasks.xpoint.labels.denoising import ORDER, NoiseFloor, noise_floor
from stagewise.tasks.xpoint.model.method import Model
from stagewise.tasks.xpoint.model.restorer import coarsening, network_inputs, square_cell_weights

RIM = 8  # a sample loses one part in this many at each edge, where the filter saw too little
SMOOTHED = 0.25  # the share of the samples whose field is smoothed first, for larger eddies
CROWDED = 0.4  # the share of particle-in-cell noise that gathers in the sheets, as particles do
WEAKEST = 0.04  # noise, as a share of the strongest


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


class FieldSamples:
    def __init__(self, patches: PatchStore, frames: Path, settings: Model) -> None:
        self._path, self._settings, self._size = frames, settings, patches.size
        self._keys, self._centres = patches.places()
        self._stores: dict[int, FrameStore] = {}  # by process, as HDF5 does not survive a fork
        with FrameStore(frames) as store:
            self._summaries = dict(store.map_frames(_summarise, dict.fromkeys(self._keys)))
        if noisy := sum(summary.cutoff is not None for summary in self._summaries.values()):
            warn(
                f"{frames}: has noise in {counted(noisy, 'frame')} to learn from. The network sees "
                "them filtered, and so can do little better than the filter; train on clean frames"
            )

    def __len__(self) -> int:
        return len(self._keys)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stores": {}}

    def sample(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        """Return the bands, conditions and error of `Inputs`, and the clean B."""
        summary, grid = self._summaries[self._keys[index]], Grid((self._size, self._size))
        smoothing = _drawn_smoothing(summary, rng)
        noise, share = drawn_noise(self._settings, rng)
        floor = _estimated_floor(smoothing.spectrum(summary.spectrum), noise, share, rng)

        clean, zoom = self._surroundings(index, coarsening(floor))
        clean = smoothing.field(clean, grid, zoom)
        symmetry = int(rng.integers(SYMMETRIES)) if self._settings.symmetries else 0
        clean = transformed_field(clean, symmetry)
        if symmetry & SWAP_AXES:
            floor = replace(floor, cutoffs=floor.cutoffs[::-1])

        # The noise's divergence is taken off ahead of the network, so none is drawn.
        added = replace(noise, divergence=0).draw(grid, rng, zoom)
        added *= share / np.sqrt(1 + noise.divergence)
        if not noise.divergence and rng.random() < CROWDED:
            density = 1 + rng.uniform(1, 8) * (1 - np.square(clean).sum(axis=0) / 2).clip(0)
            added *= np.sqrt(density / density.mean())
        inputs = network_inputs(Solenoidal(clean + added, 1, grid, (1 / zoom, 1 / zoom)), floor)

        rim = self._size // RIM
        side = self._size - 2 * rim
        i, j = (slice(start, start + side) for start in rng.integers(rim, size=2) + rim // 2)
        return inputs.bands[:, i, j], inputs.conditions, inputs.error, clean[:, i, j]

    def _surroundings(self, index: int, zoom: float) -> tuple[Array, float]:
        """Read B around a patch in cells about `zoom` times as wide, and return the true factor."""
        key, size, store = self._keys[index], self._size, self._store()
        summary, grid = self._summaries[key], store.runs[key[0]].grid
        zoom = min(zoom, 2 * max(grid.shape) / size)
        step = max(1, int(zoom / 3))  # what lies between these samples would be dropped anyway
        counts, rows = [], []
        for axis, stretch in enumerate(summary.stretch):
            count = max(size, next_fast_len(round(size * zoom * stretch / step) - 2, real=True))
            counts.append(count)
            rows.append(_rows_around(grid, axis, self._centres[index, axis], count, step))

        window = Grid((counts[0], counts[1]), spacing=grid.spacing)
        coarse = resized(window, (size, size))
        field = resampled(store.field_at(key, *rows) / np.float32(summary.unit), window, coarse)
        zoom = float(np.mean(np.divide(counts, summary.stretch))) * step / size
        return field * square_cell_weights(coarse), zoom

    def _store(self) -> FrameStore:
        if os.getpid() not in self._stores:
            self._stores[os.getpid()] = FrameStore(self._path)
        return self._stores[os.getpid()]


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

    def spectrum(self, whole: Spectrum) -> Spectrum:
        return replace(whole, power=whole.power * self.gain(RINGS) ** 2)

    def field(self, field: Array, grid: Grid, zoom: float) -> Array:
        if not self.cutoff:
            return field
        gain = self.gain(np.hypot(*wavenumbers(grid)) / zoom).astype(np.float32)
        return filtered(field, grid, gain)


def _drawn_smoothing(summary: FrameSummary, rng: np.random.Generator) -> Smoothing:
    """Take off a frame's own noise if it has any, or else now and then its smaller eddies."""
    variances = summary.spectrum.power[:SECTORS].mean(axis=0) * summary.spectrum.weights
    if summary.cutoff or rng.random() >= SMOOTHED or not variances.any():
        return Smoothing(summary.cutoff, ORDER)
    eddies = np.exp(np.average(np.log(RINGS), weights=variances))
    smoothing = Smoothing(0.8 * eddies * 5 ** rng.random(), rng.uniform(2, 6))
    kept = float(np.average(smoothing.gain(RINGS) ** 2, weights=variances))
    return replace(smoothing, scale=kept**-0.5)

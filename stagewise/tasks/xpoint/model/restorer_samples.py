"""Training samples: the surroundings of a patch on the network's grid, clean and with noise."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.fft import next_fast_len

from stagewise.core.console import counted, warn
from stagewise.tasks.xpoint.dataset.augmentation import SYMMETRIES, Noise, transformed_field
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
from stagewise.tasks.xpoint.model.restorer import coarsening, inputs, square_cell_weights

RIM = 8  # a sample loses one part in this many at each edge, where the filter saw too little
SMOOTHED = 0.25  # the share of the samples whose field is smoothed first, for larger eddies
CROWDED = 0.4  # the share of particle-in-cell noise that gathers in the sheets, as particles do
WEAKEST = 0.04  # noise, as a share of the strongest


@dataclass(frozen=True)
class _Known:
    """What a sample needs to know of its whole frame."""

    spectrum: Spectrum
    unit: float
    stretch: Stretch
    cutoff: float | None  # if the frame has noise of its own


def drawn_noise(settings: Model, rng: np.random.Generator) -> tuple[Noise, float]:
    """Draw a kind of noise and its strength, which is more often high than low."""
    share = settings.noise * WEAKEST ** (rng.random() ** 1.6)
    if rng.random() >= settings.correlated_share:
        return Noise(), share
    blur = settings.noise_length * rng.uniform(0.25, 1)
    if rng.random() < 0.25:
        return Noise(blur), share
    slope, knee, rise = rng.uniform(0.5, 2.6), 0.15 * 5 ** rng.random(), 2 * int(rng.integers(2))
    return Noise(0.7 * blur * (rng.random() < 0.4), slope, knee, rise, divergence=0), share


class FieldSamples:
    def __init__(self, patches: PatchStore, frames: Path, settings: Model) -> None:
        self._path, self._settings, self._size = frames, settings, patches.size
        self._keys, self._centres = patches.places()
        self._stores: dict[int, FrameStore] = {}  # by process, as HDF5 does not survive a fork
        with FrameStore(frames) as store:
            self._known = dict(store.map_frames(_study, dict.fromkeys(self._keys)))
        if noisy := sum(it.cutoff is not None for it in self._known.values()):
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
        known, grid = self._known[self._keys[index]], Grid((self._size,) * 2)
        smoothing = _Smoothing.drawn(known, rng)
        noise, share = drawn_noise(self._settings, rng)
        floor = _as_estimated(smoothing.spectrum(known.spectrum), noise, share, rng)
        clean, zoom = self._surroundings(index, coarsening(floor))
        clean = smoothing.field(clean, grid, zoom)
        symmetry = int(rng.integers(SYMMETRIES)) if self._settings.symmetries else 0
        clean, swapped = transformed_field(clean, symmetry)
        floor = replace(floor, cutoffs=floor.cutoffs[::-1]) if swapped else floor

        # The noise's divergence is taken off ahead of the network, so none is drawn.
        drawn = replace(noise, divergence=0).draw(grid, rng, zoom)
        drawn *= share / np.sqrt(1 + noise.divergence)
        if not noise.divergence and rng.random() < CROWDED:
            density = 1 + rng.uniform(1, 8) * (1 - np.square(clean).sum(axis=0) / 2).clip(0)
            drawn *= np.sqrt(density / density.mean())
        seen = inputs(Solenoidal(clean + drawn, 1, grid, (1 / zoom, 1 / zoom)), floor)
        rim = self._size // RIM
        i, j = (slice(n, n + self._size - 2 * rim) for n in rng.integers(rim, size=2) + rim // 2)
        return seen.bands[:, i, j], seen.conditions, seen.error, clean[:, i, j]

    def _surroundings(self, index: int, zoom: float) -> tuple[Array, float]:
        """Read B around a patch in cells about `zoom` times as wide, and return the true factor."""
        key, size = self._keys[index], self._size
        if not (store := self._stores.get(os.getpid())):
            store = self._stores[os.getpid()] = FrameStore(self._path)
        known, grid = self._known[key], store.runs[key[0]].grid
        zoom = min(zoom, 2 * max(grid.shape) / size)
        step = max(1, int(zoom / 3))  # what lies between these samples would be dropped anyway
        counts = [next_fast_len(round(size * zoom * it / step) - 2, True) for it in known.stretch]
        counts = [max(it, size) for it in counts]
        rows = [
            _rows(grid, axis, self._centres[index, axis], counts[axis], step) for axis in (0, 1)
        ]
        window = Grid((counts[0], counts[1]), spacing=grid.spacing)
        coarse = resized(window, (size, size))
        field = resampled(store.field_at(key, *rows) / np.float32(known.unit), window, coarse)
        zoom = float(np.mean(np.divide(counts, known.stretch))) * step / size
        return field * square_cell_weights(coarse), zoom


def _rows(grid: Grid, axis: int, centre: float, count: int, step: int) -> Indices:
    """Choose rows around `centre`: wrapped if periodic, and mirrored if the walls are too close."""
    size, span = grid.shape[axis], count * step
    start = int(centre - span / 2)
    if grid.periodic[axis]:
        return (start + step * np.arange(count)) % size
    first, last = sorted((0, size - span))
    rows = (min(max(start, first), last) + step * np.arange(count)) % (2 * size)
    return np.minimum(rows, 2 * size - 1 - rows)


def _study(key: Key, frame: Frame) -> tuple[Key, _Known]:
    curled, spectrum = analyse(frame.bx, frame.by, frame.grid)
    floor = noise_floor(spectrum)
    cutoff = float(floor.cutoffs.max()) if floor and floor.share > 0.01 else None
    return key, _Known(spectrum, curled.unit, curled.stretch, cutoff)


def _as_estimated(
    clean: Spectrum, noise: Noise, share: float, rng: np.random.Generator
) -> NoiseFloor:
    """Estimate the noise as `predict` would from the whole frame, with the errors that it makes."""
    power = share**2 * noise.power(RINGS)
    scatter = np.exp(rng.standard_normal(clean.power.shape) / np.sqrt(clean.modes.clip(2)))
    added = np.outer([1] * SECTORS + [noise.divergence], power) * scatter * (clean.modes > 0)
    noisy = Spectrum(clean.power + added, clean.modes, clean.weights, np.array([0, 0, 1.0]), 1.0)
    estimate = noise_floor(noisy)
    return estimate or NoiseFloor(power + 1e-12, share, np.full(SECTORS, np.pi))


@dataclass(frozen=True)
class _Smoothing:
    cutoff: float | None  # rad/cell
    order: float
    scale: float = 1.0  # that keeps the rms

    @classmethod
    def drawn(cls, known: _Known, rng: np.random.Generator) -> "_Smoothing":
        variances = known.spectrum.power[:SECTORS].mean(axis=0) * known.spectrum.weights
        if known.cutoff or rng.random() >= SMOOTHED or not variances.any():
            return cls(known.cutoff, ORDER)
        eddies = np.exp(np.average(np.log(RINGS), weights=variances))
        chosen = cls(0.8 * eddies * 5 ** rng.random(), rng.uniform(2, 6))
        kept = float(np.average(chosen._gain(RINGS) ** 2, weights=variances))
        return replace(chosen, scale=kept**-0.5)

    def spectrum(self, whole: Spectrum) -> Spectrum:
        return replace(whole, power=whole.power * self._gain(RINGS) ** 2)

    def field(self, field: Array, grid: Grid, zoom: float) -> Array:
        if not self.cutoff:
            return field
        gain = self._gain(np.hypot(*wavenumbers(grid)) / zoom).astype(np.float32)
        return filtered(field, grid, gain)

    def _gain(self, k: Array) -> Array:
        return self.scale / (1 + (k / (self.cutoff or np.inf)) ** self.order)

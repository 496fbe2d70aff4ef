"""The U-Net that corrects the classical filter: its inputs, loss and samples, and its use.

It works on a grid of its own, on which the filter's cut-off is always about the same number of
cells. So every resolution and every level of noise look alike to it.
"""

import os
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor, nn
from torch.nn import functional

from stagewise.core.console import counted, warn
from stagewise.nn.tiling import tiled
from stagewise.tasks.xpoint.augmentation import SWAP_AXES, SYMMETRIES, Noise, transformed_field
from stagewise.tasks.xpoint.dataset import PatchStore, component_weights
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Indices, with_field
from stagewise.tasks.xpoint.field.paths import FRAMES
from stagewise.tasks.xpoint.field.spectrum import (
    RINGS,
    SECTORS,
    Solenoidal,
    Spectrum,
    Stretch,
    analyse,
    divergent_part,
    filtered,
    resampled,
    resized,
    wavenumbers,
)
from stagewise.tasks.xpoint.field.store import FrameStore, Key
from stagewise.tasks.xpoint.labels.denoising import (
    ORDER,
    NoiseFloor,
    excess_divergence,
    gain,
    lost_modes,
    noise_floor,
    noise_of,
    octaves_beyond,
)
from stagewise.tasks.xpoint.model.method import Model

CUTOFF = 1.4  # radians per cell of the network's grid
BAND = 0.7  # octaves below the cut-off
CHANNELS, CONDITIONS = 6, 6
BAND_SCALES = 0.25, 0.25, 0.6, 0.6  # that bring the bands to about 1, in units of the error
WEAK_FIELD = 0.4  # of the frame's rms: the loss counts mostly below it, where the nulls are
ROUNDED = 0.1  # of the squared error; below it the loss is quadratic, and above it linear
HALO = 16  # cells around a tile; about as far as a training sample lets the network look
FEWEST_CELLS = 16  # along an axis of the network's grid
# The axes to mirror, and the signs that Bx and By then get.
MIRRORS = ((), (1, 1)), ((2, 3), (1, 1)), ((2,), (1, -1)), ((3,), (1, -1))
# For the training samples:
RIM = 8  # a sample loses one part in this many at each edge, where the filter saw too little
SMOOTHED = 0.25  # the share of the samples whose field is smoothed first, for larger eddies
CROWDED = 0.4  # the share of particle-in-cell noise that gathers in the sheets, as particles do
WEAKEST = 0.04  # noise, as a share of the strongest


@dataclass(frozen=True)
class Inputs:
    """What the network sees of a noisy field."""

    bands: Array  # (6, nx, ny): B after the filter, its shortest waves, and what was taken off
    conditions: Array  # (6,), on the noise and the cut-offs
    error: np.float32  # about that of the filtered B


def network_inputs(noisy: Solenoidal, floor: NoiseFloor) -> Inputs:
    """Filter a field on the network's grid. Its `stretch` leads to the wavenumbers of `floor`."""
    beyond = octaves_beyond(noisy, floor.cutoffs)
    kept = gain(beyond)
    gains = np.stack([kept, kept - gain(beyond + BAND)])
    bands = np.empty((CHANNELS, *noisy.grid.shape), dtype=np.float32)
    for axis, component in enumerate(noisy.field):  # one at a time, to spare memory
        bands[axis:4:2] = filtered(component, noisy.grid, gains)
        bands[4 + axis] = component - bands[axis]

    cutoff = np.log(floor.cutoffs).mean()
    noise = np.interp(cutoff + np.array([-0.5, 0, 0.5]), np.log(RINGS), np.log(floor.power))
    error = np.float32(np.exp(noise[1] / 2 + cutoff) / 5)
    cutoffs = 2 * np.log(floor.cutoffs / np.mean(noisy.stretch) / CUTOFF)
    conditions = np.array([np.log(error) / 2 + 1.5, *(noise[::2] - noise[1]), *cutoffs], "f4")
    return Inputs(bands, conditions.clip(-4, 4), error)


def coarsening(floor: NoiseFloor) -> float:
    """Choose how many of the frame's cells make one of the network's."""
    return max(1.0, CUTOFF / float(floor.cutoffs.max()))


def square_cell_weights(grid: Grid) -> Array:
    """Return the factors (2, 1, 1) that give B as it would be if the cells were square."""
    weights = component_weights(grid)
    return (weights / np.sqrt(np.abs(weights.prod()))).astype(np.float32)[:, None, None]


class Block(nn.Module):
    """Two residual steps. Batch normalisation would hide how strong the noise is."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.second = nn.ModuleList(_faint(nn.Conv2d(width, width, 3, padding=1)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        for first, second in zip(self.first, self.second, strict=True):
            x = x + second(functional.relu(first(x), inplace=True))
        return x


class Restorer(nn.Module):
    """A residual U-Net with no layers at full resolution: each 2×2 cells are one, wider, place."""

    scales: Tensor

    def __init__(self, settings: Model) -> None:
        super().__init__()
        levels = max(1, settings.depth - 1)
        widths = [(4 + 2 * level) * settings.width for level in range(levels)]
        steps = list(pairwise(widths))
        self.stride = 2**levels
        self.register_buffer("scales", torch.tensor(BAND_SCALES)[:, None, None], persistent=False)
        self.stem = nn.Conv2d(CHANNELS, widths[0], 4, stride=2, padding=1)
        self.condition = nn.Sequential(
            nn.Linear(CONDITIONS, 32), nn.SiLU(), _faint(nn.Linear(32, widths[0]))
        )
        self.down = nn.ModuleList(Block(width) for width in widths)
        self.pool = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in steps)
        self.dropout = nn.Dropout2d(settings.dropout)
        self.spread = nn.ModuleList(nn.Conv2d(coarse, 4 * fine, 1) for fine, coarse in steps)
        self.up = nn.ModuleList(Block(width) for width in widths[:-1])
        self.head = _faint(nn.Conv2d(widths[0], 4 * 3, 1))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, bands: Tensor, conditions: Tensor, error: Tensor) -> Tensor:
        """Map a batch of `Inputs` to (batch, 3, nx, ny): Bx, By, and the log of their error."""
        nx, ny = bands.shape[2:]
        error = error[:, None, None, None]
        ripples = bands[:, 2:] * (self.scales / error)
        x = torch.cat([bands[:, :2].clamp(-4, 4), ripples * torch.rsqrt(1 + ripples**2 / 25)], 1)
        x = functional.pad(x, (0, -ny % self.stride, 0, -nx % self.stride))
        x = self.stem(x.contiguous(memory_format=torch.channels_last))
        x = x + self.condition(conditions)[..., None, None]

        skips = []
        for level, block in enumerate(self.down):
            x = block(self.pool[level - 1](x) if level else x)
            skips.append(x)
        x = self.dropout(x)
        for level in reversed(range(len(self.up))):
            x = self.up[level](skips[level] + functional.pixel_shuffle(self.spread[level](x), 2))

        # Only the correction passes through 16 bits, so their rounding is small beside the noise.
        change = functional.pixel_shuffle(self.head(x), 2)[..., :nx, :ny].float()
        return torch.cat([bands[:, :2] + error * change[:, :2], error.log() + change[:, 2:]], 1)


def _faint(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    """Start a layer small, so that the untrained network is nearly the filter."""
    with torch.no_grad():
        for weights in layer.parameters():
            weights.mul_(0.2)
    return layer


def weak_field_weights(clean: Tensor) -> Tensor:
    """Weigh each cell of B (…, 2, nx, ny), in units of its rms, by how weak the field is there."""
    return 1 / (1 + clean.square().sum(-3) / WEAK_FIELD**2)


def restoring_loss(output: Tensor, batch: list[Tensor]) -> tuple[Tensor, float]:
    """Sum each sample's error over that of the filter, so that a mean of 1 is no gain.

    The network's estimate of its own error learns alongside, by a likelihood that adds nothing to
    the value of the loss.
    """
    bands, _, error, clean = batch
    weights = weak_field_weights(clean)
    floor = ROUNDED * error[:, None, None] ** 2

    def error_of(field: Tensor) -> Tensor:
        return ((field - clean).square().sum(1) + floor).sqrt()

    def weighted(values: Tensor) -> Tensor:
        return (weights * values).sum((1, 2))

    network_error, filter_error = error_of(output[:, :2]), error_of(bands[:, :2])
    likelihood = 0.1 * (output[:, 2] + network_error.detach() * torch.exp(-output[:, 2]))
    surprise = weighted(likelihood) / weights.sum((1, 2))
    losses = weighted(network_error) / weighted(filter_error) + surprise - surprise.detach()
    return losses.sum(), len(clean)


@dataclass(frozen=True)
class Restored:
    """A frame with its noise taken off."""

    frame: Frame
    grid: Grid  # the network's
    error: Array  # of B on that grid, in the file's units, as the network estimates it


def restore(model: nn.Module, frame: Frame, network_alone: bool = False) -> Restored | None:
    """Take the noise off a frame of any size, or return None if it shows none.

    Strong modes that the network loses are put back, unless it is to be checked alone.
    """
    noisy, spectrum = analyse(frame.bx, frame.by, frame.grid)
    floor = noise_of(frame, spectrum)
    if not floor:
        return None
    stretch, unit = noisy.stretch, np.float32(noisy.unit)
    noisy = _coarsened(noisy, coarsening(floor))
    grid = noisy.grid
    output = _tiled_output(model, network_inputs(noisy, floor), grid)
    del noisy  # here and below, as a frame may take gigabytes

    field = resampled(output[:2] / square_cell_weights(grid), grid, frame.grid)
    error = np.exp(output[2]) * unit
    del output
    field -= divergent_part(field, frame.grid)
    field *= unit
    field += excess_divergence(frame, stretch, spectrum, floor.power)
    if not network_alone:
        field += lost_modes(frame, field, stretch, floor.power)
    return Restored(with_field(frame, field), grid, error)


def _coarsened(noisy: Solenoidal, zoom: float) -> Solenoidal:
    """Move a field to the network's grid, whose cells are about `zoom` times as wide."""
    sizes = []
    for size, stretch in zip(noisy.grid.shape, noisy.stretch, strict=True):
        wanted = next_fast_len(round(0.97 * size / zoom / stretch), real=True)
        sizes.append(min(size, max(FEWEST_CELLS, wanted)))
    grid = resized(noisy.grid, (sizes[0], sizes[1]))
    field = resampled(noisy.field, noisy.grid, grid) * square_cell_weights(grid)
    along_x, along_y = np.multiply(noisy.stretch, grid.shape) / noisy.grid.shape
    return Solenoidal(field, noisy.unit, grid, (along_x, along_y))


def _tiled_output(model: nn.Module, inputs: Inputs, grid: Grid) -> Array:
    """Average the output over mirrorings and the sign of B, which the physics does not tell."""

    def averaged(bands: Tensor) -> Tensor:
        conditions, error = bands.new_tensor(inputs.conditions), bands.new_tensor(inputs.error)
        total = torch.zeros(())
        for axes, signs in MIRRORS:
            factors = bands.new_tensor([*signs * 3, 1])[:, None, None]  # the bands', and an error's
            output = model(bands.flip(axes) * factors[:-1], conditions[None], error[None])
            total = total + output.flip(axes) * factors[-3:]
        return total / len(MIRRORS)

    return tiled(model, inputs.bands, grid.periodic, reach=HALO, forward=averaged)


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
    """Each patch's surroundings on the network's grid, clean and with noise."""

    def __init__(self, patches: PatchStore, settings: Model) -> None:
        self._settings, self._size = settings, patches.size
        self._keys, self._centres = patches.places()
        self._stores: dict[int, FrameStore] = {}  # by process, as HDF5 does not survive a fork
        with FrameStore(FRAMES) as store:
            self._summaries = dict(store.map_frames(_summarise, dict.fromkeys(self._keys)))
        if noisy := sum(summary.cutoff is not None for summary in self._summaries.values()):
            warn(
                f"{FRAMES}: has noise in {counted(noisy, 'frame')} to learn from. The network sees "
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
        power = summary.spectrum.power * smoothing.gain(RINGS) ** 2
        floor = _estimated_floor(replace(summary.spectrum, power=power), noise, share, rng)

        clean, zoom = self._surroundings(index, coarsening(floor))
        if smoothing.cutoff:
            gains = smoothing.gain(np.hypot(*wavenumbers(grid)) / zoom)
            clean = filtered(clean, grid, gains.astype(np.float32))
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
        if os.getpid() not in self._stores:
            self._stores[os.getpid()] = FrameStore(FRAMES)
        key, size, store = self._keys[index], self._size, self._stores[os.getpid()]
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

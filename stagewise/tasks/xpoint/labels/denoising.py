"""The classical way to take noise off B: drop the noise's divergence, and the short waves.

The cut is steep, where a Gaussian would also flatten the eddies and so move their nulls.

Where to cut is read from the spectrum. A field's power falls ever more steeply towards short waves.
Noise shows as a shelf, where the fall eases again, and it is the same in every direction, which a
current sheet is not. It may also have divergence, which the field has not, and it fills the frame,
where the field's short waves do not.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import convolve1d

from stagewise.tasks.xpoint.field.frame import Array, Frame, noise_share, rms, with_field
from stagewise.tasks.xpoint.field.spectrum import (
    BANDS,
    PER_OCTAVE,
    RINGS,
    SECTORS,
    Solenoidal,
    Spectrum,
    Stretch,
    analyse,
    divergent_part,
    filtered,
    from_modes,
    nearest_ring,
    polar,
    to_modes,
)
from stagewise.tasks.xpoint.labels.options import Denoise

# Telling noise from field:
LONGEST_SHELF = 0.5  # rad/cell: on longer waves, a shelf is taken for the field's own
STEEPEST_SHELF = 3.2  # the power of k that it falls with
EASING = 0.8  # by which that power must be less than on some longer waves
STEEPEST_NOISE, KNEE = 2.0, 0.3  # how the noise is taken to go on beneath the field
MOST_DIVERGENCE = 0.15  # of all power; more is no noise, but a slice of a 3-D field
EVEN, FAIRLY_EVEN, PATCHY = 0.85, 0.7, 0.08  # a band is all noise, mostly, or not at all
FAINT, COVERED = 0.012, 0.1  # the limits for noise that shows by its divergence alone
PROMINENCE = 30  # of a field's peak over smooth noise; with less, the "noise" is a coarse field
FAINTEST = 0.002  # as a share of the field's rms; with less noise, a frame is clean
OVERTONE = 7  # rings from a wave to one of three times its wavenumber
MOST_UNEQUAL = 4  # the ratio of two sectors' cut-offs

# Filtering:
ORDER = 8  # the power of k that the gain falls with, about as a field's own spectrum does
STANDS_OUT = 3  # times the noise's power, beside the scatter of few modes
STRONG = 50  # times the noise's power, which no single mode of noise reaches
REAL_MEAN = 4  # standard errors, from which a mean field is the frame's own
NEARBY = np.mgrid[-6:7:3, -6:7:3].T.reshape(-1, 1, 2)  # steps from a mode to those around it
LEAST_RIPPLE = 0.01  # the share of even smooth noise that shows from sample to sample


@dataclass(frozen=True)
class NoiseFloor:
    power: Array  # (rings,), of the noise without divergence
    share: float  # the rms of all the noise, over that of the rest
    cutoffs: Array  # (SECTORS,), in rad/cell: where the field's power falls below the noise's


def noise_floor(spectrum: Spectrum, faintest: float = FAINTEST) -> NoiseFloor | None:
    """Estimate the noise, or return None if none shows above the share `faintest`."""
    if not spectrum.power.any():
        return None
    power, modes = _pooled(spectrum)
    sectors, divergent = power[:SECTORS], power[SECTORS]

    def share(noise: Array) -> float:
        of_noise = (noise + np.minimum(divergent, noise)) @ spectrum.weights
        return float(np.sqrt(of_noise / max(1 - of_noise, 0.01)))

    # Noise with divergence has as much power without, so that the one measures the other.
    as_divergent = np.where(RINGS < KNEE, divergent[RINGS < KNEE][-1], divergent)
    noise = _uncovered(replace(spectrum, power=power, modes=modes), as_divergent)
    if noise is None or spectrum.evenness[-1] < _least_evenness(share(noise)):
        is_noise = _is_noise(power, spectrum.divergence_evenness)
        if not (is_noise and FAINT < share(as_divergent) < COVERED):
            return None
        noise = as_divergent
    if share(noise) < faintest:
        return None
    # Where the shortest waves are all noise, a sector that stays above it has more of it, as one
    # does in oblong cells.
    excess = (sectors / noise)[:, -4:].min(axis=1)
    levels = np.where((spectrum.evenness[-1] > EVEN) & (excess > 2), excess, 1)
    cutoffs = np.empty(SECTORS)
    for sector, level in enumerate(levels):
        cutoffs[sector] = _cutoff(sectors[sector], modes[sector], level * noise)
    return NoiseFloor(noise, share(noise), cutoffs.clip(cutoffs.max() / MOST_UNEQUAL))


def _uncovered(pooled: Spectrum, as_divergent: Array) -> Array | None:
    """Estimate the noise's power from the short waves on which it exceeds the field, if any."""
    sectors, divergent, evenness = pooled.power[:SECTORS], pooled.power[SECTORS], pooled.evenness
    quiet = sectors <= sectors.min(axis=0) * (1.1 + 4 / np.sqrt(pooled.modes[:SECTORS]))
    lowest = (sectors * quiet).sum(axis=0) / quiet.sum(axis=0)
    falls = _fall(lowest)
    steepest = np.maximum.accumulate(np.maximum(falls, _fall(sectors.mean(axis=0))))
    short = RINGS >= LONGEST_SHELF
    on_shelf = short & (falls < STEEPEST_SHELF) & (falls < steepest - EASING)
    even = BANDS[np.minimum.accumulate(evenness[::-1])[::-1] > EVEN]
    all_noise = short & (divergent > lowest / 2) & (RINGS[-1] > RINGS)
    all_noise &= divergent @ pooled.weights < MOST_DIVERGENCE
    all_noise &= evenness[-1] > FAIRLY_EVEN  # walls and thin sheets feign divergence
    if on_shelf.any():
        first = on_shelf & (np.cumsum(np.diff(on_shelf, prepend=False)) == 1)
        # Where it is flattest, but rather near the field than far from it.
        ring = int(np.where(first, falls + np.log2(RINGS) / 3, np.inf).argmin())
    elif all_noise.any():
        ring = int(all_noise.argmax())
    elif len(even):
        ring = int(np.searchsorted(RINGS, even[0])) - 1
    else:
        return None

    if all_noise.sum() >= (1 if divergent[ring] > lowest[ring] / 4 else 3):
        return as_divergent
    cliffs = (lowest[:-2] > 1e-3 * lowest[ring]) & (lowest[2:] < 1e-5 * lowest[:-2])
    if cliffs[ring:].any():
        return None  # that is where a spectral solver's modes end; noise would go on
    if sectors.mean(axis=0).max() < PROMINENCE * lowest[ring] and falls[-4] > STEEPEST_SHELF:
        return None
    slope = np.clip(falls[ring] - 0.2, 0, STEEPEST_NOISE)
    beneath = ((KNEE**2 + RINGS[ring] ** 2) / (KNEE**2 + RINGS**2)) ** (slope / 2)
    return np.where(RINGS[ring] > RINGS, lowest[ring] * beneath, lowest)


def _least_evenness(share: float) -> float:
    """Say how evenly noise fills the shortest band: the more so, the stronger it is.

    Faint noise may leave that band to thin sheets. But so does a code's own error, which lies along
    them; so the very faintest must be even.
    """
    return FAIRLY_EVEN if share < FAINT else min(PATCHY + 1.5 * share, FAIRLY_EVEN)


def _is_noise(power: Array, evenness: float) -> bool:
    """Tell whether the divergence is even, flat, and more than the error of central differences."""
    ring, divergent = np.searchsorted(RINGS, KNEE) + 1, power[SECTORS]
    error = power[:SECTORS, ring].mean() * RINGS[ring] ** 4 / 150
    flat = abs(_fall(divergent)[ring]) < STEEPEST_NOISE
    return bool(evenness > EVEN and flat and divergent[ring] > error)


def _pooled(spectrum: Spectrum) -> tuple[Array, Array]:
    """Average neighbouring rings as far as they have few modes, and fill in the empty ones."""
    weights = np.sqrt(spectrum.modes)
    logs = np.log(np.maximum(spectrum.power, 1e-20 * spectrum.power.max() + 1e-300))
    logs_beside = convolve1d(weights * logs, [1.0, 0, 1.0], mode="constant")
    weights_beside = convolve1d(weights, [1.0, 0, 1.0], mode="constant")
    trust = np.where(weights > 0, 30 / (30 + spectrum.modes), 1) * 0.7
    trust[:, -1] = 0
    total = weights + trust * weights_beside
    pooled = (weights * logs + trust * logs_beside) / np.maximum(total, 1e-9)
    for row, known in zip(pooled, total > 0, strict=True):
        row[:] = np.interp(RINGS, RINGS[known], row[known]) if known.any() else logs.min()
    pooled[:, np.cumsum(spectrum.modes[SECTORS]) == 0] = logs.min()  # longer than the box
    return np.exp(pooled), np.maximum(total**2 / (1 + 2 * trust**2), 1)


def _fall(power: Array) -> Array:
    """Measure the power of k that a spectrum falls with, over the octave around each ring."""
    falls = convolve1d(np.log2(power), [-2.0, -1, 0, 1, 2]) * PER_OCTAVE / 10
    falls[-2:] = np.log2(power[-3:-1] / power[-1]) * PER_OCTAVE / [2, 1]
    return falls


def _cutoff(power: Array, modes: Array, noise: Array) -> float:
    """Find where the power falls to twice the noise's, to stay below it for an octave.

    A wider gap is passed if the power then stands far out again, as a sheet's overtones do.
    """
    excess = np.log(power / noise / 2)
    peak = int(np.argmax(power * RINGS * (excess > 2 / np.sqrt(modes))))
    last = peak
    for ring in np.flatnonzero(excess > 0):
        widest = OVERTONE if excess[ring] > 1 + 3 / np.sqrt(modes[ring]) else PER_OCTAVE
        if last < ring <= last + widest:
            last = int(ring)
    if last == len(RINGS) - 1 or excess[last] <= 0:
        return float(RINGS[last])
    beyond = excess[last] / (excess[last] - excess[last + 1])
    return float(RINGS[last] * 2 ** (beyond / PER_OCTAVE))


def denoised(frame: Frame, width: Denoise) -> Frame:
    """Filter the frame. Waves of twice `width` cells keep half their height; 0 changes nothing."""
    return Denoiser(frame).denoised(width) if width else frame


class Denoiser:
    """Analyses a frame once, to filter it to any number of widths above 0."""

    def __init__(self, frame: Frame, faintest: float = FAINTEST) -> None:
        self.frame = frame
        self.solenoidal, self.spectrum = analyse(frame.bx, frame.by, frame.grid)
        self.floor = noise_of(frame, self.spectrum, faintest)

    def denoised(self, width: Denoise) -> Frame:
        frame, solenoidal, floor = self.frame, self.solenoidal, self.floor
        if width != "auto":
            cutoffs = np.full(SECTORS, np.pi / width)
        elif floor:
            cutoffs = floor.cutoffs
        else:
            return frame
        divergent = self.spectrum.power[SECTORS]
        noise = floor.power if floor else divergent[min(KNEE, cutoffs[0]) < RINGS].max()
        field = solenoidal.field * np.float32(solenoidal.unit)
        field += excess_divergence(frame, solenoidal.stretch, self.spectrum, noise)
        kept = gain(octaves_beyond(solenoidal, cutoffs))
        field = np.stack([filtered(component, frame.grid, kept) for component in field])
        if width == "auto":
            field += lost_modes(frame, field, solenoidal.stretch, noise)
            field -= mean_of_noise(frame, noise[0])
        return with_field(frame, field)


def noise_of(frame: Frame, spectrum: Spectrum, faintest: float = FAINTEST) -> NoiseFloor | None:
    """Estimate a frame's noise. A mask's edge looks like noise, so the rest must show it too."""
    floor = noise_floor(spectrum, faintest)
    if floor and frame.masked is not None:
        bx, by = np.where(frame.masked, np.nan, frame.bx), np.where(frame.masked, np.nan, frame.by)
        if noise_share(bx, by) < LEAST_RIPPLE * floor.share:
            return None
    return floor


def excess_divergence(
    frame: Frame, stretch: Stretch, spectrum: Spectrum, noise: Array
) -> Array | float:
    """Find the part (2, nx, ny) of B with more divergence than noise of that power would have.

    A slice of a 3-D field has such a part, and so has the output of codes that let errors build up.
    """
    power, modes = spectrum.power[SECTORS], spectrum.modes[SECTORS]
    stands_out = power > noise * (STANDS_OUT + 6 / np.sqrt(modes.clip(1)))
    if not stands_out.any():
        return 0.0
    grid = frame.grid
    by_ring = stands_out * (1 - noise / np.where(stands_out, power, 1))
    gains = np.append(by_ring, 0).astype("f4")
    kept = gains[nearest_ring(polar(grid, stretch)[0])]
    divergent = divergent_part(np.stack([frame.bx, frame.by], dtype=np.float32), grid)
    return np.stack([filtered(component, grid, kept) for component in divergent])


def lost_modes(frame: Frame, smooth: Array, stretch: Stretch, noise: Array) -> Array | float:
    """Find the modes (2, nx, ny) that `smooth` lacks of B, and that stand far above the noise.

    A cut-off suits a continuous spectrum. A field of a few modes has gaps, and may go on beyond.
    """
    grid, unit = frame.grid, np.float32(rms(frame.bx, frame.by))
    removed = to_modes((np.stack([frame.bx, frame.by], dtype=np.float32) - smooth) / unit, grid)
    power = (np.abs(removed) ** 2).sum(axis=0) * np.prod(grid.shape) * 2 ** (2 - sum(grid.periodic))
    rings = nearest_ring(polar(grid, stretch)[0]).clip(max=len(RINGS) - 1)
    strong = power > STRONG * noise[rings]
    # The noise may be louder in one direction than its floor, so the modes nearby have a say too.
    places = np.argwhere(strong)
    nearby = power.take(np.ravel_multi_index((places + NEARBY).T, power.shape, mode="clip"))
    strong[tuple(places.T)] = power[strong] > STRONG * np.median(nearby, axis=1)
    return from_modes(removed * strong, grid) * unit if strong.any() else 0.0


def mean_of_noise(frame: Frame, noise: float) -> Array:
    """Find the part (2, 1, 1) of the mean field that is noise, and makes ψ jump at a seam.

    However small, a jump lets the main X-point of a sheet cancel, and so changes its depth.
    """
    means = np.array([frame.bx.mean(dtype=float), frame.by.mean(dtype=float)])
    error = rms(frame.bx, frame.by) * np.sqrt(noise / frame.bx.size)
    is_noise = (np.abs(means) < REAL_MEAN * error) & frame.grid.periodic[::-1]
    return (means * is_noise).astype(np.float32)[:, None, None]


def octaves_beyond(solenoidal: Solenoidal, cutoffs: Array) -> Array:
    """Measure how far each mode lies beyond the cut-off for its direction."""
    rings, sectors = polar(solenoidal.grid, solenoidal.stretch)
    cut = np.interp(sectors, range(SECTORS), np.log2(cutoffs / RINGS[0])).astype(np.float32)
    return rings / PER_OCTAVE - cut


def gain(octaves: Array) -> Array:
    """Give the filter's gain on waves that lie this many octaves beyond the cut-off."""
    return 1 / (1 + np.exp2(ORDER * octaves))

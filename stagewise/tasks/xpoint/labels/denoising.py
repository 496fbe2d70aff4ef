"""The classical way to take noise off B: drop the noise's divergence, and the short waves.

The cut is steep, where a Gaussian would also flatten the eddies and so move their nulls.
"""

import numpy as np

from stagewise.tasks.xpoint.field.frame import Array, Frame
from stagewise.tasks.xpoint.field.physics import noise_share, rms, with_field
from stagewise.tasks.xpoint.field.spectrum import (
    PER_OCTAVE,
    RINGS,
    SECTORS,
    Curled,
    Spectrum,
    Stretch,
    analyse,
    nearest_ring,
    polar,
)
from stagewise.tasks.xpoint.field.waves import divergent_part, filtered, from_modes, to_modes
from stagewise.tasks.xpoint.labels.noise_floor import FAINTEST, KNEE, NoiseFloor, noise_floor
from stagewise.tasks.xpoint.labels.options import Denoise

ORDER = 8  # the power of k that the gain falls with, about as a field's own spectrum does
STANDS_OUT = 3  # times the noise's power, beside the scatter of few modes
STRONG = 50  # times the noise's power, which no single mode of noise reaches
REAL_MEAN = 4  # standard errors, from which a mean field is the frame's own
NEARBY = np.mgrid[-6:7:3, -6:7:3].T.reshape(-1, 1, 2)  # steps from a mode to those around it
LEAST_RIPPLE = 0.01  # the share of even smooth noise that shows from sample to sample


def denoised(frame: Frame, width: Denoise) -> Frame:
    """Filter the frame. Waves of twice `width` cells keep half their height; 0 changes nothing."""
    return Denoiser(frame).denoised(width) if width else frame


class Denoiser:
    """Analyses a frame once, to filter it to any number of widths above 0."""

    def __init__(self, frame: Frame, faintest: float = FAINTEST) -> None:
        self.frame = frame
        self.curled, self.spectrum = analyse(frame.bx, frame.by, frame.grid)
        self.floor = noise_of(frame, self.spectrum, faintest)

    def denoised(self, width: Denoise) -> Frame:
        frame, curled, floor = self.frame, self.curled, self.floor
        if width != "auto":
            cutoffs = np.full(SECTORS, np.pi / width)
        elif floor:
            cutoffs = floor.cutoffs
        else:
            return frame
        divergent = self.spectrum.power[SECTORS]
        noise = floor.power if floor else divergent[min(KNEE, cutoffs[0]) < RINGS].max()
        field = curled.field * np.float32(curled.unit)
        field += own_divergence(frame, curled.stretch, self.spectrum, noise)
        kept, grid = gain(octaves_beyond(curled, cutoffs)), frame.grid
        field = np.stack([filtered(it, grid, kept) for it in field])
        if width == "auto":
            field += lost_modes(frame, field, curled.stretch, noise)
            field -= mean_of_noise(frame, noise[0])
        return with_field(frame, field)


def noise_of(frame: Frame, spectrum: Spectrum, faintest: float = FAINTEST) -> NoiseFloor | None:
    """Estimate a frame's noise. A mask's edge looks like noise, so the rest must show it too."""
    floor = noise_floor(spectrum, faintest)
    if floor and frame.masked is not None:
        known = (np.where(frame.masked, np.nan, it) for it in (frame.bx, frame.by))
        if noise_share(*known) < LEAST_RIPPLE * floor.share:
            return None
    return floor


def own_divergence(
    frame: Frame, stretch: Stretch, spectrum: Spectrum, noise: Array
) -> Array | float:
    """Find the part (2, nx, ny) of B with more divergence than noise of that power would have.

    A slice of a 3-D field has such a part, and so has the output of codes that let errors build up.
    """
    power, modes = spectrum.power[SECTORS], spectrum.modes[SECTORS]
    own = power > noise * (STANDS_OUT + 6 / np.sqrt(modes.clip(1)))
    if not own.any():
        return 0.0
    gains, grid = np.append(own * (1 - noise / np.where(own, power, 1)), 0).astype("f4"), frame.grid
    kept = gains[nearest_ring(polar(grid, stretch)[0])]
    divergent = divergent_part(np.stack([frame.bx, frame.by], dtype=np.float32), grid)
    return np.stack([filtered(it, grid, kept) for it in divergent])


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


def octaves_beyond(curled: Curled, cutoffs: Array) -> Array:
    """Measure how far each mode lies beyond the cut-off for its direction."""
    rings, sectors = polar(curled.grid, curled.stretch)
    cut = np.interp(sectors, range(SECTORS), np.log2(cutoffs / RINGS[0])).astype(np.float32)
    return rings / PER_OCTAVE - cut


def gain(octaves: Array) -> Array:
    return 1 / (1 + np.exp2(ORDER * octaves))

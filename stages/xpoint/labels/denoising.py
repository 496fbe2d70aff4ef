"""The classical way to take noise off B: drop its divergence, and then its short waves.

The cut is steep, where a Gaussian would also flatten the eddies and so move their nulls.
"""

import numpy as np

from stages.xpoint.field.frame import Array, Frame
from stages.xpoint.field.physics import with_field
from stages.xpoint.field.spectrum import (
    PER_OCTAVE,
    RINGS,
    SECTORS,
    Curled,
    analyse,
    curled_part,
    polar,
)
from stages.xpoint.field.waves import from_modes, to_modes
from stages.xpoint.labels.noise_floor import noise_floor
from stages.xpoint.labels.options import Denoise

ORDER = 8  # the power of k that the gain falls with, about as a field's own spectrum does


def denoised(frame: Frame, width: Denoise) -> Frame:
    """Filter the frame. Waves of twice `width` cells keep half their height; 0 changes nothing."""
    if width == "auto":
        curled, spectrum = analyse(frame.bx, frame.by, frame.grid)
        if not (floor := noise_floor(spectrum)):
            return frame
        cutoffs = floor.cutoffs
    elif width:
        curled, cutoffs = curled_part(frame.bx, frame.by, frame.grid)[0], cutoffs_of(width)
    else:
        return frame
    return with_field(frame, low_passed(curled, cutoffs) * np.float32(curled.unit))


def cutoffs_of(width: float) -> Array:
    return np.full(SECTORS, np.pi / width)


def octaves_beyond(curled: Curled, cutoffs: Array) -> Array:
    """Measure how far each mode lies beyond the cut-off for its direction."""
    rings, sectors = polar(curled.grid, curled.stretch)
    cut = np.interp(sectors, range(SECTORS), np.log2(cutoffs / RINGS[0])).astype(np.float32)
    return rings / PER_OCTAVE - cut


def gain(octaves: Array) -> Array:
    return 1 / (1 + np.exp2(ORDER * octaves))


def low_passed(curled: Curled, cutoffs: Array) -> Array:
    kept, grid = gain(octaves_beyond(curled, cutoffs)), curled.grid
    return np.stack([from_modes(to_modes(it, grid) * kept, grid) for it in curled.field])

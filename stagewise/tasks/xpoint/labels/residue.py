"""Where a frame has no field, but only the residue of rounding and of its solver's errors.

Residue is faint, and it changes sign from sample to sample. A field that is merely weak, as a
dipole's is far out, is smooth, and keeps its nulls.
"""

import numpy as np
from scipy import ndimage

from stagewise.tasks.xpoint.field.frame import Array, Frame, Mask
from stagewise.tasks.xpoint.field.physics import rms

# These four are shares of the rms of B.
ROUNDING = 2e-5  # of one component, while the other may be strong
FAINT = 0.05  # of both components, over an area
DRIFT = 3e-3  # the most that a solver's smooth errors reach, beside such an area
RINGING = 0.3  # the most that its ripples reach, at the field's edge
RINGING_CELLS = 5
LEAST_AREA = 0.01  # as a share of the frame; a null's own surroundings are faint too
WINDOW = 5  # cells
ROUGH = 0.5  # second differences over values, as in a wave of nine cells


def field_free(frame: Frame) -> Mask | None:
    """Mark the samples at which a null would be one of the residue, or return None if none are."""
    unit = rms(frame.bx, frame.by) or 1.0
    bx, by = np.abs(frame.bx) / unit, np.abs(frame.by) / unit
    free = _residue(frame.bx, bx < ROUNDING, frame) | _residue(frame.by, by < ROUNDING, frame)
    strength = np.maximum(bx, by)
    if (faint := strength < FAINT).mean() >= LEAST_AREA:
        free |= _areas(strength == 0, frame)
        residue = _residue(frame.bx, faint, frame) & _residue(frame.by, faint, frame)
        if residue.mean() >= LEAST_AREA:
            free |= _surroundings(residue, strength, frame)
    return free if free.any() else None


def _surroundings(residue: Mask, strength: Array, frame: Frame) -> Mask:
    """Widen the residue over all that is about as faint, and on over the ripples at its edge."""
    level = max(DRIFT, 2 * float(np.percentile(strength[residue], 90)))
    area = ndimage.binary_propagation(residue, mask=_areas(strength < level, frame))
    for _ in range(RINGING_CELLS):
        area = ndimage.maximum_filter(area, 3, mode=frame.grid.filter_modes) & (strength < RINGING)
    return area


def _areas(marked: Mask, frame: Frame) -> Mask:
    """Unmark single samples and lines, as the middle of a current sheet is one."""
    modes = frame.grid.filter_modes
    return ndimage.maximum_filter(ndimage.minimum_filter(marked, 3, mode=modes), 3, mode=modes)


def _residue(values: Array, faint: Mask, frame: Frame) -> Mask:
    """Mark the samples around which `values` are rough, and all `faint`."""
    modes = frame.grid.filter_modes
    faint = faint if frame.masked is None else faint & ~frame.masked
    if not (faint[:-2] & faint[1:-1] & faint[2:] & (values[1:-1] != 0)).any():
        return np.zeros_like(faint)
    bend = ndimage.laplace(values, mode=modes)
    up, down, size = (
        ndimage.maximum_filter(it, WINDOW, mode=modes) for it in (bend, -bend, np.abs(values))
    )
    is_rough = np.minimum(up, down) > ROUGH * size  # a steep decay bends only one way
    return ndimage.minimum_filter(faint, WINDOW, mode=modes) & is_rough

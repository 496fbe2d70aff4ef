"""How many cells a field's structures span, and resampling it to change that."""

import numpy as np
from scipy import ndimage

from stagewise.tasks.xpoint.dataset.features import features
from stagewise.tasks.xpoint.field.frame import Array, Grid

MOST_LINES = 128  # along each axis, that the correlation is taken on
BOX_SIGMA = 12**-0.5  # of a box of width 1


def correlation_length(bx: Array, by: Array, grid: Grid) -> float:
    """Measure the cells over which B's correlation falls to half; NaN for a uniform field.

    Unlike a ratio of derivatives, it barely moves with noise.
    """
    field = features(bx, by, grid)[:2]
    step_x, step_y = (-(-size // MOST_LINES) for size in grid.shape)
    lines = field[:, :, ::step_y], field[:, ::step_x].swapaxes(1, 2)
    if not (variance := lines[0].var(axis=(1, 2), dtype=float).mean()):
        return np.nan
    lags = np.unique(np.geomspace(1, min(grid.shape) // 2, 24).round().astype(int))
    lost = [
        np.mean([np.square(part[:, lag:] - part[:, :-lag]).mean() for part in lines]) / variance / 2
        for lag in lags
    ]
    return float(np.interp(0.5, np.maximum.accumulate(lost), lags))


def zoomed(bx: Array, by: Array, grid: Grid, zoom: float) -> tuple[Array, Array, Grid]:
    """Resample the same domain with `zoom` times the samples along each axis."""
    field, shape = np.stack([bx, by]), np.round(np.multiply(grid.shape, zoom)).astype(int)
    factors = shape / grid.shape
    for axis, (factor, periodic) in enumerate(zip(factors, grid.periodic, strict=True), 1):
        mode = "grid-wrap" if periodic else "nearest"
        if factor < 1:  # an average over the new cell, which also takes off noise
            field = ndimage.gaussian_filter1d(field, BOX_SIGMA / factor, axis, mode=mode)
        along = (factor, 1) if axis == 1 else (1, factor)
        field = np.stack([ndimage.zoom(it, along, mode=mode, grid_mode=True) for it in field])
    spacing = np.divide(grid.spacing, factors)
    origin = grid.origin + (spacing - grid.spacing) / 2
    return field[0], field[1], Grid(field[0].shape, tuple(origin), tuple(spacing), grid.periodic)

"""The two ways to a frame's sites for `track`: by the finder, and by a trained model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import numpy as np
from scipy import ndimage

from stagewise.core.console import UserError
from stagewise.tasks.xpoint.commands.flags import TrackFlags
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid
from stagewise.tasks.xpoint.field.points import Found
from stagewise.tasks.xpoint.labels.finder import Finder
from stagewise.tasks.xpoint.tracking.sites import Sites, sites_of

Survey = Callable[[Frame, float], tuple[Frame, Sites]]  # takes the time; gives the frame as seen


def surveying(flags: TrackFlags, finder: Finder) -> AbstractContextManager[Survey]:
    return _by_model(flags.model, flags) if flags.model else nullcontext(_by_finder(finder))


def _by_finder(finder: Finder) -> Survey:
    def survey(frame: Frame, time: float) -> tuple[Frame, Sites]:
        found = finder.every_null(frame)
        return found.frame, sites_of(found, time, finder.options.min_depth or 0, None)

    return survey


@contextmanager
def _by_model(path: Path, flags: TrackFlags) -> Iterator[Survey]:
    from stagewise.tasks.xpoint.model.restorer import Restorer
    from stagewise.tasks.xpoint.model.restoring import locate
    from stagewise.training.model_file import predicting  # which imports torch

    with predicting(path, flags.device or "auto") as trained:
        if not isinstance(model := trained.model, Restorer):
            raise UserError(
                f"{path}: a flux needs a restored field, which this model does not give; train "
                "an X-point model with model.target: field"
            )
        facts = trained.task.facts
        depth = facts["min_depth"] if flags.min_depth is None else flags.min_depth
        score = facts["threshold"] if flags.threshold is None else flags.threshold

        def survey(frame: Frame, time: float) -> tuple[Frame, Sites]:
            frame, points = locate(model, {**facts, "min_depth": 0}, frame, "XO", None)
            return frame, sites_of(Found(frame, points), time, depth, score)

        yield survey


BOX_SIGMA = 12**-0.5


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

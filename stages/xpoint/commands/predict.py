"""A trained network's X-points in new files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.console import UserError, warn
from stages.engine.task import Request
from stages.xpoint.commands.search import search
from stages.xpoint.field.frame import Array, Frame, Grid
from stages.xpoint.ingest.raw import SMALLEST_SIDE
from stages.xpoint.ingest.runs import open_runs
from stages.xpoint.model.detect import detect
from stages.xpoint.model.resolution import correlation_length, zoomed
from stages.xpoint.model.unet import UNet
from stages.xpoint.project import PredictFlags

FAMILIAR = 0.55, 2.2  # a field's correlation length over that of the training data


@dataclass
class Network:
    """The model as a finder of points, which warns at the first unfamiliar resolution."""

    model: UNet
    threshold: float
    zoom: float
    trained_length: float | None  # None once it has warned, and in a model that does not say

    def __call__(self, frame: Frame) -> dict[str, Array]:
        bx, by, grid = frame.bx, frame.by, frame.grid
        if self.zoom != 1:
            if round(min(grid.shape) * self.zoom) < SMALLEST_SIDE:
                raise UserError(f"{frame.file}: --zoom {self.zoom:g} leaves too little of {grid}")
            bx, by, grid = zoomed(bx, by, grid, self.zoom)
        self._check_resolution(frame.file, bx, by, grid)
        found = detect(self.model, bx, by, grid)
        places = frame.grid.wrap(frame.grid.indices(grid.coordinates(found.candidates)))
        places = places.clip(0, np.subtract(frame.grid.shape, np.logical_not(grid.periodic)))
        scored = np.column_stack([places, np.floor(found.scores * 1e4) / 1e4])
        return {"X": scored[found.scores >= self.threshold]}

    def _check_resolution(self, file: str, bx: Array, by: Array, grid: Grid) -> None:
        if not self.trained_length:
            return
        ratio = correlation_length(bx, by, grid) / self.trained_length
        if ratio < FAMILIAR[0] or ratio > FAMILIAR[1]:
            self.trained_length = None
            risk = "noise may give false points" if ratio > 1 else "close points may be missed"
            warn(
                f"{file}: B's structures span {ratio:.2g} times as many cells as in training, so "
                f"{risk}; try --zoom {self.zoom / ratio:.2g}, or train on such frames"
            )


def predict(model: UNet, facts: Mapping[str, Any], request: Request) -> None:
    flags = PredictFlags(**request.options)
    threshold = facts["threshold"] if flags.threshold is None else flags.threshold
    network = Network(model, threshold, flags.zoom, facts.get("correlation_length"))
    search(open_runs(request.inputs, flags), network, request.out, request.plot, scored=True)

"""A trained network's points in new files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.core.console import UserError, note, say, warn
from stagewise.core.task import Request
from stagewise.tasks.xpoint.commands.arrays import tabulated
from stagewise.tasks.xpoint.commands.detectors import zoomed
from stagewise.tasks.xpoint.commands.flags import PredictFlags
from stagewise.tasks.xpoint.commands.output import Out, arrows, store_in
from stagewise.tasks.xpoint.commands.search import Locate, search
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Run
from stagewise.tasks.xpoint.field.points import Found
from stagewise.tasks.xpoint.field.spectrum import analyse
from stagewise.tasks.xpoint.ingest.raw import SMALLEST_SIDE
from stagewise.tasks.xpoint.ingest.runs import open_runs
from stagewise.tasks.xpoint.labels.denoising import noise_floor
from stagewise.tasks.xpoint.labels.finder import field_free
from stagewise.tasks.xpoint.model.marking import correlation_length, detect
from stagewise.tasks.xpoint.model.restorer import Restorer
from stagewise.tasks.xpoint.model.restoring import locate
from stagewise.tasks.xpoint.model.unet import UNet

FAMILIAR = 0.55, 2.2  # a field's correlation length over that of the training data


@dataclass
class Marks:
    """A heatmap or mask model, which warns at the first unfamiliar resolution."""

    model: UNet
    zoom: float
    trained_length: float | None  # None once it has warned, and in a model that does not say

    def __call__(self, frame: Frame) -> Found:
        bx, by, grid = frame.bx, frame.by, frame.grid
        if self.zoom != 1:
            if round(min(grid.shape) * self.zoom) < SMALLEST_SIDE:
                raise UserError(f"{frame.file}: --zoom {self.zoom:g} leaves too little of {grid}")
            bx, by, grid = zoomed(bx, by, grid, self.zoom)
        self._check_resolution(frame.file, bx, by, grid)
        found = detect(self.model, bx, by, grid)
        places = frame.grid.wrap(frame.grid.indices(grid.coordinates(found.candidates)))
        places = places.clip(0, np.subtract(frame.grid.shape, np.logical_not(grid.periodic)))
        points = frame.unmasked(np.column_stack([places, found.scores]))
        return Found(frame, {"X": replace(frame, masked=field_free(frame)).unmasked(points)})

    def _check_resolution(self, file: str, bx: Array, by: Array, grid: Grid) -> None:
        if not self.trained_length:
            return
        ratio = correlation_length(bx, by, grid) / self.trained_length
        if ratio < FAMILIAR[0] and noise_floor(analyse(bx, by, grid)[1]):
            return  # noise shortens the length, and a finer grid would only enlarge the noise
        if ratio < FAMILIAR[0] or ratio > FAMILIAR[1]:
            self.trained_length = None
            risk = "noise may give false points" if ratio > 1 else "close points may be missed"
            warn(
                f"{file}: B's structures span {ratio:.2g} times as many cells as in training, so "
                f"{risk}; try --zoom {self.zoom / ratio:.2g}, or train on such frames"
            )


def predict(model: UNet | Restorer, facts: Mapping[str, Any], request: Request) -> None:
    flags = PredictFlags(**request.options)
    _predict(model, facts, open_runs(request.inputs, flags), request.out, request.plot, flags)


def answer(
    model: UNet | Restorer, facts: Mapping[str, Any], data: Sequence[Any], options: dict[str, Any]
) -> Any:
    return tabulated(partial(_predict, model, facts), PredictFlags, data, options)


def _predict(
    model: UNet | Restorer,
    facts: Mapping[str, Any],
    runs: Sequence[Run],
    out: Out,
    plot: Path | None,
    flags: PredictFlags,
) -> None:
    threshold = facts["threshold"] if flags.threshold is None else flags.threshold
    find: Locate
    if isinstance(model, UNet):
        _refuse_what_needs_a_field(flags, out, model.settings.target)
        find = Marks(model, flags.zoom, facts.get("correlation_length"))
    else:
        if flags.zoom != 1:
            note("--zoom is left unused, as this model chooses the resolution itself")
        find = partial(locate, model, facts, kinds=flags.kinds, min_depth=flags.min_depth)

    def likely(frame: Frame) -> Found:
        frame, points = find(frame)
        points = {kind: rows[rows[:, 2] >= threshold] for kind, rows in points.items()}
        for rows in points.values():
            rows[:, 2] = np.floor(rows[:, 2] * 1e4) / 1e4
        return Found(frame, points)

    extras = ["score"] if flags.min_depth is None else ["score", "depth"]
    say(search("predict", runs, likely, extras, flags.sample, out, plot) + arrows(out, plot))


def _refuse_what_needs_a_field(flags: PredictFlags, out: Out, target: str) -> None:
    asked = {
        "--kinds XO": flags.kinds != "X",
        "--min-depth": flags.min_depth is not None,
        f"--out {out}": store_in(out),
    }
    for flag in filter(asked.get, asked):
        raise UserError(
            f"{flag} needs a restored field, and this model only marks X-points (model.target: "
            f"{target}); train one with model.target: field"
        )

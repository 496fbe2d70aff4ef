"""A trained network's X-points in new files."""

import numpy as np

from stages.engine.task import Request
from stages.xpoint.detect import detect
from stages.xpoint.frame import Array, Frame
from stages.xpoint.reading import Reading, from_flags
from stages.xpoint.search import Search, report
from stages.xpoint.settings import Model
from stages.xpoint.unet import UNet


def predict(model: UNet, settings: Model, threshold: float, request: Request) -> None:
    request.accept("frames", "plot", "threshold", *Reading.model_fields)
    flags = dict(request.options)
    threshold = flags.pop("threshold", threshold)

    def locate(frame: Frame) -> dict[str, Array]:
        found = detect(model, settings, frame.bx, frame.by, frame.grid)
        scored = np.column_stack([found.candidates, np.floor(found.scores * 1e4) / 1e4])
        return {"X": scored[found.scores >= threshold]}

    search = Search(request.inputs, from_flags(flags), request.out, request.plot)
    report("predict", search, locate, extras=["score"])

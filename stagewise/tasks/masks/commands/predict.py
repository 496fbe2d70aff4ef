"""Masks and overlays for new pictures, as files or in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stagewise.core.console import UserError, counted, say
from stagewise.core.files import transaction
from stagewise.core.flags import parse_options
from stagewise.core.task import Request
from stagewise.io.images import writing
from stagewise.io.images.reading import inputs
from stagewise.io.images.reading.files import SUFFIXES
from stagewise.tasks.masks.model.verdicts import Segmenter
from stagewise.tasks.masks.spec import PredictFlags


@transaction()
def predict(model: Segmenter, facts: Mapping[str, Any], request: Request) -> None:
    request.accept("pictures", "threshold", "any_scale", "plot")
    out, count = request.out or Path("predicted"), 0
    plot, threshold = (
        request.plot or out / "overlays",
        request.options.get("threshold", facts["threshold"]),
    )
    if (
        out.is_file()
        or out.suffix.lower() in (*SUFFIXES, ".csv")
        or out.resolve() == plot.resolve()
    ):
        raise UserError(f"{out}: name a folder for the masks, and another than that of --plot")
    any_scale = request.options.get("any_scale", False)
    for name, pixels in inputs.named_pictures(request.inputs, model.scaling, any_scale):
        mask, overlay = (writing.unclaimed(it / f"{name}.png") for it in (out, plot))
        writing.save_mask(mask, labels := model.labels(pixels, threshold), facts["classes"])
        writing.save_overlay(overlay, pixels, labels, facts["classes"])
        count += 1
    say(f"predict: {counted(count, 'mask')} → {out}, and overlays → {plot}")


def answer(model: Segmenter, facts: Mapping[str, Any], given: Any, options: Any) -> np.ndarray:
    flags = parse_options(PredictFlags, options)
    threshold = facts["threshold"] if flags.threshold is None else flags.threshold
    with inputs.opened(given, len(model.scaling.mean)) as stack:
        masks = [
            model.labels(it, threshold)
            for _, it in inputs.checked_pictures(stack, "", model.scaling, flags.any_scale)
        ]
    return writing.as_painted(np.stack(masks) if "N" in stack.axes else masks[0], facts["classes"])

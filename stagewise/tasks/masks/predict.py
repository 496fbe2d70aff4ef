"""The pictures that a model is to be applied to."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from stagewise.core.console import UserError, counted, explaining, listed, note, progress, say
from stagewise.core.files import transaction
from stagewise.core.flags import parse_options
from stagewise.core.task import Request
from stagewise.io.images import png as writing
from stagewise.io.images.files import SUFFIXES, Source, each_opened, from_pillow, sources
from stagewise.io.images.pairs import own_names, without_masks
from stagewise.io.images.stacks import Pixels, Stack, layout_with
from stagewise.tasks.masks.inference import Segmenter
from stagewise.tasks.masks.scaling import Scaling
from stagewise.tasks.masks.spec import PredictFlags


def named_pictures(
    inputs: Sequence[Path], scaling: Scaling, any_scale: bool
) -> Iterator[tuple[str, Pixels]]:
    """Read files and folders a picture at a time, each with a name of its own."""
    named: list[tuple[str, Source]] = []
    for root in inputs:
        own = without_masks(found := sources(root))
        if masks := sorted(map(str, {*found} - {*own})):
            note(f"passed over {counted(len(masks), 'mask')}: {listed(masks)}")
        folder = f"{root.resolve().name}/" if root.is_dir() and inputs[1:] else ""
        named += zip((folder + it for it in own_names(own)), own, strict=True)
    for name, count in Counter(name for name, _ in named).items():
        if count > 1 or ".." in name.split("/"):  # an array's name is the file's to choose
            files = listed(str(it) for its, it in named if its == name)
            raise UserError(f"{files}: cannot be written under the name {name}; rename one")
    stacks = progress(each_opened([it] for _, it in named), "predict", len(named), "file")
    for (name, _), (stack,) in zip(named, stacks, strict=True):
        yield from checked_pictures(stack, name, scaling, any_scale)


@contextmanager
def opened(given: Any, channels: int) -> Iterator[Stack]:
    """Take a file with one picture or stack, an array, or an image of Pillow's."""
    with ExitStack() as files:
        if isinstance(given, str | PathLike):
            own = without_masks(sources(Path(given)))
            if own[1:]:
                raise UserError(f"{given}: holds {listed(it.name for it in own)}; give one of them")
            (stack,) = next(files.enter_context(closing(each_opened([own]))))
        elif isinstance(given, Image.Image):
            stack = from_pillow(given.copy(), "the picture")
        else:
            with explaining("the picture", "is no array", ValueError, TypeError, RuntimeError):
                stack = Stack("the picture", np.asarray(given))
        yield layout_with(stack, channels)


def checked_pictures(
    stack: Stack, name: str, scaling: Scaling, any_scale: bool
) -> Iterator[tuple[str, Pixels]]:
    for own, pixels in layout_with(stack, len(scaling.mean)).pictures(name):
        scaling.check(pixels, stack.where, any_scale)
        yield own, pixels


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
    for name, pixels in named_pictures(request.inputs, model.scaling, any_scale):
        mask, overlay = (writing.unclaimed(it / f"{name}.png") for it in (out, plot))
        writing.save_mask(mask, labels := model.labels(pixels, threshold), facts["classes"])
        writing.save_overlay(overlay, pixels, labels, facts["classes"])
        count += 1
    say(f"predict: {counted(count, 'mask')} → {out}, and overlays → {plot}")


def answer(model: Segmenter, facts: Mapping[str, Any], given: Any, options: Any) -> np.ndarray:
    flags = parse_options(PredictFlags, options)
    threshold = facts["threshold"] if flags.threshold is None else flags.threshold
    with opened(given, len(model.scaling.mean)) as stack:
        masks = [
            model.labels(it, threshold)
            for _, it in checked_pictures(stack, "", model.scaling, flags.any_scale)
        ]
    return writing.as_painted(np.stack(masks) if "N" in stack.axes else masks[0], facts["classes"])

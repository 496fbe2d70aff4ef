"""The pictures that a model is to be applied to."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from stagewise.core.console import UserError, counted, explaining, listed, note, progress
from stagewise.io.images.pixels.scaling import Scaling
from stagewise.io.images.pixels.stacks import Pixels, Stack, layout_with
from stagewise.io.images.reading.files import Source, each_opened, from_pillow, sources
from stagewise.io.images.reading.names import own_names
from stagewise.io.images.reading.pairs import without_masks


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

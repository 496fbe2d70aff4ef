"""Masks for new pictures: from files to files with overlays, or in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from stagewise.core.console import UserError, counted, explaining, listed, note, progress, say
from stagewise.core.files import transaction
from stagewise.core.flags import parse_options
from stagewise.core.task import Request
from stagewise.io.images.files import SUFFIXES, Source, find_sources, from_pillow, open_each
from stagewise.io.images.pairs import short_names, without_masks
from stagewise.io.images.png import save_png
from stagewise.io.images.stacks import Pixels, Stack
from stagewise.tasks.masks.inference import network_segmenter
from stagewise.tasks.masks.plots import overlay
from stagewise.tasks.masks.spec import PredictFlags
from stagewise.tasks.masks.store import Classes, Labels

LONGEST_SIDE = 2048  # of an overlay
TINTS = (255, 40, 40), (0, 150, 255), (255, 220, 0), (0, 220, 120), (255, 0, 220), (0, 240, 240)


class Predictor:
    """A model with the user's flags. Pictures from files and from memory both go through it."""

    def __init__(
        self, model: nn.Module, facts: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        flags = parse_options(PredictFlags, options)
        self.segmenter = network_segmenter(model, facts)
        self.scaling = self.segmenter.scaling
        self.threshold = facts["threshold"] if flags.threshold is None else flags.threshold
        self.any_scale = flags.any_scale

    def segment(self, stack: Stack, stem: str = "") -> Iterator[tuple[str, Pixels, Labels]]:
        """Check each picture of a stack, and yield its name, its pixels and its labels."""
        for name, pixels in stack.with_channels(self.scaling.channels).pictures(stem):
            self.scaling.require_channels(pixels, stack.where)
            if not self.any_scale:
                self.scaling.require_units(pixels, stack.where)
            yield name, pixels, self.segmenter.labels(pixels, self.threshold)


@transaction()
def predict_files(model: nn.Module, facts: Mapping[str, Any], request: Request) -> None:
    """Write a mask and an overlay for each picture in the files and folders."""
    request.accept("pictures", *PredictFlags.model_fields, "plot")
    predictor = Predictor(model, facts, request.options)
    masks = request.out or Path("predicted")
    overlays = request.plot or masks / "overlays"
    names_a_file = masks.is_file() or masks.suffix.lower() in (*SUFFIXES, ".csv")
    if names_a_file or masks.resolve() == overlays.resolve():
        raise UserError(f"{masks}: name a folder for the masks, and another than that of --plot")

    classes = facts["classes"]
    tints = np.array(
        [entry["colour"] or TINTS[(label - 1) % len(TINTS)] for label, entry in enumerate(classes)]
    )
    sources, count = _name_sources(request.inputs), 0
    stacks = progress(open_each(sources.values()), "predict", len(sources), "file")
    for stem, stack in zip(sources, stacks, strict=True):
        for name, pixels, labels in predictor.segment(stack, stem):
            save_png(masks / f"{name}.png", _as_painted(labels, classes), _palette(classes))
            save_png(overlays / f"{name}.png", overlay(pixels, labels, tints, LONGEST_SIDE))
            count += 1
    say(f"predict: {counted(count, 'mask')} → {masks}, and overlays → {overlays}")


def predict_in_memory(
    model: nn.Module, facts: Mapping[str, Any], picture: Any, options: Mapping[str, Any]
) -> NDArray[Any]:
    """Return the mask of a picture as [y, x], or those of a stack as [picture, y, x]."""
    predictor = Predictor(model, facts, options)
    with _open_picture(picture) as stack:
        labels = np.stack([labels for _, _, labels in predictor.segment(stack)])
        is_stack = "N" in stack.with_channels(predictor.scaling.channels).axes
    return _as_painted(labels if is_stack else labels[0], facts["classes"])


def _name_sources(inputs: Sequence[Path]) -> dict[str, Source]:
    """Find the pictures in files and folders, each under the name that its mask is to have."""
    by_name = defaultdict(list)
    for root in inputs:
        sources = find_sources(root)
        pictures = without_masks(sources)
        if masks := sorted(map(str, set(sources) - set(pictures))):
            note(f"passed over {counted(len(masks), 'mask')}: {listed(masks)}")
        folder = f"{root.resolve().name}/" if root.is_dir() and len(inputs) > 1 else ""
        for name, picture in zip(short_names(pictures), pictures, strict=True):
            by_name[folder + name].append(picture)

    for name, pictures in by_name.items():
        if len(pictures) > 1 or ".." in name.split("/"):  # an array's name is the file's to choose
            files = listed(map(str, pictures))
            raise UserError(f"{files}: cannot be written under the name {name}; rename one")
    return {name: picture for name, (picture,) in by_name.items()}


@contextmanager
def _open_picture(picture: Any) -> Iterator[Stack]:
    """Take a file with one picture or stack, an image of Pillow's, or an array."""
    if isinstance(picture, str | PathLike):
        sources = without_masks(find_sources(Path(picture)))
        if len(sources) > 1:
            names = listed(source.name for source in sources)
            raise UserError(f"{picture}: holds {names}; give one of them")
        with closing(open_each(sources)) as stacks:
            yield next(stacks)
    elif isinstance(picture, Image.Image):
        yield from_pillow(picture.copy(), "the picture")
    else:
        with explaining("the picture", "is no array", ValueError, TypeError, RuntimeError):
            array = np.asarray(picture)
        yield Stack("the picture", array)


def _as_painted(labels: Labels, classes: Classes) -> NDArray[Any]:
    """Give each class the value that it had in the training masks."""
    values = [entry["value"] for entry in classes]
    return np.array(values, np.min_scalar_type(max(values)))[labels]


def _palette(classes: Classes) -> bytes:
    """List red, green and blue for each value, if the training masks were in colour."""
    colours = {entry["value"]: entry["colour"] for entry in classes if entry["colour"]}
    if not colours:
        return b""
    return b"".join(bytes(colours.get(index, (0, 0, 0))) for index in range(256))

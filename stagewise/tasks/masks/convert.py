"""Pair each picture with its mask, work out the classes, and gather all in one HDF5 store."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from stagewise.core import params
from stagewise.io.images.files import sources
from stagewise.io.images.pairs import Pair, opened_pairs, pair_up
from stagewise.io.images.stacks import IGNORED
from stagewise.tasks.masks.census import mask_values
from stagewise.tasks.masks.legend import Legend
from stagewise.tasks.masks.store import SIMULATED, Picture

Value = int | Annotated[str, Field(pattern="^#[0-9a-fA-F]{6}$")]


class Convert(params.Section):
    source: str = Field(
        SIMULATED.as_posix(), min_length=1, description="A folder, or an npz or HDF5 file."
    )
    images: str | None = Field(
        None, description="The pictures' folder or array, or a pattern such as raw/*.tif."
    )
    masks: str | None = Field(None, description="Likewise for masks. Give both, or neither.")
    classes: dict[Annotated[str, Field(pattern=r"^[\w -]+$")], Value] = Field(
        {}, description="Names for the masks' values, as in {background: 0, crack: '#ff0000'}."
    )
    foreground: Value | Literal["nonzero"] | None = Field(
        None, description="The one value to find, or nonzero. Of two classes, null is the rarer."
    )
    ignore: Value | Literal["auto"] | None = Field(
        "auto", description="The value of unlabelled pixels; auto is 255 or -1 among class numbers."
    )


def find_pairs(settings: Convert) -> list[Pair]:
    return pair_up(sources(Path(settings.source)), settings.images, settings.masks)


def labelled(pairs: list[Pair], legend: Legend) -> Iterator[Picture]:
    for stem, stack, masks in opened_pairs(pairs, "convert"):
        for (name, pixels), raw in zip(stack.pictures(stem), masks.raw(), strict=True):
            labels = legend.labels(mask_values(masks, raw))
            labels[~np.isfinite(pixels).all(axis=0)] = IGNORED
            yield Picture(name, stack.where, pixels, labels)

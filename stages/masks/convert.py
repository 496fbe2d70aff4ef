"""Pair each picture with its mask, work out the classes, and gather all in one HDF5 store."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from stages import params
from stages.console import counted, listed, run, say
from stages.formats.images.labels.census import Census
from stages.formats.images.labels.legend import Legend, find_legend
from stages.formats.images.labels.values import mask_values
from stages.formats.images.pixels.stacks import IGNORED
from stages.formats.images.pixels.store import Picture
from stages.formats.images.reading.files import sources
from stages.formats.images.reading.pairs import Pair, opened_pairs, pair_up
from stages.masks.dataset.files import PICTURES, SIMULATED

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


def main() -> None:
    settings, census = params.load("convert", Convert), Census()
    for _, _, masks in opened_pairs(pairs := find_pairs(settings), "masks"):
        census.add(masks)
    legend = find_legend(census, settings.classes, settings.foreground, settings.ignore)
    PICTURES.write(labelled(pairs, legend), legend.classes)
    names, counts = [it["name"] for it in legend.classes], PICTURES["counts"]
    shares = zip([f"{names[0]} (background)", *names[1:], "ignored"], counts.sum(0), strict=True)
    told = ", ".join(f"{name}: {100 * it / counts.sum():.3g}%" for name, it in shares if it)
    sizes = listed(dict.fromkeys(f"{width}×{height}" for height, width in PICTURES["shape"]), 2)
    say(f"convert: {counted(len(counts), 'picture')} ({sizes}) → {PICTURES.path}; classes {told}")


if __name__ == "__main__":
    run(main)

"""The `patchify` section, and choosing square patches that balance the classes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from stagewise.core.console import counted, listed
from stagewise.core.patches import Balancer, Lattice, lattice_starts, valid_patches
from stagewise.core.splits import SPLITS, TEST, TRAIN, VALID, left_out
from stagewise.tasks.masks.split import PictureSplit, Splitting
from stagewise.tasks.masks.store import IGNORED, PictureStore


class Patchify(Splitting):
    size: int = Field(
        80, ge=16, description="Side of a square patch, unless all pictures are smaller."
    )
    stride: int = Field(4, ge=1, description="Pixels between one possible patch and the next.")
    max_patches: int = Field(
        2700, ge=2, description="Most training patches to keep; validation gets a tenth as many."
    )
    empty_ratio: float | None = Field(
        1.0, ge=0, description="Most empty patches per one with foreground; null keeps any share."
    )
    seed: int = Field(0, ge=0, description="Seed of the choice of patches. It moves no split.")


@dataclass(frozen=True)
class Patches:
    size: int
    places: list[list[int]]  # each a picture's number, and the row and column of a corner
    empty: int  # how many of them have no foreground


def choose_patches(
    store: PictureStore, split: PictureSplit, settings: Patchify
) -> tuple[Patches, Patches]:
    """Choose balanced patches for training, and fewer for validation that are not balanced."""
    fewer = {"max_patches": valid_patches(settings.max_patches), "empty_ratio": None}
    train = _draw_patches(store, split.members(TRAIN), settings)
    valid = _draw_patches(store, split.members(VALID), settings.model_copy(update=fewer))
    return train, valid


def _draw_patches(store: PictureStore, pictures: list[int], settings: Patchify) -> Patches:
    rng, shapes = np.random.default_rng(settings.seed), store["shape"]
    size = min(settings.size, int(shapes.max()))
    lattices = {}
    for picture in pictures:
        starts = lattice_starts(shapes[picture], size, settings.stride, rng, overhang=size // 2)
        lattices[picture] = Lattice(size, starts)

    # A patch is of the kind of the rarest class in it, and of the last kind if it is empty.
    rarest_first = 1 + store.foreground_counts()[pictures].sum(axis=0).argsort(kind="stable")
    labels = [*rarest_first, 0]
    kind_of_label = np.full(256, IGNORED, np.uint8)
    kind_of_label[labels] = range(len(labels))

    def kinds_of_windows(picture: int) -> NDArray[np.uint8]:
        return lattices[picture].lowest(kind_of_label[store[f"labels/{picture}"]])

    windows = Balancer(pictures, kinds_of_windows, len(labels))
    *occupied, empty = windows.available
    empty_ratio = settings.empty_ratio
    if empty_ratio:  # if empty windows are the rarer, their share stays as it is
        empty_ratio = min(empty_ratio, empty / max(sum(occupied), 1))
    kept = windows.to_keep(settings.max_patches, empty_ratio)

    places = []
    for picture, drawn in windows.draw(kept, rng):
        for window in drawn:
            row, column = lattices[picture].corner(window).tolist()
            places.append([picture, row, column])
    return Patches(size, places, empty=kept[-1])


def summarise(store: PictureStore, split: PictureSplit, patches: Patches) -> str:
    """Say how the pictures were split, which classes a split lacks, and what training gets."""
    train, valid, test = (len(split.members(side)) for side in (TRAIN, VALID, TEST))
    summary = f"pictures {train} train, {valid} valid, {test} test, {split.how}"
    if twin_sets := [size for size in np.bincount(split.twins) if size > 1]:
        specimens = counted(len(twin_sets), "specimen")
        summary += f"; {sum(twin_sets):,} pictures are twins, of {specimens}"
    summary += left_out(split.sides, "picture")

    classes, counts = store.classes(), store["counts"]
    for side, name in enumerate(SPLITS):
        pixels = counts[split.members(side)].sum(axis=0)
        if absent := [entry["name"] for label, entry in enumerate(classes) if not pixels[label]]:
            summary += f"; {name} has no pixel of the class {listed(absent)}"
    occupied = len(patches.places) - patches.empty
    return f"{summary}; training patches {occupied:,} with foreground + {patches.empty:,} empty"

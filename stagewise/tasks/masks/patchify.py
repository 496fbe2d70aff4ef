"""Split the pictures, take the scaling from train, and choose patches that balance the classes."""

import numpy as np
from pydantic import Field

from stagewise.core.patches import Balancer, Lattice, lattice_starts
from stagewise.io.images.stacks import IGNORED
from stagewise.tasks.masks.split import Splitting
from stagewise.tasks.masks.store import PICTURES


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


def choose(
    numbers: list[int], settings: Patchify, most: int, ratio: float | None
) -> tuple[list[list[int]], int]:
    """List patches as [picture, row, column], and count the empty ones."""
    rng, size, lattices = np.random.default_rng(settings.seed), settings.size, {}
    for n, shape in zip(numbers, PICTURES["shape"][numbers], strict=True):
        starts = lattice_starts(shape, size, settings.stride, rng, overhang=size // 2)
        lattices[n] = Lattice(size, starts)
    # A patch is of the kind of the rarest class in it.
    order = [*(1 + PICTURES["counts"][numbers, 1:-1].sum(axis=0).argsort(kind="stable")), 0]
    kinds = np.array([order.index(n) if n in order else IGNORED for n in range(256)], np.uint8)
    windows = Balancer.counting(
        numbers, lambda n: lattices[n].lowest(kinds[PICTURES[f"labels/{n}"]]), len(order)
    )
    *occupied, empty = windows.available  # if empty ones are the rarer, their share stays as it is
    ratio = ratio and min(ratio, empty / max(sum(occupied), 1))
    drawn = windows.draw(kept := windows.to_keep(most, ratio), rng)
    return [[n, *lattices[n].corner(it).tolist()] for n, own in drawn for it in own], kept[-1]

"""Split the pictures, take the scaling from train, and choose patches that balance the classes."""

from itertools import compress

import numpy as np
from pydantic import Field

from stages import params
from stages.console import counted, listed, run, say
from stages.engine.splits import SPLITS
from stages.engine.splitter import left_out
from stages.formats.files.atomic import together
from stages.formats.files.tables import save_table
from stages.formats.images.pixels.likeness import are_consecutive
from stages.formats.images.pixels.scaling import Scaling
from stages.formats.images.pixels.stacks import IGNORED
from stages.formats.images.pixels.twins import find_twins
from stages.grids.patches.balance import Balancer, valid_patches
from stages.grids.patches.lattice import Lattice, lattice_starts
from stages.masks.dataset.files import PATCHES, PATCHES_FORMAT, PICTURES, SPLIT
from stages.masks.dataset.split import Splitting, split_pictures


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


@together()
def main() -> None:
    settings, (classes, channels) = params.load("patchify", Patchify), PICTURES.header()
    shapes, counts = PICTURES["shape"], PICTURES["counts"]
    settings = settings.model_copy(update={"size": min(settings.size, int(shapes.max()))})
    names, twins = [name.decode() for name in PICTURES["name"]], find_twins(PICTURES)
    slices = are_consecutive(PICTURES["thumbnail"], shapes)
    split = split_pictures(names, twins, counts[:, 1:-1].sum(axis=1) > 0, slices, settings)
    train, valid, test = (np.flatnonzero(split.sides == n).tolist() for n in range(len(SPLITS)))
    scaling = Scaling.of((it for it, _ in PICTURES.read(train)), channels)
    patches, empty = choose(train, settings, settings.max_patches, settings.empty_ratio)
    unbalanced, _ = choose(valid, settings, valid_patches(settings.max_patches), None)
    facts = {"classes": classes, "scaling": vars(scaling), "size": settings.size}
    leaked = [np.isin(twins[held_out], twins[train]).mean() for held_out in (valid, test)]
    contents = {"facts": facts, "twins": leaked, "train": patches, "valid": unbalanced}
    PATCHES_FORMAT.write_json(PATCHES, contents, indent=None)
    sides = [SPLITS[side] if side < len(SPLITS) else "none" for side in split.sides]
    save_table(SPLIT, ["name", "split", "unit"], zip(names, sides, split.units, strict=True))

    summary = f"pictures {len(train)} train, {len(valid)} valid, {len(test)} test, {split.how}"
    if sets := [size for size in np.bincount(twins) if size > 1]:
        summary += f"; {sum(sets):,} pictures are twins, of {counted(len(sets), 'specimen')}"
    summary += left_out(split.sides, "picture")
    for name, members in zip(SPLITS, (train, valid, test), strict=True):
        if absent := list(compress(classes, counts[members].sum(axis=0) == 0)):
            summary += f"; {name} has no pixel of the class {listed(it['name'] for it in absent)}"
    say(
        f"patchify: {summary}; "
        f"training patches {len(patches) - empty:,} with foreground + {empty:,} empty"
    )


if __name__ == "__main__":
    run(main)

"""Split the pictures, take the scaling from train, and choose patches that balance the classes."""

from itertools import compress

import numpy as np

from stagewise import run
from stagewise.core import params
from stagewise.core.console import counted, listed, say
from stagewise.core.files import transaction
from stagewise.core.patches import valid_patches
from stagewise.core.splits import SPLITS, left_out
from stagewise.io.tables import save_table
from stagewise.tasks.masks.patchify import Patchify, choose
from stagewise.tasks.masks.scaling import Scaling
from stagewise.tasks.masks.split import split_pictures
from stagewise.tasks.masks.store import PATCHES, PATCHES_FORMAT, PICTURES, SPLIT, are_consecutive
from stagewise.tasks.masks.twins import find_twins


@transaction()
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

"""Split the frames, cut patches from train and valid, and balance those of train."""

import numpy as np

from stagewise import run
from stagewise.core import params
from stagewise.core.console import UserError, counted, listed, progress, say
from stagewise.core.files import transaction, write_text
from stagewise.core.patches import lattice_starts, valid_patches
from stagewise.core.splits import SPLITS, Split
from stagewise.io.arrays import create_hdf5
from stagewise.tasks.xpoint.dataset.patches import DESCRIPTION, FORMAT, write_patches
from stagewise.tasks.xpoint.dataset.split import split_as_json
from stagewise.tasks.xpoint.field.paths import FRAMES, LABELS, PATCHES, SPLIT
from stagewise.tasks.xpoint.field.points import read_labels
from stagewise.tasks.xpoint.field.store import FrameStore
from stagewise.tasks.xpoint.patchify import (
    Lattices,
    Patchify,
    Windows,
    balancer,
    cut_patches,
    in_words,
    patch_size,
    split_store,
)


@transaction()
def main() -> None:
    settings = params.load("patchify", Patchify)
    labels = read_labels(LABELS)
    units, left_out = split_store(labels, settings)

    rng = np.random.default_rng(settings.seed)
    limits: dict[Split, tuple[int, float | None]] = {
        "train": (settings.max_patches, settings.empty_ratio),
        "valid": (valid_patches(settings.max_patches), None),
    }
    outcome = {}
    with FrameStore(FRAMES) as store, create_hdf5(PATCHES, FORMAT, DESCRIPTION) as file:
        size = patch_size(store, units["train"] + units["valid"], settings.size)
        for split, (most, empty_ratio) in limits.items():
            lattices: Lattices = {}
            for key in ((unit.run, number) for unit in units[split] for number in unit.frames):
                grid = store.runs[key[0]].grid
                starts = lattice_starts(grid.shape, size, settings.stride, rng, grid.periodic)
                lattices[key] = Windows(size, starts, grid, labels[key])
            windows = balancer(lattices)
            if not windows.available[0]:
                raise UserError(
                    f"{LABELS}: the {split} split ({listed(unit.name for unit in units[split])}) "
                    "has no X-points; name other frames in patchify.train, valid and test"
                )
            kept = windows.to_keep(most, empty_ratio)
            patches = cut_patches(store, lattices, dict(windows.draw(kept, rng)))
            shown = progress(patches, split, sum(kept), "patch")
            write_patches(file.create_group(split), shown, sum(kept), size)
            outcome[split] = f"{in_words(windows.available)} → {in_words(kept)}"
        write_text(SPLIT, split_as_json(units))

    frames = ", ".join(f"{sum(len(u.frames) for u in units[split])} {split}" for split in SPLITS)
    tested = counted(len(units["test"]), "unit")
    say(f"patchify: frames {frames} ({tested}){left_out}; training patches {outcome['train']}")


if __name__ == "__main__":
    run(main)

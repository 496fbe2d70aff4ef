"""Split the frames, cut patches from train and valid, and balance those of train."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from pydantic import Field

from stages import params
from stages.console import UserError, counted, listed, progress, run, say
from stages.engine.splits import SPLITS, Split
from stages.formats.arrays.hdf5 import create_hdf5
from stages.formats.files.atomic import together, write_text
from stages.grids.patches.balance import Balancer, valid_patches
from stages.grids.patches.lattice import lattice_starts
from stages.xpoint.dataset.features import features, noise_scales
from stages.xpoint.dataset.patches import DESCRIPTION, FORMAT, Patch, Place, write_patches
from stages.xpoint.dataset.split import Runs, Splitting, Unit, split_as_json, split_frames
from stages.xpoint.dataset.twins import (
    field_digests,
    with_twins_counted,
    without_twins,
)
from stages.xpoint.dataset.windows import Windows
from stages.xpoint.field.frame import Array, Frame
from stages.xpoint.field.paths import FRAMES, LABELS, PATCHES, SPLIT
from stages.xpoint.field.points import read_labels
from stages.xpoint.field.store import FrameStore, Key

SMALLEST_PATCH, USUAL_PATCH = 8, 64

Lattices = dict[Key, Windows]


class Patchify(Splitting):
    size: int | None = Field(
        None,
        ge=SMALLEST_PATCH,
        description=f"Side of a square patch, in cells; null is {USUAL_PATCH}, or what fits.",
    )
    stride: int = Field(4, ge=1, description="Cells between one possible patch and the next.")
    max_patches: int = Field(
        9000, ge=2, description="Most training patches to keep; validation gets a tenth as many."
    )
    empty_ratio: float | None = Field(
        0.25,
        ge=0,
        description="Empty patches kept per patch with an X-point; null does not balance.",
    )
    seed: int = Field(0, ge=0, description="Seed of the choice of patches. It moves no split.")


def in_words(counts: Sequence[int]) -> str:
    return f"{counts[0]:,} with X-points + {counts[1]:,} empty"


def patch_size(store: FrameStore, units: list[Unit], wanted: int | None) -> int:
    unit = min(units, key=lambda it: min(store.runs[it.run].grid.shape))
    stored = store.runs[unit.run]
    side = min(stored.grid.shape)
    size = wanted or min(max(side, SMALLEST_PATCH), USUAL_PATCH)
    if side < size:
        raise UserError(
            f"{stored.files[unit.frames[0]]}: the frame ({stored.grid}) is smaller than a "
            f"patch of {size}×{size}; "
            + (f"set patchify.size to {side}" if side >= SMALLEST_PATCH else "leave it out")
        )
    return size


def balancer(lattices: Lattices) -> Balancer[Key]:
    return Balancer.counting(list(lattices), lambda key: lattices[key].empty(), kinds=2)


def cut_patches(
    store: FrameStore, lattices: Lattices, chosen: Mapping[Key, list[int]]
) -> Iterator[tuple[Patch, Place]]:
    """Cut the chosen windows, holding a few frames at a time."""

    def prepare(key: Key, frame: Frame) -> tuple[Key, Array, Array]:
        field = frame.bx, frame.by, frame.grid
        return key, features(*field), noise_scales(*field)

    for key, values, scales in store.map_frames(prepare, chosen):
        windows = lattices[key]
        for window in chosen[key]:
            centre = windows.corner(window) + (windows.size - 1) / 2
            yield Patch(*windows.cut(values, window), scales), (key, centre)


def split_store(keys: Iterable[Key], settings: Splitting) -> tuple[dict[Split, list[Unit]], str]:
    with FrameStore(FRAMES) as store:
        digests = field_digests(store, keys)
    runs: Runs = {}
    for name, number in digests:
        runs.setdefault(name, []).append(number)
    if settings.drop_twins and not settings.test:
        runs = without_twins(runs, digests)
    units, left_out = split_frames(runs, settings, digests if settings.drop_twins else None)
    return with_twins_counted(units, digests), left_out


@together()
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

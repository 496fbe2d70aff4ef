"""Split the frames, cut patches from train and valid, and balance those of train."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from stages import params
from stages.console import UserError, counted, listed, note, progress, run, say
from stages.engine.splits import SPLITS, Split
from stages.formats.arrays.hdf5 import create_hdf5
from stages.formats.files.atomic import together, write_text
from stages.xpoint.dataset.features import features, noise_scales
from stages.xpoint.dataset.patches import (
    DESCRIPTION,
    FORMAT,
    Patch,
    Place,
    Windows,
    lay_windows,
    write_patches,
)
from stages.xpoint.dataset.split import Runs, Splitting, Unit, split_as_json, split_frames
from stages.xpoint.dataset.twins import (
    field_digests,
    twin_shares,
    with_twins_counted,
    without_twins,
)
from stages.xpoint.field.frame import Array, Frame, Indices
from stages.xpoint.field.paths import FRAMES, LABELS, PATCHES, SPLIT
from stages.xpoint.field.points import read_labels
from stages.xpoint.field.store import FrameStore, Key

VALID_PER_TRAIN = 0.1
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


@dataclass(frozen=True)
class Counts:
    occupied: int
    empty: int

    def __str__(self) -> str:
        return f"{self.occupied:,} with X-points + {self.empty:,} empty"


def counts_to_keep(available: Counts, most: int, empty_ratio: float | None) -> Counts:
    """Choose up to `most` patches, in the set ratio or else in the one they come in."""
    ratio = available.empty / available.occupied if empty_ratio is None else empty_ratio
    occupied = min(available.occupied, max(1, int(most / (1 + ratio))))
    wanted = min(round(occupied * ratio), most - occupied)
    if available.empty < wanted:
        note(
            f"too few empty patches for patchify.empty_ratio {ratio:g}: there are "
            f"{available.empty:,} of the {wanted:,} wanted; a smaller patchify.size gives more"
        )
        return Counts(min(available.occupied, most - available.empty), available.empty)
    return Counts(occupied, wanted)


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


def count_windows(lattices: Lattices) -> Indices:
    """Count each frame's windows with an X-point and without, as (2, frames)."""
    masks = (windows.occupied() for windows in lattices.values())
    return np.transpose([(mask.sum(), (~mask).sum()) for mask in masks])


def draw_patches(
    store: FrameStore, lattices: Lattices, kept: Counts, rng: np.random.Generator
) -> Iterator[tuple[Patch, Place]]:
    """Draw uniformly from each kind of window, holding a few frames at a time."""
    kinds = zip(count_windows(lattices), (kept.occupied, kept.empty), strict=True)
    quotas = [rng.multivariate_hypergeometric(available, total) for available, total in kinds]
    chosen: dict[Key, list[int]] = {}
    for (key, windows), quota in zip(lattices.items(), np.transpose(quotas), strict=True):
        if quota.any():
            occupied = windows.occupied()
            chosen[key] = [
                window
                for mask, count in zip((occupied, ~occupied), quota, strict=True)
                for window in rng.choice(np.flatnonzero(mask), count, replace=False)
            ]

    def prepare(key: Key, frame: Frame) -> tuple[Key, Array, Array]:
        field = frame.bx, frame.by, frame.grid
        return key, features(*field), noise_scales(*field)

    for key, values, scales in store.map_frames(prepare, chosen):
        windows = lattices[key]
        for window in chosen[key]:
            centre = windows.corner(window) + (windows.size - 1) / 2
            yield Patch(*windows.cut(values, window), scales), (key, centre)


def split_store(keys: Iterable[Key], settings: Splitting) -> dict[Split, list[Unit]]:
    with FrameStore(FRAMES) as store:
        digests = field_digests(store, keys)
    runs: Runs = {}
    for name, number in digests:
        runs.setdefault(name, []).append(number)
    if settings.drop_twins and not settings.test:
        runs = without_twins(runs, digests)
    units = with_twins_counted(split_frames(runs, settings), digests)
    remedy = "name other frames" if settings.test else "patchify.drop_twins: true leaves them out"
    twin_shares(units["valid"], units["test"]).warn("frames", remedy)
    return units


@together()
def main() -> None:
    settings = params.load("patchify", Patchify)
    labels = read_labels(LABELS)
    units = split_store(labels, settings)

    rng = np.random.default_rng(settings.seed)
    limits: dict[Split, tuple[int, float | None]] = {
        "train": (settings.max_patches, settings.empty_ratio),
        "valid": (max(2, round(settings.max_patches * VALID_PER_TRAIN)), None),
    }
    outcome = {}
    with FrameStore(FRAMES) as store, create_hdf5(PATCHES, FORMAT, DESCRIPTION) as file:
        size = patch_size(store, units["train"] + units["valid"], settings.size)
        for split, (most, empty_ratio) in limits.items():
            keys = ((unit.run, number) for unit in units[split] for number in unit.frames)
            lattices = {
                key: lay_windows(store.runs[key[0]].grid, labels[key], size, settings.stride, rng)
                for key in keys
            }
            available = Counts(*count_windows(lattices).sum(axis=1).tolist())
            if not available.occupied:
                raise UserError(
                    f"{LABELS}: the {split} split ({listed(unit.name for unit in units[split])}) "
                    "has no X-points; name other frames in patchify.train, valid and test"
                )
            kept = counts_to_keep(available, most, empty_ratio)
            total = kept.occupied + kept.empty
            patches = progress(draw_patches(store, lattices, kept, rng), split, total, "patch")
            write_patches(file.create_group(split), patches, total, size)
            outcome[split] = f"{available} → {kept}"
        write_text(SPLIT, split_as_json(units))

    frames = ", ".join(f"{sum(len(u.frames) for u in units[split])} {split}" for split in SPLITS)
    tested = counted(len(units["test"]), "unit")
    say(f"patchify: frames {frames} ({tested}); training patches {outcome['train']}")


if __name__ == "__main__":
    run(main)

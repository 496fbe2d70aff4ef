"""Split the frames, cut patches from train and valid, and balance those of train."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from stages import params
from stages.console import UserError, counted, listed, note, progress, run, say
from stages.engine.splits import SPLITS, Split
from stages.formats.atomic import write_text
from stages.formats.hdf5 import create_hdf5
from stages.xpoint.features import features, noise_scales
from stages.xpoint.patches import DESCRIPTION, FORMAT, Patch, write_patches
from stages.xpoint.paths import FRAMES, LABELS, PATCHES, SPLIT
from stages.xpoint.points import Labels, read_labels
from stages.xpoint.split import Runs, Splitting, Unit, split_as_json, split_frames
from stages.xpoint.store import FrameStore
from stages.xpoint.windows import Indices, Windows, lay_windows

VALID_PER_TRAIN = 0.1
SMALLEST_PATCH = 8

Lattices = dict[tuple[str, int], Windows]  # by run and frame number


class Patchify(Splitting):
    size: int = Field(32, ge=SMALLEST_PATCH, description="Side of a square patch, in cells.")
    stride: int = Field(4, ge=1, description="Cells between one possible patch and the next.")
    max_patches: int = Field(
        10_000, ge=2, description="Most training patches to keep; validation gets a tenth as many."
    )
    empty_ratio: float | None = Field(
        1.0,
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
    """Up to `most` patches, in the set ratio or else in the one they come in."""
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


def lay_lattices(
    store: FrameStore,
    labels: Labels,
    units: list[Unit],
    settings: Patchify,
    rng: np.random.Generator,
) -> Lattices:
    lattices = {}
    for unit in units:
        stored = store.runs[unit.run]
        if (side := min(stored.grid.shape)) < settings.size:
            raise UserError(
                f"{stored.files[unit.frames[0]]}: the frame ({stored.grid}) is smaller than a "
                f"patch of {settings.size}×{settings.size}; "
                + (f"set patchify.size to {side}" if side >= SMALLEST_PATCH else "leave it out")
            )
        for number in unit.frames:
            points = labels[unit.run, number]
            lattices[unit.run, number] = lay_windows(
                stored.grid, points, settings.size, settings.stride, rng
            )
    return lattices


def count_windows(lattices: Lattices) -> Indices:
    """(2, frames): each frame's windows with an X-point, and without."""
    masks = (windows.occupied() for windows in lattices.values())
    return np.transpose([(mask.sum(), (~mask).sum()) for mask in masks])


def draw_patches(
    store: FrameStore, lattices: Lattices, kept: Counts, rng: np.random.Generator
) -> Iterator[Patch]:
    """A uniform draw from each kind of window, holding one frame at a time."""
    quotas = [
        rng.multivariate_hypergeometric(available, total)
        for available, total in zip(
            count_windows(lattices), (kept.occupied, kept.empty), strict=True
        )
    ]
    for (key, windows), quota in zip(lattices.items(), np.transpose(quotas), strict=True):
        if not quota.any():
            continue
        frame = store.frame(*key)
        values = features(frame.bx, frame.by, frame.grid)
        scales = noise_scales(frame.bx, frame.by, frame.grid)
        occupied = windows.occupied()
        for mask, count in zip((occupied, ~occupied), quota, strict=True):
            for window in rng.choice(np.flatnonzero(mask), count, replace=False):
                yield Patch(*windows.cut(values, window), scales)


def main() -> None:
    settings = params.load("patchify", Patchify)
    labels = read_labels(LABELS)
    runs: Runs = {}
    for name, number in labels:
        runs.setdefault(name, []).append(number)
    units = split_frames(runs, settings)

    rng = np.random.default_rng(settings.seed)
    limits: dict[Split, tuple[int, float | None]] = {
        "train": (settings.max_patches, settings.empty_ratio),
        "valid": (max(2, round(settings.max_patches * VALID_PER_TRAIN)), None),
    }
    outcome = {}
    with FrameStore(FRAMES) as store, create_hdf5(PATCHES, FORMAT, DESCRIPTION) as file:
        for split, (most, empty_ratio) in limits.items():
            lattices = lay_lattices(store, labels, units[split], settings, rng)
            available = Counts(*count_windows(lattices).sum(axis=1).tolist())
            if not available.occupied:
                raise UserError(
                    f"{LABELS}: the {split} split ({listed(unit.name for unit in units[split])}) "
                    "has no X-points; name other frames in patchify.train, valid and test"
                )
            kept = counts_to_keep(available, most, empty_ratio)
            total = kept.occupied + kept.empty
            patches = progress(draw_patches(store, lattices, kept, rng), split, total, "patch")
            write_patches(file.create_group(split), patches, total, settings.size)
            outcome[split] = f"{available} → {kept}"
        write_text(SPLIT, split_as_json(units))

    frames = ", ".join(f"{sum(len(u.frames) for u in units[split])} {split}" for split in SPLITS)
    tested = counted(len(units["test"]), "unit")
    say(f"patchify: frames {frames} ({tested}); training patches {outcome['train']}")


if __name__ == "__main__":
    run(main)

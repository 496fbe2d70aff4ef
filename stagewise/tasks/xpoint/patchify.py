"""Cutting a balanced set of patches from the frames of a split."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import h5py
import numpy as np
from pydantic import Field

from stagewise.core.console import UserError, counted, listed, progress
from stagewise.core.patches import Balancer, Lattice, lattice_starts
from stagewise.core.splits import SPLITS, Split
from stagewise.tasks.xpoint.dataset.patches import (
    Patch,
    Place,
    features,
    noise_scales,
    write_patches,
)
from stagewise.tasks.xpoint.dataset.split import Splitting, Unit, Units, frame_keys
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Mask
from stagewise.tasks.xpoint.field.paths import LABELS
from stagewise.tasks.xpoint.field.points import Labels
from stagewise.tasks.xpoint.field.store import FrameStore, Key

SMALLEST_PATCH, USUAL_PATCH = 8, 64
MARGIN = 12  # X-points this many cells outside a patch are kept, as their targets may reach in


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
class Windows(Lattice):
    """The squares of one frame that patches may be cut from."""

    grid: Grid
    points: Array

    def empty(self) -> Mask:
        """Mark which windows hold no X-point."""
        covers = []  # for each axis, [start, point]
        for axis, starts in enumerate(self.starts):
            offsets = np.floor(self.points[:, axis] + 0.5) - starts[:, None]
            if self.grid.periodic[axis]:
                offsets %= self.grid.shape[axis]
            covers.append(((offsets >= 0) & (offsets < self.size)).astype(np.float32))
        return np.ravel(covers[0] @ covers[1].T == 0)

    def cut(self, values: Array, window: int) -> tuple[Array, Array]:
        """Cut out a window's features, and the X-points in and around it as indices into it."""
        corner = self.corner(window)
        i, j = corner[:, None] + np.arange(self.size)
        points = self._images - corner
        near = ((points >= -MARGIN) & (points < self.size + MARGIN)).all(axis=1)
        return values.take(i, 1, mode="wrap").take(j, 2, mode="wrap"), points[near]

    @cached_property
    def _images(self) -> Array:
        """The points with their periodic images: on a small frame, several may be near a window."""
        shifts = np.unique(np.mgrid[-1:3, -1:3].reshape(2, -1).T * self.grid.boxsize, axis=0)
        return (self.points + shifts[:, None]).reshape(-1, 2)


class PatchCutter:
    """Cuts patches of one size from train and valid, by one seeded stream of random numbers."""

    def __init__(self, store: FrameStore, labels: Labels, units: Units, settings: Patchify) -> None:
        self.store, self.labels, self.units = store, labels, units
        self.size = _patch_size(store, units["train"] + units["valid"], settings.size)
        self.stride = settings.stride
        self.rng = np.random.default_rng(settings.seed)

    def write(self, file: h5py.File, split: Split, most: int, empty_ratio: float | None) -> str:
        """Store up to `most` patches of a split, and say how many there were and are."""
        windows = {key: self._windows(key) for key in frame_keys(self.units[split])}
        balancer = Balancer.counting(list(windows), lambda key: windows[key].empty(), kinds=2)
        if not balancer.available[0]:
            names = listed(unit.name for unit in self.units[split])
            raise UserError(
                f"{LABELS}: the {split} split ({names}) has no X-points; name other frames in "
                "patchify.train, valid and test"
            )
        kept = balancer.to_keep(most, empty_ratio)
        patches = self._cut(windows, dict(balancer.draw(kept, self.rng)))
        count = sum(kept)
        group = file.create_group(split)
        write_patches(group, progress(patches, split, count, "patch"), count, self.size)
        return f"{_kinds_in_words(balancer.available)} → {_kinds_in_words(kept)}"

    def _windows(self, key: Key) -> Windows:
        grid = self.store.runs[key[0]].grid
        starts = lattice_starts(grid.shape, self.size, self.stride, self.rng, grid.periodic)
        return Windows(self.size, starts, grid, self.labels[key])

    def _cut(
        self, windows: Mapping[Key, Windows], chosen: Mapping[Key, list[int]]
    ) -> Iterator[tuple[Patch, Place]]:
        """Cut the chosen windows, holding a few frames at a time."""

        def prepare(key: Key, frame: Frame) -> tuple[Key, Array, Array]:
            field = frame.bx, frame.by, frame.grid
            return key, features(*field), noise_scales(*field)

        for key, values, scales in self.store.map_frames(prepare, chosen):
            for window in chosen[key]:
                centre = windows[key].corner(window) + (self.size - 1) / 2
                yield Patch(*windows[key].cut(values, window), scales), Place(*key, centre)


def _patch_size(store: FrameStore, units: list[Unit], wanted: int | None) -> int:
    """Choose the side of a patch, which must fit into the narrowest frame."""
    narrowest = min(units, key=lambda unit: min(store.runs[unit.run].grid.shape))
    stored = store.runs[narrowest.run]
    side = min(stored.grid.shape)
    size = wanted or min(max(side, SMALLEST_PATCH), USUAL_PATCH)
    if side < size:
        way_out = f"set patchify.size to {side}" if side >= SMALLEST_PATCH else "leave it out"
        raise UserError(
            f"{stored.files[narrowest.frames[0]]}: the frame ({stored.grid}) is smaller than a "
            f"patch of {size}×{size}; {way_out}"
        )
    return size


def _kinds_in_words(counts: Sequence[int]) -> str:
    return f"{counts[0]:,} with X-points + {counts[1]:,} empty"


def split_in_words(units: Units) -> str:
    frames = ", ".join(f"{len(frame_keys(units[split]))} {split}" for split in SPLITS)
    return f"frames {frames} ({counted(len(units['test']), 'unit')})"

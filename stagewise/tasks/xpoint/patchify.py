"""The windows of a frame that patches are cut from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from stagewise.core.console import UserError
from stagewise.core.patches import Balancer, Lattice
from stagewise.core.splits import Split
from stagewise.tasks.xpoint.dataset.patches import Patch, Place, features, noise_scales
from stagewise.tasks.xpoint.dataset.split import (
    Runs,
    Splitting,
    Unit,
    field_digests,
    split_frames,
    with_twins_counted,
    without_twins,
)
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid
from stagewise.tasks.xpoint.field.paths import FRAMES
from stagewise.tasks.xpoint.field.store import FrameStore, Key

MARGIN = 12  # X-points this many cells outside a patch are kept, as their targets may reach in


@dataclass(frozen=True)
class Windows(Lattice):
    grid: Grid
    points: Array

    def empty(self) -> NDArray[np.bool_]:
        """Mark which windows hold no X-point."""
        covers = []
        for axis, starts in enumerate(self.starts):
            within = np.floor(self.points[:, axis] + 0.5) - starts[:, None]
            within = within % self.grid.shape[axis] if self.grid.periodic[axis] else within
            covers.append(((within >= 0) & (within < self.size)).astype(np.float32))
        return np.ravel(covers[0] @ covers[1].T == 0)

    def cut(self, features: Array, window: int) -> tuple[Array, Array]:
        """Cut out a window's features, and the X-points in and around it as indices into it."""
        corner = self.corner(window)
        i, j = corner[:, None] + np.arange(self.size)
        points = self._images - corner
        near = ((points >= -MARGIN) & (points < self.size + MARGIN)).all(axis=1)
        return features.take(i, 1, mode="wrap").take(j, 2, mode="wrap"), points[near]

    @cached_property
    def _images(self) -> Array:
        """The points with their periodic images: on a small frame, several may be near a window."""
        shifts = np.unique(np.mgrid[-1:3, -1:3].reshape(2, -1).T * self.grid.boxsize, axis=0)
        return (self.points + shifts[:, None]).reshape(-1, 2)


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

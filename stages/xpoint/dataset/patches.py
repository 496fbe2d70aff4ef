"""Patches, which are squares of features with their X-points: cutting, storing, reading."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from stages.console import UserError
from stages.formats.arrays.hdf5 import open_hdf5
from stages.formats.files.binary import read_at
from stages.formats.files.versions import Format
from stages.xpoint.field.frame import Array, Grid, Indices
from stages.xpoint.field.store import Key

FORMAT = Format("stagewise.patches", 1)
DESCRIPTION = (
    "Groups train and valid. features is [patch, (bx, by, jz), x, y], without units. Patch n has "
    "the X-points points[first_point[n] : first_point[n + 1]], as indices into it. Its middle "
    "lies at the indices centre[n] of the frame that run[n] and frame[n] name."
)
MARGIN = 12  # X-points this many cells outside a patch are kept, as their targets may reach in
WRITTEN_AT_ONCE = 64


@dataclass(frozen=True)
class Patch:
    features: Array  # (3, size, size)
    points: Array  # (n, 2)
    noise_scales: Array  # (2,), see features.noise_scales


Place = tuple[Key, Array]  # a frame, and indices into it


def write_patches(
    group: h5py.Group, patches: Iterable[tuple[Patch, Place]], count: int, size: int
) -> None:
    features = group.create_dataset("features", (count, 3, size, size), "f4")
    points, scales, places = list[Array](), list[Array](), list[Place]()
    remaining = iter(patches)
    while placed := list(islice(remaining, WRITTEN_AT_ONCE)):
        some = [patch for patch, _ in placed]
        places += [place for _, place in placed]
        features[len(points) : len(points) + len(some)] = np.array([it.features for it in some])
        points += [it.points for it in some]
        scales += [it.noise_scales for it in some]
    group["points"] = np.concatenate(points, dtype="f4")
    group["first_point"] = np.cumsum([0, *map(len, points)])
    group["noise_scales"] = np.array(scales, dtype="f4")
    group["run"] = np.array([run.encode() for (run, _), _ in places])
    group["frame"] = [number for (_, number), _ in places]
    group["centre"] = np.array([centre for _, centre in places], dtype="f4")


class PatchStore:
    """One split's patches, read as they are asked for, from any process.

    The features lie end to end in the file, where a plain read takes a tenth of h5py's time.
    """

    def __init__(self, path: Path, split: str) -> None:
        with open_hdf5(path, FORMAT) as file:
            self._points, self._first, self._scales = (
                file[split][name][()] for name in ("points", "first_point", "noise_scales")
            )
            features = file[split]["features"]
            self._path, self._split, self._shape = path, split, features.shape[1:]
            self.size: int = features.shape[-1]
            self._start = features.id.get_offset()
        if self._start is None:
            raise UserError(f"{path}: has been repacked; `dvc repro --force patchify` mends it")

    def __len__(self) -> int:
        return len(self._scales)

    def places(self) -> tuple[list[Key], Array]:
        """Read each patch's frame, and the indices (n, 2) of its middle there."""
        with open_hdf5(self._path, FORMAT) as file:
            if "centre" not in (group := file[self._split]):
                raise UserError(
                    f"{self._path}: does not say where its patches lie, which model.target: field "
                    "needs; `dvc repro --force patchify` mends it"
                )
            runs = (name.decode() for name in group["run"][()])
            return list(zip(runs, group["frame"][()].tolist(), strict=True)), group["centre"][()]

    def __getitem__(self, index: int) -> Patch:
        size = 4 * math.prod(self._shape)
        data = read_at(self._path, self._start + index * size, size)
        points = self._points[self._first[index] : self._first[index + 1]]
        return Patch(np.frombuffer(data, "f4").reshape(self._shape), points, self._scales[index])


@dataclass(frozen=True)
class Windows:
    """A lattice of squares that takes no notice of the X-points, so they lie anywhere in them."""

    grid: Grid
    size: int
    starts: tuple[Indices, Indices]
    points: Array

    def occupied(self) -> NDArray[np.bool_]:
        """Mark which windows hold an X-point, flat in C order."""
        covers = []
        for axis, starts in enumerate(self.starts):
            within = np.floor(self.points[:, axis] + 0.5) - starts[:, None]
            within = within % self.grid.shape[axis] if self.grid.periodic[axis] else within
            covers.append(((within >= 0) & (within < self.size)).astype(np.float32))
        return np.ravel(covers[0] @ covers[1].T > 0)

    def corner(self, window: int) -> Indices:
        row, column = divmod(window, len(self.starts[1]))
        return np.array([self.starts[0][row], self.starts[1][column]])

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


def lay_windows(
    grid: Grid, points: Array, size: int, stride: int, rng: np.random.Generator
) -> Windows:
    """Lay a lattice of windows, which wrap around a periodic axis and stop at walls."""
    starts = []
    for length, periodic in zip(grid.shape, grid.periodic, strict=True):
        lattice = np.arange(-rng.integers(stride), length, stride)
        starts.append(np.unique(lattice % length if periodic else lattice.clip(0, length - size)))
    return Windows(grid, size, (starts[0], starts[1]), points)

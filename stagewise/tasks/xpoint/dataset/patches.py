"""Patches, which are squares of features with their X-points, and the file that stores them.

The features are Bx, By and Jz, without units. ψ is left out: its value at a place depends on the
whole frame and on a gauge, and its slopes are B.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from stagewise.core.console import UserError
from stagewise.core.files import Format
from stagewise.io.arrays import open_hdf5, read_at
from stagewise.tasks.xpoint.field.frame import Array, Grid
from stagewise.tasks.xpoint.field.physics import current, rms
from stagewise.tasks.xpoint.field.store import Key

FORMAT = Format("stagewise.patches", 1)
DESCRIPTION = (
    "Groups train and valid. features is [patch, (bx, by, jz), x, y], without units. Patch n has "
    "the X-points points[first_point[n] : first_point[n + 1]], as indices into it. Its middle "
    "lies at the indices centre[n] of the frame that run[n] and frame[n] name."
)
WRITTEN_AT_ONCE = 64


def component_weights(grid: Grid) -> Array:
    """Return the factors that make Bx and By the slopes of ψ per cell, up to a common one.

    The weighted field is the one that the same ψ has on square cells.
    """
    return np.array(grid.spacing[::-1]) / np.abs(grid.spacing).max()


def features(bx: Array, by: Array, grid: Grid) -> Array:
    """Return B on square cells of side 1 with an rms of 1, and its Jz, as (3, nx, ny) float32."""
    weights = component_weights(grid)
    strength = np.hypot(*(weights * (rms(bx), rms(by)))) / np.sqrt(2)
    field = np.stack([bx, by], dtype=np.float32)
    field *= (weights / (strength or 1))[:, None, None]
    return with_current(field, Grid(grid.shape, periodic=grid.periodic))


def with_current(field: Array, grid: Grid) -> Array:
    """Add Jz to B (2, nx, ny), as a third channel."""
    return np.concatenate([field, current(field[0], field[1], grid)[None]])


def noise_scales(bx: Array, by: Array, grid: Grid) -> Array:
    """Return the size in `features` of noise on Bx and on By that is as strong as B."""
    weights, sizes = component_weights(grid), (rms(bx), rms(by))
    return np.abs(weights) * np.hypot(*sizes) / (np.hypot(*(weights * sizes)) or 1)


@dataclass(frozen=True)
class Patch:
    features: Array  # (3, size, size)
    points: Array  # (n, 2), as indices into the patch
    noise_scales: Array  # (2,), of its frame


class Place(NamedTuple):
    """Where a patch was cut: its frame, and the indices (2,) of its middle there."""

    run: str
    frame: int
    centre: Array


def write_patches(
    group: h5py.Group, patches: Iterable[tuple[Patch, Place]], count: int, size: int
) -> None:
    """Store `count` patches, holding the features of only a few at a time."""
    stored = group.create_dataset("features", (count, 3, size, size), "f4")
    points, scales = [], []
    places: list[Place] = []
    remaining = iter(patches)
    while batch := list(islice(remaining, WRITTEN_AT_ONCE)):
        start = len(places)
        stored[start : start + len(batch)] = np.array([patch.features for patch, _ in batch])
        for patch, place in batch:
            points.append(patch.points)
            scales.append(patch.noise_scales)
            places.append(place)
    group["points"] = np.concatenate(points, dtype="f4")
    group["first_point"] = np.cumsum([0, *map(len, points)])
    group["noise_scales"] = np.array(scales, dtype="f4")
    group["run"] = np.array([place.run.encode() for place in places])
    group["frame"] = [place.frame for place in places]
    group["centre"] = np.array([place.centre for place in places], dtype="f4")


class PatchStore:
    """One split's patches, read as they are asked for, from any process.

    The features lie end to end in the file, where a plain read takes a tenth of h5py's time.
    """

    def __init__(self, path: Path, split: str) -> None:
        self._path, self._split = path, split
        with open_hdf5(path, FORMAT) as file:
            group = file[split]
            self._points = group["points"][()]
            self._first_point = group["first_point"][()]
            self._noise_scales = group["noise_scales"][()]
            self._shape = group["features"].shape[1:]
            self._offset = group["features"].id.get_offset()
        if self._offset is None:
            raise UserError(f"{path}: has been repacked; `dvc repro --force patchify` mends it")
        self.size: int = self._shape[-1]

    def __len__(self) -> int:
        return len(self._noise_scales)

    def __getitem__(self, index: int) -> Patch:
        length = 4 * math.prod(self._shape)
        data = read_at(self._path, self._offset + index * length, length)
        values = np.frombuffer(data, "f4").reshape(self._shape)
        points = self._points[self._first_point[index] : self._first_point[index + 1]]
        return Patch(values, points, self._noise_scales[index])

    def places(self) -> tuple[list[Key], Array]:
        """Read each patch's frame, and the indices (n, 2) of its middle there."""
        with open_hdf5(self._path, FORMAT) as file:
            group = file[self._split]
            if "centre" not in group:
                raise UserError(
                    f"{self._path}: does not say where its patches lie, which model.target: field "
                    "needs; `dvc repro --force patchify` mends it"
                )
            runs = [name.decode() for name in group["run"][()]]
            return list(zip(runs, group["frame"][()].tolist(), strict=True)), group["centre"][()]

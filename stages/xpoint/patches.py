"""The patch store: square cuts of features, each with the X-points in and around it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from stages.formats.hdf5 import open_hdf5
from stages.formats.versions import Format
from stages.xpoint.frame import Array

FORMAT = Format("stagewise.patches", 1)
DESCRIPTION = (
    "Groups train and valid. features is [patch, (bx, by, jz), x, y], without units. Patch n has "
    "the X-points points[first_point[n] : first_point[n + 1]], as indices into it."
)
MARGIN = 12  # X-points this many cells outside a patch are kept, as their targets may reach in


@dataclass(frozen=True)
class Patch:
    features: Array  # (3, size, size)
    points: Array  # (n, 2)
    noise_scales: Array  # (2,), see features.noise_scales


def write_patches(group: h5py.Group, patches: Iterable[Patch], count: int, size: int) -> None:
    features = group.create_dataset("features", (count, 3, size, size), "f4")
    points, scales = [], []
    for index, patch in enumerate(patches):
        features[index] = patch.features
        points.append(patch.points)
        scales.append(patch.noise_scales)
    group["points"] = np.concatenate(points, dtype="f4")
    group["first_point"] = np.cumsum([0, *map(len, points)])
    group["noise_scales"] = np.array(scales, dtype="f4")


class PatchStore:
    """One split's patches, read as they are asked for, from any process."""

    def __init__(self, path: Path, split: str) -> None:
        self._path, self._split = path, split
        self._features: dict[int, h5py.Dataset] = {}  # by process: a handle does not survive a fork
        with open_hdf5(path, FORMAT) as file:
            self._points, self._first, self._scales = (
                file[split][name][()] for name in ("points", "first_point", "noise_scales")
            )

    def __len__(self) -> int:
        return len(self._scales)

    def __getitem__(self, index: int) -> Patch:
        if (process := os.getpid()) not in self._features:
            self._features[process] = open_hdf5(self._path)[self._split]["features"]
        points = self._points[self._first[index] : self._first[index + 1]]
        return Patch(self._features[process][index], points, self._scales[index])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_features": {}}

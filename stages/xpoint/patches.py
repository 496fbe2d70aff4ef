"""The patch store: square cuts of features, each with the X-points in and around it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import h5py
import numpy as np

from stages.console import UserError
from stages.formats.binary import read_at
from stages.formats.hdf5 import open_hdf5
from stages.formats.versions import Format
from stages.xpoint.frame import Array

FORMAT = Format("stagewise.patches", 1)
DESCRIPTION = (
    "Groups train and valid. features is [patch, (bx, by, jz), x, y], without units. Patch n has "
    "the X-points points[first_point[n] : first_point[n + 1]], as indices into it."
)
MARGIN = 12  # X-points this many cells outside a patch are kept, as their targets may reach in
WRITTEN_AT_ONCE = 64


@dataclass(frozen=True)
class Patch:
    features: Array  # (3, size, size)
    points: Array  # (n, 2)
    noise_scales: Array  # (2,), see features.noise_scales


def write_patches(group: h5py.Group, patches: Iterable[Patch], count: int, size: int) -> None:
    features = group.create_dataset("features", (count, 3, size, size), "f4")
    points, scales = list[Array](), list[Array]()
    remaining = iter(patches)
    while some := list(islice(remaining, WRITTEN_AT_ONCE)):
        features[len(points) : len(points) + len(some)] = np.array([it.features for it in some])
        points += [it.points for it in some]
        scales += [it.noise_scales for it in some]
    group["points"] = np.concatenate(points, dtype="f4")
    group["first_point"] = np.cumsum([0, *map(len, points)])
    group["noise_scales"] = np.array(scales, dtype="f4")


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
            self._path, self._start, self._shape = (
                path,
                features.id.get_offset(),
                features.shape[1:],
            )
        if self._start is None:
            raise UserError(
                f"{path}: has been repacked; `dvc repro --force patchify` writes it anew"
            )

    def __len__(self) -> int:
        return len(self._scales)

    def __getitem__(self, index: int) -> Patch:
        size = 4 * math.prod(self._shape)
        data = read_at(self._path, self._start + index * size, size)
        points = self._points[self._first[index] : self._first[index + 1]]
        return Patch(np.frombuffer(data, "f4").reshape(self._shape), points, self._scales[index])

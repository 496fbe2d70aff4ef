"""The converted trajectories of a split, read lazily."""

import os
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import h5py

from stages.formats.hdf5 import open_hdf5
from stages.formats.versions import Format
from stages.particles.trajectory import Trajectory

FORMAT = Format("stagewise.trajectories", 1)
KEPT_OPEN = 128


class Store:
    """In the order of their contents' hashes, so that neither names nor layout change a result."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._opened: _Opened | None = None
        with open_hdf5(path, FORMAT) as file:
            found = sorted((file[name].attrs["sha256"], name) for name in file)
            self.digests = {name: digest for digest, name in found}
            self.steps = {name: len(file[name]["positions"]) for name in self.digests}

    def __getitem__(self, name: str) -> Trajectory:
        if self._opened and self._opened.process != os.getpid():
            self._opened.file.close()  # or HDF5 would hand a forked worker its parent's again
            self._opened = None
        self._opened = self._opened or _Opened(self.path)
        return self._opened.trajectory(name)

    def __iter__(self) -> Iterator[Trajectory]:
        return map(self.__getitem__, self.digests)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}


class _Opened:
    """One process's handle. Opening a trajectory costs more than reading a few of its frames."""

    def __init__(self, path: Path) -> None:
        self.process = os.getpid()
        self.file = h5py.File(path, rdcc_nbytes=0)  # or each open trajectory would cache megabytes
        self.trajectory = lru_cache(KEPT_OPEN)(partial(_trajectory, self.file))


def _trajectory(file: h5py.File, name: str) -> Trajectory:
    group = file[name]
    material = group["material_property"][()] if group.attrs["has_material"] else None
    return Trajectory(name, group["positions"], group["particle_type"][()], material)

"""The converted trajectories of a split, read lazily."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from stages.formats.hdf5 import open_hdf5
from stages.formats.versions import Format
from stages.particles.trajectory import Trajectory

FORMAT = Format("stagewise.trajectories", 1)
KEPT_OPEN = 128
INDEX_BYTES = 2**18  # of HDF5's cache of where things are, which takes ten times that in memory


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
    """One process's handle, whose memory does not grow with the file."""

    def __init__(self, path: Path) -> None:
        self.process, self.kept = os.getpid(), dict[str, Trajectory]()
        self.file = h5py.File(path, rdcc_nbytes=0)  # or each open trajectory would cache megabytes
        index = self.file.id.get_mdc_config()
        index.min_size = index.initial_size = index.max_size = INDEX_BYTES
        index.set_initial_size = True
        self.file.id.set_mdc_config(index)

    def trajectory(self, name: str) -> Trajectory:
        """Opening one costs more than reading a few of its frames, so the first few stay open.

        Replacing them would gain nothing, as they are read in no order, and would fragment memory.
        """
        if name in self.kept:
            return self.kept[name]
        group = self.file[name]
        material = group["material_property"][()] if group.attrs["has_material"] else None
        opened = Trajectory(name, group["positions"], group["particle_type"][()], material)
        if len(self.kept) < KEPT_OPEN:
            self.kept[name] = opened
        return opened

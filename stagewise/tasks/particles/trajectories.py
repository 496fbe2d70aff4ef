"""One run of a particle simulation, and what makes it sound."""

import hashlib
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.lib.format import write_array
from numpy.typing import NDArray

from stagewise.core.console import UserError
from stagewise.core.files import Format, atomic_file
from stagewise.io.arrays import create_hdf5, open_hdf5

Array = NDArray[np.float64]
AXES = "xyz"


@dataclass(frozen=True)
class Trajectory:
    name: str
    positions: Any  # [step, particle, axis]: an array, or an HDF5 dataset that is read by slices
    types: NDArray[np.int64]  # [particle]
    material: NDArray[np.floating] | None  # [particle]

    def frames(self, start: int = 0, stop: int | None = None) -> Array:
        return np.asarray(self.positions[start:stop], np.float64)

    def frame(self, step: int) -> Array:
        return np.asarray(self.positions[step], np.float64)

    def windows(self, length: int) -> Iterator[Array]:
        """Yield every `length` frames in a row."""
        for start in range(len(self.positions) - length + 1):
            yield self.frames(start, start + length)

    def digest(self) -> str:
        """Hash the values alone, whatever their name, dtype or file."""
        digest = hashlib.sha256(repr(self.positions.shape).encode())
        for part in (*self.positions, self.types, () if self.material is None else self.material):
            digest.update(np.asarray(part, "<f8").tobytes())
        return digest.hexdigest()


def checked(where: str, name: str, positions: Any, types: Any, material: Any) -> Trajectory:
    """Make a trajectory from arrays as a file has them. An error starts with `where`."""
    positions = _numbers(where, "positions", positions)
    if positions.ndim != 3 or positions.shape[2] not in (2, 3) or not positions.size:
        raise UserError(
            f"{where}: the positions have the shape {positions.shape}; expected (steps, particles, "
            "2 or 3)"
        )
    for step, particle, _ in np.argwhere(~np.isfinite(positions))[:1]:
        raise UserError(
            f"{where}, step {step}: particle {particle} is at {positions[step, particle].tolist()}"
            "; mend the trajectory, or leave it out"
        )
    count = positions.shape[1]
    types = _per_particle(where, "particle types", types, count)
    if (types % 1).any() or abs(types).max() >= 2**31:
        raise UserError(f"{where}: the particle types must be small whole numbers")
    if material is not None:
        material = _per_particle(where, "material properties", material, count)
    return Trajectory(name, positions, types.astype(np.int64), material)


def _per_particle(where: str, what: str, given: Any, count: int) -> NDArray[np.floating]:
    values = _numbers(where, what, given)
    if values.size not in (1, count) or values.squeeze().ndim > 1:
        raise UserError(
            f"{where}: the {what} have the shape {values.shape}; expected one number, or one for "
            f"each of the {count:,} particles of positions that are (steps, particles, axes)"
        )
    if not np.isfinite(values).all():
        raise UserError(f"{where}: some {what} are not finite")
    return np.resize(values, count)


def _numbers(where: str, what: str, given: Any) -> NDArray[np.floating]:
    try:
        values = np.asarray(given)
    except ValueError:
        raise UserError(f"{where}: the {what} have rows of different lengths") from None
    except (TypeError, RuntimeError) as error:  # of a tensor that numpy cannot hold
        raise UserError(f"{where}: the {what} are no array ({error})") from None
    if values.dtype.kind not in "biuf":
        raise UserError(f"{where}: the {what} are not numbers")
    single = values.dtype.kind == "f" and values.dtype.itemsize <= 4
    return values.astype(np.float32 if single else np.float64, copy=False)


SIMULATED = Path("data/simulated")
TRAJECTORIES = Path("data/trajectories")
METADATA = "metadata.json"
DESCRIPTION = "A group per trajectory; positions is [step, particle, axis]."
CHUNK_BYTES = 2**14  # small, because training reads a few frames at a time
FORMAT = Format("stagewise.trajectories", 1)
KEPT_OPEN = 128
INDEX_BYTES = 2**18  # of HDF5's cache of where things are, which takes ten times that in memory


def store_of(split: str, folder: Path = TRAJECTORIES) -> Path:
    return folder / f"{split}.h5"


def write_npz(path: Path, trajectories: Iterable[Trajectory]) -> None:
    with atomic_file(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for it in trajectories:
            parts = [part for part in (it.positions, it.types, it.material) if part is not None]
            member = zipfile.ZipInfo(f"{it.name}.npy")  # with a fixed date, for the same bytes
            with archive.open(member, "w", force_zip64=True) as stream:
                write_array(stream, np.fromiter(parts, object))


def write_hdf5(path: Path, trajectories: Iterable[Trajectory]) -> int:
    with create(path) as file:
        for trajectory in trajectories:
            add_trajectory(file, trajectory)
        return len(file)


def create(path: Path) -> AbstractContextManager[h5py.File]:
    return create_hdf5(path, FORMAT, DESCRIPTION)


def add_trajectory(file: h5py.File, trajectory: Trajectory) -> None:
    positions, material = trajectory.positions, trajectory.material
    group = file.create_group(trajectory.name)
    group.attrs.update(sha256=trajectory.digest(), has_material=material is not None)
    steps = np.clip(CHUNK_BYTES // positions[0].nbytes, 1, len(positions))
    group.create_dataset("positions", data=positions, chunks=(steps, *positions.shape[1:]))
    group["particle_type"] = trajectory.types
    # GNS's loader needs one.
    group["material_property"] = np.zeros(len(trajectory.types)) if material is None else material


class Store:
    """A split's trajectories, ordered by hash, so that no name or layout changes a result."""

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
        """Open a trajectory. That costs more than reading a few frames, so the first stay open.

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

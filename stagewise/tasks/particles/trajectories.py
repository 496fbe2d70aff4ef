"""One run of a particle simulation, and the stores of such runs, in GNS's layouts."""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
from numpy.lib.format import write_array
from numpy.typing import NDArray

from stagewise.core.files import Format, atomic_file
from stagewise.core.fold_paths import in_fold
from stagewise.io.arrays import create_hdf5, open_hdf5
from stagewise.tasks.particles.box import Array, Box

SIMULATED = Path("data/simulated")
TRAJECTORIES = in_fold(Path("data/trajectories"))
METADATA = "metadata.json"
DESCRIPTION = "A group per trajectory; positions is [step, particle, axis]."
CHUNK_BYTES = 2**14  # small, because training reads a few frames at a time
FORMAT = Format("stagewise.trajectories", 2)
MATERIAL = "material"  # the name of GNS's property
KEPT_OPEN = 128
INDEX_BYTES = 2**18  # of HDF5's cache of where things are, which takes ten times that in memory

Properties = dict[str, NDArray[np.floating]]  # each [particle], and constant in time
OPTIONAL_ARRAYS = "times", "timesteps", "ids"


@dataclass(frozen=True)
class Trajectory:
    name: str
    positions: Any  # [step, particle, axis]: an array, or an HDF5 dataset that is read by slices
    types: NDArray[np.int64]  # [particle]
    properties: Properties = field(default_factory=dict)
    # What its file may say too:
    box: Box | None = None
    times: Array | None = None  # [step], in the data's units
    timesteps: NDArray[np.int64] | None = None  # [step], as the simulator counts them
    type_names: tuple[str, ...] = ()  # of the types 1, 2, …
    ids: NDArray[np.int64] | None = None  # [particle]
    stride: int = 1  # the source's frames for each of these
    has_gns_types: bool = True  # in which 3 marks the prescribed particles

    def frames(self, start: int = 0, stop: int | None = None) -> Array:
        return np.array(self.positions[start:stop], np.float64)

    def frame(self, step: int) -> Array:
        return np.array(self.positions[step], np.float64)

    def cut(self, start: int = 0, stop: int | None = None, every: int = 1) -> Self:
        """Keep a slice of the frames."""
        kept = slice(start, stop, every)
        return replace(
            self,
            positions=self.positions[kept],
            times=None if self.times is None else self.times[kept],
            timesteps=None if self.timesteps is None else self.timesteps[kept],
            stride=self.stride * every,
        )

    @property
    def dt(self) -> float | None:
        """The time between frames, if the file says it."""
        return _interval(self.times)

    @property
    def timesteps_per_frame(self) -> int | None:
        return round(interval) if (interval := _interval(self.timesteps)) else None

    def with_type_names(self, names: Sequence[str]) -> Self:
        """Number the named types by their places in `names`, which has them all."""
        if not self.type_names:
            return self
        numbers = np.array([names.index(name) + 1 for name in self.type_names])
        return replace(self, types=numbers[self.types - 1], type_names=tuple(names))

    def material(self) -> NDArray[np.floating] | None:
        """Join the properties as GNS has them: [particle] for one, or else [particle, property]."""
        columns = list(self.properties.values())
        return np.column_stack(columns) if len(columns) > 1 else next(iter(columns), None)

    def digest(self) -> str:
        """Hash the values alone, whatever their name, dtype or file."""
        digest = hashlib.sha256(repr(self.positions.shape).encode())
        properties = (self.properties[name] for name in sorted(self.properties))
        for part in (*self.positions, self.types, *properties):
            digest.update(np.asarray(part, "<f8").tobytes())
        return digest.hexdigest()


def _interval(clock: NDArray[Any] | None) -> float | None:
    return None if clock is None or len(clock) < 2 else float(np.diff(clock).mean())


def store_path(split: str, folder: Path = TRAJECTORIES) -> Path:
    return folder / f"{split}.h5"


def write_npz(path: Path, trajectories: Iterable[Trajectory]) -> None:
    """Write each trajectory as an object array of its positions, types and any material."""
    with atomic_file(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for trajectory in trajectories:
            parts = [trajectory.positions, trajectory.types]
            if trajectory.properties:
                parts.append(trajectory.material())
            member = zipfile.ZipInfo(f"{trajectory.name}.npy")  # of a fixed date, for fixed bytes
            with archive.open(member, "w", force_zip64=True) as stream:
                write_array(stream, np.fromiter(parts, object))
            if trajectory.stride > 1:
                archive.comment = f"stride={trajectory.stride}".encode()


def write_hdf5(path: Path, trajectories: Iterable[Trajectory]) -> int:
    """Write a store, and count its trajectories."""
    with create_store(path) as file:
        for trajectory in trajectories:
            add_trajectory(file, trajectory)
        return len(file)


def create_store(path: Path) -> AbstractContextManager[h5py.File]:
    return create_hdf5(path, FORMAT, DESCRIPTION)


def add_trajectory(file: h5py.File, trajectory: Trajectory) -> None:
    positions, material = trajectory.positions, trajectory.material()
    group = file.create_group(trajectory.name)
    group.attrs.update(sha256=trajectory.digest(), has_material=material is not None)
    steps = np.clip(CHUNK_BYTES // positions[0].nbytes, 1, len(positions))
    group.create_dataset("positions", data=positions, chunks=(steps, *positions.shape[1:]))
    group["particle_type"] = trajectory.types
    # GNS's loader needs one.
    group["material_property"] = np.zeros(len(trajectory.types)) if material is None else material
    group.attrs.update(stride=trajectory.stride, has_gns_types=trajectory.has_gns_types)
    group.attrs["properties"] = json.dumps(list(trajectory.properties))
    group.attrs["type_names"] = json.dumps(trajectory.type_names)
    if box := trajectory.box:
        group.attrs.update(bounds=box.bounds, periodic=box.periodic, open_sides=box.open_sides)
    for name in OPTIONAL_ARRAYS:
        if (values := getattr(trajectory, name)) is not None:
            group[name] = values


def stored_trajectory(name: str, group: h5py.Group) -> Trajectory:
    """Open what `add_trajectory` wrote, in any version, and leave the positions on disk."""
    attrs = dict(group.attrs)
    names = [MATERIAL] if attrs["has_material"] else []
    if "properties" in attrs:
        names = json.loads(attrs["properties"])
    columns = np.atleast_2d(group["material_property"][()].T)
    has_box = "bounds" in attrs
    return Trajectory(
        name,
        group["positions"],
        group["particle_type"][()],
        dict(zip(names, columns, strict=False)),
        Box(attrs["bounds"], attrs["periodic"], attrs["open_sides"]) if has_box else None,
        type_names=tuple(json.loads(attrs.get("type_names", "[]"))),
        stride=int(attrs.get("stride", 1)),
        has_gns_types=bool(attrs.get("has_gns_types", True)),
        **{key: group[key][()] for key in OPTIONAL_ARRAYS if key in group},
    )


class Store:
    """A split's trajectories, ordered by hash, so that no name or layout changes a result."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_hdf5(path, FORMAT) as file:
            found = sorted((file[name].attrs["sha256"], name) for name in file)
            self.digests = {name: digest for digest, name in found}
            self.steps = {name: len(file[name]["positions"]) for name in self.digests}
        self._file: h5py.File = None
        self._process = 0  # that opened it

    def __getitem__(self, name: str) -> Trajectory:
        """Open a trajectory. That costs more than reading a few frames, so the first stay open.

        Replacing them would gain nothing, as they are read in no order, and would fragment memory.
        """
        if self._process != os.getpid():
            self._open()
        if name in self._kept:
            return self._kept[name]
        opened = stored_trajectory(name, self._file[name])
        if len(self._kept) < KEPT_OPEN:
            self._kept[name] = opened
        return opened

    def _open(self) -> None:
        """Give this process a handle of its own, whose memory does not grow with the file."""
        if self._file:
            self._file.close()  # or HDF5 would hand a forked worker its parent's again
        self._process, self._kept = os.getpid(), dict[str, Trajectory]()
        self._file = h5py.File(self.path, rdcc_nbytes=0)  # or each trajectory would cache megabytes
        index = self._file.id.get_mdc_config()
        index.min_size = index.initial_size = index.max_size = INDEX_BYTES
        index.set_initial_size = True
        self._file.id.set_mdc_config(index)

    def __iter__(self) -> Iterator[Trajectory]:
        return map(self.__getitem__, self.digests)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None, "_process": 0, "_kept": {}}

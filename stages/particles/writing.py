"""Trajectories as GNS's loaders read them, written one at a time."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

import h5py
import numpy as np
from numpy.lib.format import write_array

from stages.formats.atomic import atomic_file
from stages.formats.hdf5 import create_hdf5
from stages.particles.store import FORMAT
from stages.particles.trajectory import Trajectory

DESCRIPTION = "A group per trajectory; positions is [step, particle, axis]."
CHUNK_BYTES = 2**14  # small, because training reads a few frames at a time


def write_npz(path: Path, trajectories: Iterable[Trajectory]) -> None:
    with atomic_file(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for it in trajectories:
            parts = [part for part in (it.positions, it.types, it.material) if part is not None]
            member = zipfile.ZipInfo(f"{it.name}.npy")  # with a fixed date, for the same bytes
            with archive.open(member, "w", force_zip64=True) as stream:
                write_array(stream, np.fromiter(parts, object))


def write_hdf5(path: Path, trajectories: Iterable[Trajectory]) -> int:
    with create_hdf5(path, FORMAT, DESCRIPTION) as file:
        for trajectory in trajectories:
            add_trajectory(file, trajectory)
        return len(file)


def add_trajectory(file: h5py.File, trajectory: Trajectory) -> None:
    positions, material = trajectory.positions, trajectory.material
    group = file.create_group(trajectory.name)
    group.attrs.update(sha256=trajectory.digest(), has_material=material is not None)
    steps = np.clip(CHUNK_BYTES // positions[0].nbytes, 1, len(positions))
    group.create_dataset("positions", data=positions, chunks=(steps, *positions.shape[1:]))
    group["particle_type"] = trajectory.types
    # GNS's loader needs one.
    group["material_property"] = np.zeros(len(trajectory.types)) if material is None else material

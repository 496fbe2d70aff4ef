"""Which reader a file gets. To add a format, write its reader and list it here."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from stagewise.io import arrays
from stagewise.tasks.xpoint.readers import array_files, geqdsk, gkeyll, openpmd, vtk
from stagewise.tasks.xpoint.readers.contents import Contents
from stagewise.tasks.xpoint.readers.hdf5_files import read_hdf5
from stagewise.tasks.xpoint.readers.options import Reading

READABLE = "HDF5, netCDF, openPMD, Gkeyll, legacy VTK, G-EQDSK, MATLAB, npz and npy files"
HEAD_BYTES = 512


@dataclass(frozen=True)
class Reader:
    """A format. A file is known by its content first, and by its suffix only if that fails."""

    open: Callable[[Path, Reading], AbstractContextManager[Contents]]
    suffixes: tuple[str, ...]
    recognises: Callable[[Path, bytes], object] = lambda _path, _head: False


NPZ = Reader(array_files.read_npz, (".npz",))
NPY = Reader(array_files.read_npy, (".npy",))
GKEYLL = Reader(gkeyll.read_gkeyll, (".gkyl",))
ADIOS = Reader(openpmd.read_adios, openpmd.ADIOS_SUFFIXES, lambda path, _: openpmd.is_adios(path))
READERS = (
    ADIOS,
    Reader(read_hdf5, (*arrays.SUFFIXES, ".nc4", ".athdf"), lambda path, _: arrays.is_hdf5(path)),
    Reader(
        array_files.read_classic_netcdf,
        (".nc", ".cdf"),
        lambda _, head: head[:4] in (b"CDF\1", b"CDF\2"),
    ),
    Reader(vtk.read_vtk, (".vtk",), lambda _, head: head.startswith(vtk.MAGIC)),
    Reader(geqdsk.read_geqdsk, geqdsk.SUFFIXES, lambda _, head: geqdsk.START.match(head)),
    Reader(array_files.read_mat, (".mat",)),
    NPZ,
    NPY,
    GKEYLL,
)
SUFFIXES = tuple(suffix for reader in READERS for suffix in reader.suffixes)


def is_folder(path: Path) -> bool:
    """Tell a folder of files from a file, as which an ADIOS2 container counts."""
    return path.is_dir() and not openpmd.is_adios(path)


def reader_for(path: Path) -> Reader | None:
    """Choose a file's reader by its name and its first bytes only, as the file may be huge."""
    suffix = path.suffix.lower()
    by_suffix = next((reader for reader in READERS if suffix in reader.suffixes), None)
    if by_suffix in (NPZ, NPY, GKEYLL):
        return by_suffix
    head = b""
    if path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as stream:
            head = stream.read(HEAD_BYTES)
    return next((reader for reader in READERS if reader.recognises(path, head)), by_suffix)

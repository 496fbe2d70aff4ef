"""NumPy's npz and npy files, read a slice at a time, and without running their pickles."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from stages.console import UserError, explaining
from stages.formats.arrays.unpickling import read_objects
from stages.formats.files.memory import require_memory

ERRORS = zipfile.BadZipFile, zlib.error, EOFError, ValueError, TokenError, NotImplementedError
DAMAGE = "is truncated or damaged", *ERRORS


class StoredArray:
    """An array in an open npy stream. As in h5py, `[()]` reads it and `[k]` reads one slice."""

    def __init__(self, stream: IO[bytes], size: int, where: str) -> None:
        self._stream, self._where = stream, where
        with explaining(where, *DAMAGE):
            oldest = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if oldest else npy.read_array_header_2_0
            self.shape, self._fortran, self.dtype = read_header(stream)
        self._start, self._size = stream.tell(), size
        claimed, held = math.prod(self.shape) * self.dtype.itemsize, size - self._start
        if not self.dtype.hasobject and claimed > held:
            raise UserError(
                f"{where}: is truncated: its header claims {claimed:,} bytes and it holds {held:,}"
            )

    def __getitem__(self, index: int | tuple[()]) -> NDArray[Any]:
        if isinstance(index, tuple) or self._fortran:
            return self._whole[index]
        return self._read(self.shape[1:], skip=index)

    def load(self) -> Any:
        """Read all of it, and keep no copy. An object array comes as lists of arrays."""
        if not self.dtype.hasobject:
            return self._read(self.shape[::-1]).T if self._fortran else self._read(self.shape)
        require_memory(self._where, f"a pickle of {self._size:,} bytes", self._size)
        with explaining(self._where, *DAMAGE):
            self._stream.seek(self._start)
            objects = read_objects(self._stream, self._where)
            self._stream.read()  # to the end, where zip compares its checksum
        return objects

    @cached_property
    def _whole(self) -> NDArray[Any]:
        return self._read(self.shape) if self.dtype.hasobject else self.load()

    def _read(self, shape: tuple[int, ...], skip: int = 0) -> NDArray[Any]:
        if self.dtype.hasobject:
            raise UserError(f"{self._where}: holds pickled objects; save plain arrays of numbers")
        size = math.prod(shape) * self.dtype.itemsize
        require_memory(self._where, f"an array of {'×'.join(map(str, self.shape))}", size)
        with explaining(self._where, *DAMAGE):
            self._stream.seek(self._start + skip * size)
            return np.frombuffer(self._stream.read(size), self.dtype).reshape(shape)


@contextmanager
def open_npz(path: Path) -> Iterator[dict[str, StoredArray]]:
    with ExitStack() as stack:
        arrays = {}
        with explaining(path, *DAMAGE):
            archive = stack.enter_context(zipfile.ZipFile(path))
            for member in archive.infolist():
                if member.filename.endswith(".npy"):
                    name = member.filename.removesuffix(".npy")
                    stream = stack.enter_context(archive.open(member))
                    arrays[name] = StoredArray(stream, member.file_size, f"{path}: {name}")
        yield arrays


@contextmanager
def open_npy(path: Path) -> Iterator[StoredArray]:
    with path.open("rb") as stream:
        yield StoredArray(stream, path.stat().st_size, str(path))

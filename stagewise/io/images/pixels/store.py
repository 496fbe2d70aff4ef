"""Pictures of any sizes and their labels, in one chunked HDF5 file."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.core.files import Format
from stagewise.io.arrays import create_hdf5, open_hdf5
from stagewise.io.images.pixels.likeness import digest, thumbnail
from stagewise.io.images.pixels.scaling import magnitude, require_one_unit
from stagewise.io.images.pixels.stacks import IGNORED, Labels, Pixels, shared_channels

FORMAT = Format("stagewise.pictures", 1)
DESCRIPTION = (
    "pixels/N is picture N as [channel, y, x]. labels/N has each pixel's place among the classes, "
    "or 255 if it is ignored. The other data sets have a row for each picture."
)
COLUMNS = "name", "shape", "counts", "digest", "thumbnail"  # counts: by class, and ignored last
CHUNK = 64


@dataclass(frozen=True)
class Picture:
    name: str
    file: str
    pixels: Pixels
    labels: Labels


@dataclass(frozen=True)
class PictureStore:
    """It keeps no file open, and so can be read from any process."""

    path: Path

    def write(self, pictures: Iterable[Picture], classes: list[dict[str, Any]]) -> None:
        rows, magnitudes, channels = [], [], dict[int, str]()
        with create_hdf5(self.path, FORMAT, DESCRIPTION) as file:
            for n, it in enumerate(pictures):
                channels.setdefault(len(it.pixels), it.file)
                shared_channels(channels)
                magnitudes.append((magnitude(it.pixels), it.pixels.dtype.name, it.file))
                chunk = tuple(np.minimum(it.labels.shape, CHUNK))
                file.create_dataset(f"pixels/{n}", data=it.pixels, chunks=(len(it.pixels), *chunk))
                file.create_dataset(f"labels/{n}", data=it.labels, chunks=chunk, compression=1)
                counts = [np.count_nonzero(it.labels == n) for n in (*range(len(classes)), IGNORED)]
                name = it.name.encode(errors="replace")
                rows.append(
                    (name, it.labels.shape, counts, digest(it.pixels), thumbnail(it.pixels))
                )
            require_one_unit(magnitudes)
            for key, column in zip(COLUMNS, zip(*rows, strict=True), strict=True):
                file[key] = np.array(column)
            file.attrs.update(classes=json.dumps(classes), channels=shared_channels(channels))

    def header(self) -> tuple[list[dict[str, Any]], int]:
        """Read the classes, and the number of channels."""
        with open_hdf5(self.path, FORMAT) as file:
            return json.loads(file.attrs["classes"]), int(file.attrs["channels"])

    def __getitem__(self, name: str) -> NDArray[Any]:
        with open_hdf5(self.path, FORMAT) as file:
            return file[name][()]

    def read(self, numbers: Iterable[int], *window: slice) -> Iterator[tuple[Pixels, Labels]]:
        """Read pictures one at a time, whole or only these rows and columns."""
        with open_hdf5(self.path, FORMAT) as file:
            for n in numbers:
                yield file[f"pixels/{n}"][:, *window], file[f"labels/{n}"][*window]

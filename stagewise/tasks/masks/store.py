"""Whether pictures are copies of one another, or consecutive slices of one thing."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stagewise.core.files import Format
from stagewise.io.arrays import create_hdf5, open_hdf5
from stagewise.io.images.stacks import IGNORED, Labels, Pixels, shared_channels
from stagewise.io.tables import saved_rows
from stagewise.tasks.masks.scaling import magnitude, require_one_unit

SIDE = 24  # of a thumbnail
APART = 5  # places, after which consecutive slices are less alike
FADING = 0.85  # the most that neighbours may differ, as a share of what those so far apart do
MOST_COMPARED = 2000


def digest(pixels: Pixels) -> bytes:
    """Hash a picture so that its flips and quarter turns give the same, and all else another."""
    bits = pixels.view(f"u{pixels.itemsize}")
    rows, columns = (bits.sum(axis=(0, axis), dtype=np.uint64) for axis in (2, 1))
    profiles = sorted(min(it.tobytes(), it[::-1].tobytes()) for it in (rows, columns))
    return hashlib.sha256(b"".join(profiles)).hexdigest()[:32].encode()


def grey_of(pixels: Pixels) -> NDArray[np.float32]:
    """Average the channels, with 0 for what is not finite."""
    grey = np.nan_to_num(pixels.mean(axis=0, dtype=np.float32), copy=False, posinf=0, neginf=0)
    return np.asarray(grey)


def thumbnail(pixels: Pixels) -> NDArray[np.float16]:
    """Shrink a picture to a flat vector with a mean of 0 and an rms of 1."""
    grey = grey_of(pixels)
    small = np.array(Image.fromarray(grey).resize((SIDE, SIDE), Image.Resampling.BOX), float)
    return ((small - small.mean()) / (small.std() or 1)).ravel().astype(np.float16)


def are_consecutive(
    thumbnails: NDArray[np.float16], shapes: NDArray[np.intp], fading: float = FADING
) -> bool:
    """Tell whether neighbours have one size, and likeness fades along their order.

    It does not fade among pictures that are only sorted by kind.
    """
    some = thumbnails[:MOST_COMPARED].astype(np.float32)
    if len(some) < 2 * APART or np.diff(shapes, axis=0).any(axis=1).mean() > 1 / 2:
        return False
    near, far = (np.median(np.square(some[it:] - some[:-it]).mean(axis=1)) for it in (1, APART))
    return bool(near < fading * far)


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


SIMULATED, PICTURES = Path("data/simulated"), PictureStore(Path("data/pictures.h5"))
SPLIT, PATCHES = Path("data/split.csv"), Path("data/patches.json")
PATCHES_FORMAT = Format("stagewise.windows", 1)


def members(split: str) -> dict[int, dict[str, str]]:
    """Read the `name` and the `unit` of a split's pictures, by their numbers in the store."""
    with SPLIT.open(encoding="utf-8", newline="") as stream:
        return {n: row for n, row in enumerate(saved_rows(stream)) if row["split"] == split}

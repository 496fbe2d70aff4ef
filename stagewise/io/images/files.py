"""Finding and opening pictures: PNG, JPEG and TIFF files, and arrays in npy, npz and HDF5."""

import math
import os
import struct
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageOps

from stagewise.core.console import UserError, explaining, working_on
from stagewise.core.memory import require_memory
from stagewise.io import arrays as hdf5
from stagewise.io.arrays import open_npy, open_npz
from stagewise.io.images.stacks import LAYOUTS, Stack, on_black, white
from stagewise.io.paths import natural_key

TIFFS, CONTAINERS = (".tif", ".tiff"), (".npz", *hdf5.SUFFIXES)
SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".webp", ".gif", *TIFFS, ".npy", *CONTAINERS)
OTHER_COLOURS = "CMYK", "YCbCr", "HSV", "LAB"
ERRORS = OSError, ValueError, SyntaxError, RuntimeError, LookupError, struct.error
DAMAGE = "cannot be read as a picture", *ERRORS


@dataclass(frozen=True)
class Source:
    """A file of pictures, or one array in such a file."""

    path: Path
    name: str  # its path below the folder that was searched, without the suffix, and then the key
    key: str = ""

    def __str__(self) -> str:
        return f"{self.path}: {self.key}" if self.key else str(self.path)


def each_opened(groups: Iterable[Sequence[Source]]) -> Generator[list[Stack]]:
    """Open each group's sources until the next is asked for. Groups in a row share their files."""
    for paths, in_a_row in groupby(groups, lambda group: {it.path for it in group}):
        with ExitStack() as files:
            own = (it for it in paths if it.suffix.lower() in CONTAINERS)
            arrays = {it: files.enter_context(_arrays(it)) for it in own}
            for group in in_a_row:
                yield [_stack(it, arrays.get(it.path, {}), files) for it in group]


def _stack(source: Source, arrays: Mapping[str, Any], files: ExitStack) -> Stack:
    working_on(where := str(source))
    if (suffix := source.path.suffix.lower()) in CONTAINERS:
        data = arrays[source.key]
        return Stack(where, _Dataset(data) if suffix in hdf5.SUFFIXES else data)
    if suffix == ".npy":
        return Stack(where, files.enter_context(open_npy(source.path)))
    stream = files.enter_context(source.path.open("rb"))
    with explaining(where, *DAMAGE):
        return (_tiff if suffix in TIFFS else _flat)(stream, where)


def sources(root: Path) -> list[Source]:
    """List what a file or a folder holds, in order of name, without hidden files."""
    paths = [] if root.is_dir() else [root]
    for folder, folders, names in os.walk(root, followlinks=True):
        if Path(folder).resolve() in _above(Path(folder), root):
            raise UserError(f"{folder}: is a link to a folder above itself; remove it")
        folders[:] = [it for it in folders if not it.startswith((".", "__MACOSX"))]
        paths += [Path(folder, it) for it in names if not it.startswith(".")]
    found = []
    for path in (it for it in paths if it.suffix.lower() in SUFFIXES):
        name = path.relative_to(root if root.is_dir() else root.parent).with_suffix("").as_posix()
        if path.suffix.lower() not in CONTAINERS:
            found.append(Source(path, name))
            continue
        with _arrays(path) as arrays:
            plain = (key for key, it in arrays.items() if it.dtype.kind in "biufO")
            keys = [key for key in plain if len(arrays[key].shape or ()) >= min(LAYOUTS)]
        found += [Source(path, f"{name}/{key}", key) for key in keys]
    if not found:
        cause = "holds no pictures" if root.exists() else "no such file or folder"
        raise UserError(f"{root}: {cause}; they may be {', '.join(SUFFIXES)}")
    return sorted(found, key=lambda it: (natural_key(it.name), it.path))


def _above(folder: Path, root: Path) -> list[Path]:
    return [(root / it).resolve() for it in folder.relative_to(root).parents]


@contextmanager
def _arrays(path: Path) -> Iterator[dict[str, Any]]:
    if path.suffix.lower() == ".npz":
        with open_npz(path) as arrays:
            yield arrays
    else:
        import hdf5plugin  # noqa: F401, for its filters

        with hdf5.open_hdf5(path) as file:
            yield hdf5.datasets(file)


class _Dataset:
    def __init__(self, dataset: Any) -> None:
        self.dataset, self.shape, self.dtype = dataset, dataset.shape, dataset.dtype

    def __getitem__(self, index: int | tuple[()]) -> Any:
        with hdf5.explained(self.dataset.file.filename):
            return hdf5.read(self.dataset, index if isinstance(index, tuple) else (index,))


def _flat(stream: Any, where: str) -> Stack:
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # ours goes by the memory
    try:
        image: Image.Image = Image.open(stream)
    finally:
        Image.MAX_IMAGE_PIXELS = limit
    needed = 4 * len(image.getbands()) * math.prod(image.size)
    require_memory(where, f"a picture of {image.width}×{image.height}", needed)
    if ";16" in str(getattr(image, "tile", "")) and image.format == "PNG":
        import imagecodecs  # Pillow would keep 8 of the 16 bits of a colour

        stream.seek(0)
        return _without_alpha(imagecodecs.png_decode(stream.read()), where)
    return from_pillow(image, where)


def from_pillow(image: Image.Image, where: str) -> Stack:
    """Turn an image upright, as viewers show it, and take its numbers."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "P":
        colours = np.array([*(image.getpalette() or []), *bytes(768)], np.uint8)
        return Stack(where, np.asarray(image), "YX", colours[:768].reshape(-1, 3))
    return _without_alpha(
        np.asarray(image.convert("RGB") if image.mode in OTHER_COLOURS else image), where
    )


def _without_alpha(data: Any, where: str) -> Stack:
    if data.ndim == 2 or data.shape[2] not in (2, 4):
        return Stack(where, data, "YXC"[: data.ndim])
    alpha = data[..., -1]
    hides = not alpha.all() and bool(((alpha == white(data)) & ~data[..., :-1].any(axis=2)).any())
    return Stack(where, on_black(np.moveaxis(data, -1, 0)), "CYX", hides_black=hides)


def _tiff(stream: Any, where: str) -> Stack:
    """Take only samples of colour on trust, as arrays are saved as TIFF in any layout."""
    file = tifffile.TiffFile(stream)
    first, page = file.series[0], file.pages.first
    pages = _Pages([it for it in file.series if it.shape == first.shape], where)
    in_colour = first.axes.endswith("S") and first.shape[-1] <= 4 and len(pages.shape) <= 4
    palette = None
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.bitspersample <= 8:
        colours = np.asarray(page.colormap).T
        palette = (colours >> 8 * (colours.max() > 255)).astype(np.uint8)
    elif page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and page.bitspersample == 1:
        palette = np.array([[255] * 3, [0] * 3], np.uint8)
    return Stack(where, pages, "NYXC"[-len(pages.shape) :] if in_colour else "", palette)


class _Pages:
    """A TIFF file's series of one shape, as one array that is read a few pages at a time."""

    def __init__(self, series: list[Any], where: str) -> None:
        self.series, self.where, self.dtype = series, where, series[0].dtype
        self.shape = (len(series), *series[0].shape)[len(series) == 1 :]
        self.pages = [page for it in series for page in it.pages]

    def __getitem__(self, index: int | tuple[()]) -> Any:
        each, rest = divmod(len(self.pages), self.shape[0])
        if isinstance(index, tuple) or rest:
            return self._whole[index]
        return self._read(self.pages[index * each : (index + 1) * each], self.shape[1:])

    @cached_property
    def _whole(self) -> Any:
        return self._read(self.series, self.shape)

    def _read(self, parts: list[Any], shape: tuple[int, ...]) -> Any:
        what = f"an array of {'×'.join(map(str, shape))}"
        require_memory(self.where, what, math.prod(shape) * self.dtype.itemsize)
        with explaining(self.where, *DAMAGE):
            arrays = [it.asarray() for it in parts]
            return (np.stack(arrays) if arrays[1:] else arrays[0]).reshape(shape)

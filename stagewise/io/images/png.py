"""Masks and overlays as PNG files that say who wrote them."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from stagewise.core.console import UserError
from stagewise.core.files import atomic_file
from stagewise.io.images.stacks import Labels, Pixels

LONGEST_SIDE = 2048  # of an overlay
OPACITY = 0.6
TINTS = (255, 40, 40), (0, 150, 255), (255, 220, 0), (0, 220, 120), (255, 0, 220), (0, 240, 240)

Classes = Sequence[Mapping[str, Any]]  # as in a Legend


def save_png(path: Path, values: NDArray[Any], palette: bytes = b"") -> None:
    """Save grey or colour, or indices into a palette of red, green and blue."""
    image, info = Image.fromarray(values), PngImagePlugin.PngInfo()
    info.add_text("Software", _mark(image))
    if palette:
        image.putpalette(palette)
    with atomic_file(path) as draft:
        image.save(draft, "PNG", pnginfo=info, compress_level=3)


def as_painted(labels: Labels, classes: Classes) -> NDArray[Any]:
    """Give each class the value that it had in the masks."""
    values = [it["value"] for it in classes]
    return np.array(values, np.min_scalar_type(max(values)))[labels]


def save_mask(path: Path, labels: Labels, classes: Classes) -> None:
    colours = {it["value"]: it["colour"] for it in classes if it["colour"]}
    palette = b"".join(bytes(colours.get(n, (0, 0, 0))) for n in range(256 if colours else 0))
    save_png(path, as_painted(labels, classes), palette)


def save_overlay(path: Path, pixels: Pixels, labels: Labels, classes: Classes) -> None:
    tints = [it["colour"] or TINTS[(n - 1) % len(TINTS)] for n, it in enumerate(classes)]
    save_png(path, overlay(pixels, labels, np.array(tints), LONGEST_SIDE))


def unclaimed(path: Path) -> Path:
    """Refuse to replace a file that `save_png` did not write, or that was corrected since."""
    if path.exists():
        with suppress(SyntaxError, OSError), PngImagePlugin.PngImageFile(path) as image:
            if image.info.get("Software") == _mark(image):
                return path
        raise UserError(f"{path}: exists, and is not as stagewise wrote it; choose another folder")
    return path


def _mark(image: Image.Image) -> str:
    return f"stagewise; pixels {zlib.crc32(image.tobytes()):08x}"


def overlay(pixels: Pixels, marks: Labels, colours: NDArray[Any], side: int) -> NDArray[np.uint8]:
    """Tint a picture, at full contrast, by `colours` (marks, 3) wherever the mark is not 0.

    One that is longer than `side` is thinned, and each pixel takes the highest mark in its place.
    """
    step = -(-max(marks.shape) // side)
    for axis in (0, 1):
        marks = np.maximum.reduceat(marks, range(0, marks.shape[axis], step), axis)
    shown = np.nan_to_num(pixels[:, ::step, ::step].astype(np.float32), posinf=0, neginf=0)
    shown = shown if len(shown) == 3 else shown.mean(axis=0, keepdims=True).repeat(3, axis=0)
    low, high = np.percentile(shown, [0.1, 99.9]).tolist()
    picture = np.moveaxis((shown - low) * (255 / ((high - low) or 1)), 0, -1).clip(0, 255)
    picture[marks > 0] += OPACITY * (colours[marks[marks > 0]] - picture[marks > 0])
    return picture.astype(np.uint8)

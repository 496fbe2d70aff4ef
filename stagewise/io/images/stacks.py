"""Arrays that hold one picture or many, and which of their axes is which."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, counted

Pixels = NDArray[Any]  # (channels, height, width)

# By the number of axes. N counts pictures, and C channels.
LAYOUTS = {2: ("YX",), 3: ("NYX", "YXN", "YXC", "CYX"), 4: ("NYXC", "NCYX")}
SHORTEST_SIDE = 16  # an axis below it is taken for channels, if it can be
NO_DATA = 1e30  # a number below minus this stands for none, as in maps


@dataclass(frozen=True)
class Stack:
    """Pictures of one size. `axes` is empty until the layout is known."""

    where: str
    data: Any  # with a shape, where [()] reads all and [n] one slice of the first axis
    axes: str = ""
    palette: NDArray[np.uint8] | None = None  # (entries, 3), if the data are indices into it
    hides_black: bool = False  # whether transparency was made black beside pixels that are black

    def layouts(self) -> list["Stack"]:
        """List the ways to read the array, those with the fewest channels first."""
        if self.axes:
            return [self]
        shape = self.data.shape
        if len(shape) not in LAYOUTS or 0 in shape or self.data.dtype.kind not in "biuf":
            raise UserError(
                f"{self.where}: is {self.data.dtype} of shape {shape}; a picture or a stack of "
                "them is real numbers on 2 to 4 axes"
            )
        layouts = [replace(self, axes=axes) for axes in LAYOUTS[len(shape)]]
        likely = [layout for layout in layouts if layout.shorter_side >= SHORTEST_SIDE] or layouts
        ruled_out = "NYX" if _has_slices_last(shape) else "YXN"
        kept = [layout for layout in likely if layout.axes != ruled_out]
        if not kept:  # then it is one picture with channels
            kept = [layout for layout in layouts if "C" in layout.axes]
        return sorted(kept, key=lambda layout: layout.length("C"))

    def with_channels(self, channels: int) -> "Stack":
        """Choose the layout that has so many channels, if there is one."""
        return min(
            self.layouts(),
            key=lambda layout: (layout.length("C") != channels, layout.axes == "YXN"),
        )

    def length(self, axis: str) -> int:
        return self.data.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def shorter_side(self) -> int:
        return min(self.length("Y"), self.length("X"))

    @property
    def size(self) -> str:
        sides = f"{self.length('X')}×{self.length('Y')}"
        return f"{counted(self.length('N'), 'slice')} of {sides}" if self.length("N") > 1 else sides

    def raw(self) -> Iterator[Pixels]:
        """Read the pictures one at a time, with the numbers that the file has."""
        data = np.moveaxis(self.data[()], -1, 0) if self.axes == "YXN" else self.data
        indices = range(self.length("N")) if "N" in self.axes else [()]
        for index in indices:
            picture = np.asarray(data[index])
            picture = picture.astype(picture.dtype.newbyteorder("="), copy=False)
            if self.axes.endswith("C"):
                picture = np.moveaxis(picture, -1, 0)
            yield picture.reshape(-1, *picture.shape[-2:])

    def pictures(self, name: str) -> Iterator[tuple[str, Pixels]]:
        """Read the pictures as they look. Each is named `name`, or `name/0` and so on."""
        for number, raw in enumerate(self.raw()):
            yield f"{name}/{number}" if self.length("N") > 1 else name, self.shown(raw)

    def shown(self, pixels: Pixels) -> Pixels:
        """Look colours up, and drop what only saving added: an opaque alpha, or copies of grey."""
        if self.palette is not None:
            pixels = self.palette.T[:, pixels[0].astype(np.uint8, copy=False)]
        if pixels.dtype == bool:
            pixels = pixels * np.uint8(255)
        if pixels.dtype.kind == "f" and pixels.itemsize > 2 and (pixels < -NO_DATA).any():
            pixels = np.where(pixels < -NO_DATA, np.nan, pixels)
        if len(pixels) in (2, 4) and (pixels[-1] == white(pixels)).all():
            pixels = pixels[:-1]
        is_grey = len(pixels) == 3 and (pixels[1:] == pixels[0]).all()
        return pixels[:1] if is_grey else pixels


def _has_slices_last(shape: tuple[int, ...]) -> bool:
    """Tell whether the pictures would be thin strips with slices first, and are none otherwise."""
    if len(shape) != 3:
        return False
    shorter_side = min(shape[:2])
    return 4 < shape[2] <= shorter_side / 3 and max(shape) <= 2 * shorter_side


def white(pixels: Pixels) -> int:
    """Give the number that stands for 1: the largest of 8 or 16 bits, and else 1 itself."""
    return {"uint8": 255, "uint16": 65535}.get(pixels.dtype.name, 1)


def on_black(pixels: Pixels) -> Pixels:
    """Take the last channel for alpha, and put the others on a black ground."""
    colours, alpha = pixels[:-1], pixels[-1]
    if alpha.min() == white(pixels):
        return colours
    opacity = alpha / np.float32(white(pixels))
    return (colours * opacity).round().astype(pixels.dtype)


def paired_layouts(pictures: Stack, masks: Stack) -> tuple[Stack, Stack]:
    """Choose the layouts in which the two have the same number of pictures, of one size."""
    for mask in masks.layouts():
        for picture in pictures.layouts():
            if picture.size == mask.size:
                return picture, mask
    raise UserError(
        f"{masks.where}: is {masks.layouts()[0].size}, but its picture {pictures.where} is "
        f"{pictures.layouts()[0].size}; give them one size"
    )

"""Arrays that hold one picture or many, and which of their axes is which."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, counted

Pixels = NDArray[Any]  # (channels, height, width)
Labels = NDArray[np.uint8]  # (height, width): the place of each pixel's class among the classes
IGNORED = 255  # the label of a pixel that has none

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
        """List the ways to read it, those with the fewest channels first."""
        if self.axes:
            return [self]
        shape = self.data.shape
        if len(shape) not in LAYOUTS or 0 in shape or self.data.dtype.kind not in "biuf":
            raise UserError(
                f"{self.where}: is {self.data.dtype} of shape {shape}; a picture or a stack of "
                "them is real numbers on 2 to 4 axes"
            )
        ways = [replace(self, axes=axes) for axes in LAYOUTS[len(shape)]]
        likely = [it for it in ways if min(it.length("Y"), it.length("X")) >= SHORTEST_SIDE]
        # Slices come last only if they would be thin strips otherwise, and then are not.
        is_last = (
            len(shape) == 3
            and 4 < shape[2] <= min(shape[:2]) / 3
            and max(shape) <= 2 * min(shape[:2])
        )
        kept = [it for it in likely or ways if it.axes != ("NYX" if is_last else "YXN")]
        return sorted(kept or ways[2:], key=lambda it: it.length("C"))

    def length(self, axis: str) -> int:
        return self.data.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def size(self) -> str:
        side = f"{self.length('X')}×{self.length('Y')}"
        return f"{counted(self.length('N'), 'slice')} of {side}" if self.length("N") > 1 else side

    def raw(self) -> Iterator[Pixels]:
        """Read the pictures one at a time, with the numbers that the file has."""
        data = np.moveaxis(self.data[()], -1, 0) if self.axes == "YXN" else self.data
        for index in range(self.length("N")) if "N" in self.axes else [()]:
            plane = np.asarray(data[index])
            plane = plane.astype(plane.dtype.newbyteorder("="), copy=False)
            plane = np.moveaxis(plane, -1, 0) if self.axes.endswith("C") else plane
            yield plane.reshape(-1, *plane.shape[-2:])

    def pictures(self, name: str) -> Iterator[tuple[str, Pixels]]:
        """Read the pictures as they look. Each is named `name`, or `name/0` and so on."""
        for n, raw in enumerate(self.raw()):
            yield f"{name}/{n}" if self.length("N") > 1 else name, self.shown(raw)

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
        return pixels[:1] if len(pixels) == 3 and (pixels[1:] == pixels[0]).all() else pixels


def white(pixels: Pixels) -> int:
    """Give the number that stands for 1: the largest of 8 or 16 bits, and else 1 itself."""
    return {"uint8": 255, "uint16": 65535}.get(pixels.dtype.name, 1)


def on_black(pixels: Pixels) -> Pixels:
    """Take the last channel for alpha, and put the others on a black ground."""
    colours, alpha = pixels[:-1], pixels[-1]
    if alpha.min() == white(pixels):
        return colours
    return (colours * (alpha / np.float32(white(pixels)))).round().astype(pixels.dtype)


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


def layout_with(stack: Stack, channels: int) -> Stack:
    """Choose the layout that has so many channels, if there is one."""
    return min(stack.layouts(), key=lambda it: (it.length("C") != channels, it.axes == "YXN"))


def shared_channels(examples: Mapping[int, str]) -> int:
    """Count the channels of a set, from a picture with each count. Grey may stand among colour."""
    if len(examples) > 1 and examples.keys() != {1, 3}:
        *_, (usual, first), (odd, last) = examples.items()
        raise UserError(f"{last}: has {counted(odd, 'channel')}, but {first} has {usual}")
    return max(examples)

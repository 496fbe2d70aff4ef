"""The values that a set of masks has. A value is a number or a colour, held as one integer."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError
from stagewise.io.images.stacks import Pixels, Stack, on_black, white

COLOUR = 1 << 30  # marks #rrggbb; a grey counts as its number
UNKNOWN = -COLOUR  # stands for NaN
Values = NDArray[np.int32]  # (height, width)

CLASS_NUMBERS = 128  # values below it are counted out, and those from it on are painted
LOW_NUMBERS = 32  # the same for two or three values, which may as well be dark greys
RIPPLE = 16  # by which JPEG makes neighbours in a plain area differ


def mask_values(stack: Stack, raw: Pixels) -> Values:
    """Read numbers, colours, fractions as 0 to 255, or one channel per class as its number."""
    if stack.palette is not None:
        used = stack.palette[np.unique(raw).astype(int)]
        if len(np.unique(used, axis=0)) < len(used):  # then only the indices tell them apart
            return raw[0].astype(np.int32)
    is_one_hot = len(raw) > 1 and raw.max() == 1 and (raw.sum(axis=0) == 1).all()
    if is_one_hot:
        return raw.argmax(axis=0).astype(np.int32)
    if stack.hides_black:
        raise UserError(
            f"{stack.where}: has black paint on transparency; put a background under it"
        )

    pixels = stack.shown(raw)
    if len(pixels) in (2, 4) and white(pixels) > 1:
        pixels = on_black(pixels)
    if pixels.dtype.kind == "f":
        pixels = _whole_numbers(pixels)
    if len(pixels) == 1:
        return pixels[0].clip(max=min(int(pixels.max()), COLOUR - 1)).astype(np.int32)
    if len(pixels) != 3:
        raise UserError(
            f"{stack.where}: has {len(pixels)} channels; a mask has a number or a colour for each "
            "pixel, or a 1 in exactly one channel"
        )
    red, green, blue = (pixels >> 8 if pixels.dtype == np.uint16 else pixels).astype(np.int32)
    is_grey = (red == green) & (red == blue)
    return np.where(is_grey, red, COLOUR | red << 16 | green << 8 | blue)


def _whole_numbers(pixels: Pixels) -> Pixels:
    """Round floats, after stretching fractions to 255. What is not finite becomes UNKNOWN."""
    pixels = np.where(np.isfinite(pixels), pixels, np.nan)
    may_be_fractions = (pixels % 1 > 0).any() or len(pixels) == 3
    if may_be_fractions and not (pixels > 1.001).any():
        pixels = pixels * 255
    return np.nan_to_num(np.round(pixels), nan=UNKNOWN)


def to_rgb(values: list[int]) -> NDArray[np.float32]:
    """Give red, green and blue, as (values, 3). A number is all three."""
    column = np.array(values)[:, None]
    return np.where(column >= COLOUR, column >> [16, 8, 0] & 255, column).astype(np.float32)


def distances(values: list[int], value: int) -> NDArray[np.float32]:
    """Measure how far each is from `value`, in the channel where they differ most."""
    return np.abs(to_rgb(values) - to_rgb([value])).max(axis=1)


@dataclass
class Census:
    """How many pixels have each value, in all the masks that were added."""

    pixels: Counter[int] = field(default_factory=Counter)
    inner: Counter[int] = field(default_factory=Counter)  # pixels that start a plain 2×2 square
    calm: Counter[int] = field(default_factory=Counter)  # or one that is plain but for a ripple
    first_mask: dict[int, str] = field(default_factory=dict)  # with each value
    palette: set[tuple[int, int]] = field(default_factory=set)  # values with their indices
    # By a mask's largest value, and whether it has areas of 1: the first such mask.
    first_with_top: dict[tuple[int, bool], str] = field(default_factory=dict)

    def add(self, stack: Stack) -> None:
        for raw in stack.raw():
            values = mask_values(stack, raw)
            corners = values[:-1, :-1]
            pixels, inner = _count(values), _count(corners[_plain_squares(values)])
            self.pixels.update(pixels)
            self.inner.update(inner)
            if max(pixels) >= CLASS_NUMBERS and len(pixels) > 2:
                self.calm.update(_count(corners[_calm_squares(values)]))
            for value in pixels:
                self.first_mask.setdefault(value, stack.where)
            has_areas_of_one = 3 * inner[1] > pixels[1]
            self.first_with_top.setdefault((max(pixels), has_areas_of_one), stack.where)
            if stack.palette is not None:
                indices, places = np.unique(raw, return_index=True)
                used = values.flat[places].tolist()
                self.palette.update(zip(used, map(int, indices), strict=True))

    @property
    def indices(self) -> dict[int, int]:
        """Each value's index, if the masks share one palette that has colours."""
        indices = dict(self.palette)
        is_shared = len(set(indices.values())) == len(self.palette) == len(self.pixels)
        return indices if is_shared and max(indices) >= COLOUR else {}

    def number(self, value: int) -> int:
        """Give a value's index in the shared palette, or else the value itself."""
        return self.indices.get(value, value)

    def name(self, value: int) -> str:
        number = self.number(value)
        return f"#{number - COLOUR:06x}" if number >= COLOUR else str(number)

    def parse(self, written: int | str) -> int:
        """Find the value of a number, a palette's index, or a colour such as #ff0000."""
        if isinstance(written, int):
            by_index = {index: value for value, index in self.indices.items()}
            return by_index.get(written, written)
        grey = re.fullmatch(r"#(..)\1\1", written.lower())
        return int(grey[1], 16) if grey else COLOUR + int(written[1:], 16)

    def unlabelled(self) -> set[int]:
        """Find the values that by custom mean no label: negative ones, and 255 among numbers."""
        tops = self.first_with_top
        with_ones = tops.get((1, True)) or tops.get((1, False))
        with_white = tops.get((255, False))
        if with_ones and with_white and (255, True) not in tops:
            raise UserError(
                f"{with_ones} marks with 1, and {with_white} with 255 or with fractions; save them "
                "alike, or set convert.foreground: nonzero, or convert.ignore: 255 if that means "
                "no label"
            )

        indices = self.indices
        by_number = {indices.get(value, value): value for value in self.pixels}
        ordinary = [number for number in by_number if number >= 0 and number != 255]
        if len(ordinary) < 2:
            return set()
        unlabelled = {value for number, value in by_number.items() if number < 0}
        limit = CLASS_NUMBERS if indices or len(ordinary) > 3 else LOW_NUMBERS
        if 255 in by_number and max(ordinary) < limit:
            unlabelled.add(by_number[255])
        return unlabelled

    def require_one_style(self) -> None:
        """Refuse masks that give one class two values: white in 8 and 16 bits, or by index too."""
        outside_palettes = self.pixels.keys() - {value for value, _ in self.palette}
        clashes = [
            (index, value)
            for value, index in self.palette
            if value >= COLOUR and index and index in outside_palettes
        ]
        if self.pixels.keys() == {0, 255, 65535}:
            clashes.append((255, 65535))
        if clashes:
            one, other = min(clashes)
            raise UserError(
                f"{self.first_mask[one]} marks with {one}, and {self.first_mask[other]} with "
                f"{self.name(other)}; save all masks alike"
            )


def _count(values: Values) -> Counter[int]:
    distinct, counts = np.unique_counts(values)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def _plain_squares(values: Values) -> NDArray[np.bool_]:
    """Mark the 2×2 squares that have one value."""
    corners = values[:-1, :-1]
    return (corners == values[1:, :-1]) & (corners == values[:-1, 1:]) & (corners == values[1:, 1:])


def _calm_squares(values: Values) -> NDArray[np.bool_]:
    """Mark the 2×2 squares that are plain but for JPEG's ripple, in each of the colours."""
    shifts = (16, 8, 0) if values.max() >= COLOUR else (0,)
    calm = np.ones(values[:-1, :-1].shape, bool)
    for shift in shifts:
        channel = np.where(values >= COLOUR, values >> shift & 255, values)
        for neighbours in (channel[1:, :-1], channel[:-1, 1:], channel[1:, 1:]):
            calm &= np.abs(neighbours - channel[:-1, :-1]) <= RIPPLE
    return calm

"""What the pixels of a mask say: a number or a colour each, as one integer."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError
from stagewise.io.images.stacks import Pixels, Stack, on_black, white

COLOUR = 1 << 30  # marks #rrggbb; a grey counts as its number
UNKNOWN = -COLOUR  # stands for NaN
Values = NDArray[np.int32]


def mask_values(stack: Stack, raw: Pixels) -> Values:
    """Read numbers, colours, fractions as 0 to 255, or one channel per class as its number."""
    if stack.palette is not None:
        used = stack.palette[np.unique(raw).astype(int)]
        if len(np.unique(used, axis=0)) < len(used):  # then only the indices tell them apart
            return raw[0].astype(np.int32)
    pixels = stack.shown(raw)
    if len(raw) > 1 and raw.max() == 1 and (raw.sum(axis=0) == 1).all():
        return raw.argmax(axis=0).astype(np.int32)
    if stack.hides_black:
        raise UserError(
            f"{stack.where}: has black paint on transparency; put a background under it"
        )
    if len(pixels) in (2, 4) and white(pixels) > 1:
        pixels = on_black(pixels)
    if pixels.dtype.kind == "f":
        pixels = np.where(np.isfinite(pixels), pixels, np.nan)
        is_fraction = ((pixels % 1 > 0).any() or len(pixels) == 3) and not (pixels > 1.001).any()
        pixels = np.nan_to_num(np.round(pixels * (255 if is_fraction else 1)), nan=UNKNOWN)
    if len(pixels) == 1:
        return pixels[0].clip(max=min(int(pixels.max()), COLOUR - 1)).astype(np.int32)
    if len(pixels) != 3:
        raise UserError(
            f"{stack.where}: has {len(pixels)} channels; a mask has a number or a colour for each "
            "pixel, or a 1 in exactly one channel"
        )
    red, green, blue = pixels.astype(np.int32) >> 8 * (pixels.dtype == np.uint16)
    return np.where((red == green) & (red == blue), red, COLOUR | red << 16 | green << 8 | blue)


def channels_of(values: list[int]) -> NDArray[np.float32]:
    """Give red, green and blue, as (values, 3). A number is all three."""
    column = np.array(values)[:, None]
    return np.where(column >= COLOUR, column >> [16, 8, 0] & 255, column).astype(np.float32)


def distances(values: list[int], value: int) -> NDArray[np.float32]:
    """Measure how far each is from `value`, in the channel where they differ most."""
    return np.abs(channels_of(values) - channels_of([value])).max(axis=1)


CLASS_NUMBERS = 128  # values below it are counted out, and those from it on are painted
LOW_NUMBERS = 32  # the same for two or three values, which may as well be dark greys
RIPPLE = 16  # by which JPEG makes neighbours in a plain area differ


@dataclass
class Census:
    pixels: Counter[int] = field(default_factory=Counter)
    inner: Counter[int] = field(default_factory=Counter)  # pixels that start a plain 2×2 square
    calm: Counter[int] = field(default_factory=Counter)  # or one that is plain but for a ripple
    first: dict[int, str] = field(default_factory=dict)  # the first mask with each value
    palette: set[tuple[int, int]] = field(default_factory=set)  # values with their indices
    # By a mask's largest value, and whether it has areas of 1: the first such mask.
    tops: dict[tuple[int, bool], str] = field(default_factory=dict)

    def add(self, stack: Stack) -> None:
        for raw in stack.raw():
            values = mask_values(stack, raw)
            corner = values[:-1, :-1]
            plain = (corner == values[1:, :-1]) & (corner == values[:-1, 1:])
            own, inner = _counted(values), _counted(corner[plain & (corner == values[1:, 1:])])
            self.pixels.update(own)
            self.inner.update(inner)
            if max(own) >= CLASS_NUMBERS and len(own) > 2:
                self.calm.update(_counted(corner[_calm(values)]))
            self.first |= {it: stack.where for it in own if it not in self.first}
            self.tops.setdefault((max(own), 3 * inner[1] > own[1]), stack.where)
            if stack.palette is not None:
                indices, places = np.unique(raw, return_index=True)
                self.palette |= {*zip(values.flat[places].tolist(), map(int, indices), strict=True)}

    @property
    def indices(self) -> dict[int, int]:
        """Each value's index, if the masks share one palette that has colours."""
        indices = dict(self.palette)
        is_shared = len({*indices.values()}) == len(self.palette) == len(self.pixels)
        return indices if is_shared and max(indices) >= COLOUR else {}

    def number(self, value: int) -> int:
        return self.indices.get(value, value)

    def name(self, value: int) -> str:
        value = self.number(value)
        return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)

    def value(self, written: int | str) -> int:
        """Read a number, a palette's index, or a colour such as #ff0000."""
        if isinstance(written, int):
            return {index: it for it, index in self.indices.items()}.get(written, written)
        is_grey = re.fullmatch(r"#(..)\1\1", written.lower())
        return int(is_grey[1], 16) if is_grey else COLOUR + int(written[1:], 16)

    def unlabelled(self) -> set[int]:
        """Find the values that by custom mean no label: negative ones, and 255 among numbers."""
        indices = self.indices
        numbers = {indices.get(it, it): it for it in self.pixels}
        ones = self.tops.get((1, True)) or self.tops.get((1, False))
        if ones and (255, True) not in self.tops and (whites := self.tops.get((255, False))):
            raise UserError(
                f"{ones} marks with 1, and {whites} with 255 or with fractions; save them alike, "
                "or set convert.foreground: nonzero, or convert.ignore: 255 if that means no label"
            )
        if len(others := [it for it in numbers if it >= 0 and it != 255]) < 2:
            return set()
        is_counted = max(others) < (CLASS_NUMBERS if indices or len(others) > 3 else LOW_NUMBERS)
        return {numbers[it] for it in numbers if it < 0 or (it == 255 and is_counted)}

    def require_one_style(self) -> None:
        """Refuse masks that give one class two values: white in 8 and 16 bits, or by index too."""
        coloured = ((index, it) for it, index in self.palette if it >= COLOUR and index)
        in_palettes = {it for it, _ in self.palette}
        twice = [it for it in coloured if it[0] in self.pixels and it[0] not in in_palettes]
        if {*self.pixels} == {0, 255, 65535}:
            twice.append((255, 65535))
        for one, other in sorted(twice):
            raise UserError(
                f"{self.first[one]} marks with {one}, and {self.first[other]} with "
                f"{self.name(other)}; save all masks alike"
            )

    def as_saved(self, values: list[int]) -> list[dict[str, Any]]:
        """Give each class the `value` that a PNG mask is to have, and in a palette a `colour`."""
        numbers = list(map(self.number, values))
        numbers = numbers if all(0 <= it < 2**16 for it in numbers) else [*range(len(values))]
        colours = channels_of(values).astype(int).tolist()
        coloured = max(values) >= COLOUR
        pairs = zip(numbers, colours, strict=True)
        return [{"value": number, "colour": it if coloured else None} for number, it in pairs]


def _calm(values: Values) -> NDArray[np.bool_]:
    calm = np.ones(values[1:, 1:].shape, bool)
    for shift in (16, 8, 0) if values.max() >= COLOUR else (0,):
        channel = np.where(values >= COLOUR, values >> shift & 255, values)
        for neighbour in (channel[1:, :-1], channel[:-1, 1:], channel[1:, 1:]):
            calm &= np.abs(neighbour - channel[:-1, :-1]) <= RIPPLE
    return calm


def _counted(values: Values) -> Counter[int]:
    return Counter(dict(zip(*(it.tolist() for it in np.unique_counts(values)), strict=True)))

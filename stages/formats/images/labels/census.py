"""What the values of a set of masks mean: a class, a soft edge, or that a pixel has no label."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stages.console import UserError, counted, note
from stages.formats.images.labels.values import COLOUR, Values, channels_of, distances, mask_values
from stages.formats.images.pixels.stacks import Stack

CLASS_NUMBERS = 128  # values below it are counted out, and those from it on are painted
NEAR = 24  # of 255: how far JPEG moves a plain colour
BLENDS = 8  # more thin colours than this are blends of the others


@dataclass
class Census:
    pixels: Counter[int] = field(default_factory=Counter)
    inner: Counter[int] = field(default_factory=Counter)  # pixels that start a plain 2×2 square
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
                f"{ones} marks with 1, and {whites} with 255; set convert.foreground: nonzero if "
                "both mean the same, or convert.ignore: 255 if that stands for no label"
            )
        others = [it for it in numbers if it >= 0 and it != 255]
        is_counted = (1 in others or len(others) > 3) and max(others) < CLASS_NUMBERS
        return {
            numbers[it] for it in numbers if others[1:] and (it < 0 or (it == 255 and is_counted))
        }

    def plain(self, values: list[int]) -> list[int]:
        """Keep the values that were painted, and drop those that smoothing or JPEG put between."""
        solid = [it for it in values if 3 * self.inner[it] > self.pixels[it]]
        thin, top = len(values) - len(solid), max(values, default=0)
        fewest = max(BLENDS, len(solid)) if top >= COLOUR else max(1, len(solid) - 1)
        if top < CLASS_NUMBERS or thin < fewest:
            return values
        ends, near = ([], NEAR) if top >= COLOUR else ([min(values), top], NEAR * top / 255)
        kept: list[int] = []
        for value in [*ends, *sorted(solid, key=lambda it: -self.pixels[it])]:
            if not kept or distances(kept, value).min() > near:
                kept.append(value)
        if soft := len(values) - len(kept):
            note(
                f"{counted(soft, 'value')} of the masks lie on soft edges, and count as the "
                "nearest class; if one is a class of its own, name them all in convert.classes"
            )
        return sorted(kept)

    def as_saved(self, values: list[int]) -> list[dict[str, Any]]:
        """Give each class the `value` that a PNG mask is to have, and in a palette a `colour`."""
        numbers = list(map(self.number, values))
        numbers = numbers if all(0 <= it < 2**16 for it in numbers) else [*range(len(values))]
        colours = channels_of(values).astype(int).tolist()
        coloured = max(values) >= COLOUR
        pairs = zip(numbers, colours, strict=True)
        return [{"value": number, "colour": it if coloured else None} for number, it in pairs]


def _counted(values: Values) -> Counter[int]:
    return Counter(dict(zip(*(it.tolist() for it in np.unique_counts(values)), strict=True)))

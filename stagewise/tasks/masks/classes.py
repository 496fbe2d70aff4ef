"""The values that the masks have, which of them are classes, and which is the background.

A value is a number or a colour, held as one integer. Smoothing and JPEG put blends between the
values that were painted. Those are no classes, and each counts as the nearest painted value.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, counted, listed, note
from stagewise.io.images.stacks import Pixels, Stack, on_black, white
from stagewise.tasks.masks.store import IGNORED, Classes, Labels

COLOUR = 1 << 30  # marks #rrggbb; a grey counts as its number
UNKNOWN = -COLOUR  # stands for NaN
Values = NDArray[np.int32]  # (height, width)

CLASS_NUMBERS = 128  # values below it are counted out, and those from it on are painted
LOW_NUMBERS = 32  # the same for two or three values, which may as well be dark greys
MOST_CLASSES = 64
USUAL_CLASSES = 8
BACKGROUND = "background"
IF_TOO_MANY = (
    "if they number single objects, set convert.foreground: nonzero, and if they are shades of "
    "fewer classes, name those in convert.classes"
)

RIPPLE = 16  # by which JPEG makes neighbours in a plain area differ
NEAR = 24  # of 255: how far JPEG moves a plain colour
FEWEST_BLENDS = 8  # among colours, and half as many among low numbers; fewer are classes
PEAK = 5  # how many times as frequent as the usual shade a grey class is
FAR, STRAYS = 96, 0.1  # a colour this far from every blend is none, if it has this share of edges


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


class Census:
    """How many pixels have each value, in a set of masks."""

    def __init__(self, masks: Iterable[Stack]) -> None:
        self.pixels = Counter[int]()
        self.inner = Counter[int]()  # pixels that start a plain 2×2 square
        self.calm = Counter[int]()  # or one that is plain but for a ripple
        self.first_mask: dict[int, str] = {}  # with each value
        self.palette: set[tuple[int, int]] = set()  # values with their indices
        # By a mask's largest value, and whether it has areas of 1: the first such mask.
        self.first_with_top: dict[tuple[int, bool], str] = {}
        for stack in masks:
            self._add(stack)

        # Each value's index, if the masks share one palette that has colours.
        indices = dict(self.palette)
        is_shared = len(set(indices.values())) == len(self.palette) == len(self.pixels)
        self.indices = indices if is_shared and max(indices) >= COLOUR else {}

    def _add(self, stack: Stack) -> None:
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

        by_number = {self.number(value): value for value in self.pixels}
        ordinary = [number for number in by_number if number >= 0 and number != 255]
        if len(ordinary) < 2:
            return set()
        unlabelled = {value for number, value in by_number.items() if number < 0}
        limit = CLASS_NUMBERS if self.indices or len(ordinary) > 3 else LOW_NUMBERS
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


@dataclass(frozen=True)
class Legend:
    classes: Classes
    values: list[int]  # all that the masks have, in order
    labels: Labels  # the class of each value

    def label(self, mask: Values) -> Labels:
        return self.labels[np.searchsorted(self.values, mask)]


def find_legend(
    census: Census,
    classes: Mapping[str, int | str],
    foreground: int | str | None,
    ignore: int | str | None,
) -> Legend:
    """Apply the parameters convert.classes, convert.foreground and convert.ignore."""
    values = sorted(census.pixels)
    names = {census.parse(written): name for name, written in classes.items()}
    if len(names) < len(classes):
        raise UserError("convert.classes: two names have one value")
    wanted = None if foreground is None or foreground == "nonzero" else census.parse(foreground)
    left_out = None if ignore is None or ignore == "auto" else census.parse(ignore)

    ignored = {UNKNOWN}
    if left_out is not None:
        ignored.add(left_out)
    elif ignore == "auto" and foreground == "nonzero":
        ignored |= {value for value in values if value < 0}
    elif ignore == "auto":
        ignored |= census.unlabelled() - {*names, wanted}

    if foreground == "nonzero":
        class_values, nearest = [0, 255], np.where(values, 255, 0)
    else:
        labelled = [value for value in values if value not in ignored]
        class_values = _class_values(census, labelled, list(names), left_out)
        anchors = class_values if left_out is None else [*class_values, left_out]
        gaps = [distances(values, anchor) for anchor in anchors]
        nearest = np.array(anchors)[np.argmin(gaps, axis=0)]
        if wanted is not None:
            class_values = _against_the_rest(census, class_values, wanted)
        elif BACKGROUND in classes:
            class_values.sort(key=lambda value: names[value] != BACKGROUND)
        elif len(class_values) == 2 or census.number(class_values[0]):  # else 0 is the background
            pixels = np.array([0 if value in ignored else census.pixels[value] for value in values])
            commonest = max(class_values, key=lambda value: pixels[nearest == value].sum())
            class_values.sort(key=lambda value: value != commonest)

    labels = np.zeros(len(values), np.uint8)
    for label, value in enumerate(class_values):
        labels[nearest == value] = label
    labels[np.isin(values, list(ignored))] = IGNORED
    labels[np.isin(nearest, list(ignored - set(class_values)))] = IGNORED
    if left_out is not None and IGNORED not in labels:
        note(f"no mask has the value {ignore} of convert.ignore")
    return Legend(_describe(census, class_values, names), values, labels)


def _class_values(
    census: Census, values: list[int], named: list[int], left_out: int | None
) -> list[int]:
    """List the value of each class, in order of their numbers. `named` has the user's, if any."""
    if not values:
        any_mask = census.first_mask[max(census.first_mask)]
        raise UserError(f"{any_mask}: no mask has a labelled pixel")
    census.require_one_style()
    painted = _painted_values(census, values)
    is_soft = len(painted) < len(values)
    near = _tolerance(values) if is_soft else 0
    if left_out is not None:
        painted = [value for value in painted if distances([value], left_out)[0] > near]

    class_values = named or painted
    count, class_names = len(class_values), [census.name(value) for value in class_values]
    if not 2 <= count <= MOST_CLASSES:
        where = "convert.classes" if named else census.first_mask[values[-1]]
        way_out = IF_TOO_MANY if count > 2 else "check them, or name two in convert.classes"
        raise UserError(
            f"{where}: the masks have {counted(count, 'plain value')} in all "
            f"({listed(class_names)}), and there must be 2 to {MOST_CLASSES}; {way_out}"
        )
    are_shades = CLASS_NUMBERS <= values[-1] < COLOUR and len(painted) > USUAL_CLASSES + len(named)
    if named and not are_shades:
        for value in painted:
            if distances(named, value).min() > near:
                raise UserError(
                    f"{census.first_mask[value]}: has the value {census.name(value)}, which "
                    "convert.classes does not name"
                )
    if is_soft and values[-1] >= COLOUR:
        anchors = class_values if left_out is None else [*class_values, left_out]
        _require_blends(census, values, anchors)

    if is_soft and not named:
        note(
            "the masks have soft edges, so each pixel counts as the nearest of "
            f"{listed(class_names, USUAL_CLASSES)}; to change that, set convert.classes"
        )
    if count > USUAL_CLASSES and not named:
        note(f"the masks have {count} classes; {IF_TOO_MANY}")
    return sorted(class_values, key=census.number)


def _against_the_rest(census: Census, class_values: list[int], wanted: int) -> list[int]:
    """Keep only the wanted class, and the first other one to stand for the background."""
    gaps = distances(class_values, wanted)
    allowed = _tolerance(class_values) if max(class_values) >= COLOUR else 0
    if gaps.min() > allowed:
        present = listed(map(census.name, class_values), USUAL_CLASSES)
        raise UserError(
            f"convert.foreground: the masks have no {census.name(wanted)}, only {present}"
        )
    foreground = class_values[gaps.argmin()]
    background = next(value for value in class_values if value != foreground)
    return [background, foreground]


def _describe(census: Census, class_values: list[int], names: Mapping[int, str]) -> Classes:
    """Give each class a name, the `value` that a PNG mask is to have, and any `colour`."""
    numbers = [census.number(value) for value in class_values]
    if not all(0 <= number < 2**16 for number in numbers):
        numbers = list(range(len(class_values)))
    colours = to_rgb(class_values).astype(int).tolist()
    in_colour = max(class_values) >= COLOUR
    classes = []
    for value, number, colour in zip(class_values, numbers, colours, strict=True):
        name = names.get(value, census.name(value))
        classes.append({"name": name, "value": number, "colour": colour if in_colour else None})
    return classes


def _painted_values(census: Census, values: list[int]) -> list[int]:
    """Keep all the values if the masks have hard edges, and else those that fill areas."""
    pixels, top = census.pixels, max(values)
    solid = [value for value in values if 3 * census.inner[value] > pixels[value]]
    if not _has_soft_edges(values, solid):
        return values
    calm = [value for value in values if 2 * census.calm[value] > pixels[value] > 4]
    filling = {*solid, *calm}
    if top < COLOUR and len(values) > 4 * FEWEST_BLENDS:  # a wide blur has areas of every grey
        usual = np.median([pixels[value] for value in values])
        filling = {value for value in filling if pixels[value] > PEAK * usual}

    painted = [] if top >= COLOUR else [values[0], top]
    near = _tolerance(values)
    for value in sorted(filling, key=lambda value: (-pixels[value], value)):
        if not painted or distances(painted, value).min() > near:
            painted.append(value)
    return sorted(painted)


def _has_soft_edges(values: list[int], solid: list[int]) -> bool:
    """Tell whether so many values form only thin lines, unlike the `solid` ones, as blends do."""
    thin, top = len(values) - len(solid), max(values)
    if top >= COLOUR:
        return thin >= max(FEWEST_BLENDS, len(solid))
    if top >= CLASS_NUMBERS:
        return thin >= max(1, len(solid) - 1)
    near = _tolerance(values)
    has_area_between = any(min(value - values[0], top - value) > near for value in solid)
    return thin >= FEWEST_BLENDS / 2 and not has_area_between


def _tolerance(values: list[int]) -> float:
    """Give the distance within which two values of masks with soft edges are the same."""
    top = max(values)
    return NEAR if top >= COLOUR else NEAR * top / 255


def _require_blends(census: Census, values: list[int], anchors: list[int]) -> None:
    """Refuse colours that no two of the `anchors` can blend into, such as those of a thin line."""
    colours = to_rgb(values)
    gaps = np.full(len(values), np.inf)  # from each colour to the nearest blend
    for one, other in combinations_with_replacement(to_rgb(anchors), 2):
        step = other - one
        share = ((colours - one) @ step / max(step @ step, 1)).clip(0, 1)
        gaps = np.minimum(gaps, np.abs(colours - one - share[:, None] * step).max(axis=1))

    pixels = np.array([census.pixels[value] for value in values])
    on_edges = np.min([distances(values, anchor) for anchor in anchors], axis=0) > NEAR
    strays = pixels * (gaps > FAR)
    if strays.sum() > STRAYS * pixels[on_edges].sum():
        worst = values[np.argmax(strays * gaps)]
        raise UserError(
            f"{census.first_mask[worst]}: has thin marks in colours such as {census.name(worst)}, "
            "which are no blend of the other classes; name all the classes in convert.classes"
        )

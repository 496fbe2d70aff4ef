"""Telling the values that were painted from those that smoothing or JPEG put between them."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from stagewise.core.console import UserError, counted, listed, note
from stagewise.io.images.stacks import IGNORED, Labels
from stagewise.tasks.masks.census import (
    CLASS_NUMBERS,
    COLOUR,
    UNKNOWN,
    Census,
    Values,
    channels_of,
    distances,
)

NEAR = 24  # of 255: how far JPEG moves a plain colour
FEWEST_BLENDS = 8  # among colours, and half as many among low numbers; fewer are classes
PEAK = 5  # how many times as frequent as the usual shade a grey class is
FAR, STRAYS = 96, 0.1  # a colour this far from every blend is none, if it has this share of edges


def painted(census: Census, values: list[int]) -> list[int]:
    """Keep all values if the masks have hard edges, and else those that fill areas."""
    solid = [it for it in values if 3 * census.inner[it] > census.pixels[it]]
    thin, top = len(values) - len(solid), max(values, default=0)
    if top >= COLOUR:
        is_soft = thin >= max(FEWEST_BLENDS, len(solid))
    elif top >= CLASS_NUMBERS:
        is_soft = thin >= max(1, len(solid) - 1)
    else:
        inside = [it for it in solid if min(it - values[0], top - it) > tolerance(values)]
        is_soft = thin >= FEWEST_BLENDS / 2 and not inside
    if not is_soft:
        return values
    areas = {*solid, *(it for it in values if 2 * census.calm[it] > census.pixels[it] > 4)}
    if top < COLOUR and len(values) > 4 * FEWEST_BLENDS:  # a wide blur has areas of every grey
        usual = np.median([census.pixels[it] for it in values])
        areas = {it for it in areas if census.pixels[it] > PEAK * usual}
    kept = [] if top >= COLOUR else [values[0], top]
    for value in sorted(areas, key=lambda it: (-census.pixels[it], it)):
        if not kept or distances(kept, value).min() > tolerance(values):
            kept.append(value)
    return sorted(kept)


def tolerance(values: list[int]) -> float:
    """Give the distance within which two values of masks with soft edges are the same."""
    return NEAR if (top := max(values)) >= COLOUR else NEAR * top / 255


def require_blends(census: Census, values: list[int], kinds: list[int]) -> None:
    """Refuse colours that no two classes can blend into, such as those of a thin line."""
    colours, pixels = channels_of(values), np.array([census.pixels[it] for it in values])
    on_edges = np.min([distances(values, it) for it in kinds], axis=0) > NEAR
    gaps = np.full(len(values), np.inf)
    for one, other in combinations_with_replacement(channels_of(kinds), 2):
        step = other - one
        share = ((colours - one) @ step / max(step @ step, 1)).clip(0, 1)
        gaps = np.minimum(gaps, np.abs(colours - one - share[:, None] * step).max(axis=1))
    if (strays := pixels * (gaps > FAR)).sum() > STRAYS * pixels[on_edges].sum():
        value = values[np.argmax(strays * gaps)]
        raise UserError(
            f"{census.first[value]}: has thin marks in colours such as {census.name(value)}, "
            "which are no blend of the other classes; name all the classes in convert.classes"
        )


MOST_CLASSES, USUAL_CLASSES = 64, 8
BACKGROUND = "background"
MANY = (
    "if they number single objects, set convert.foreground: nonzero, and if they are shades of "
    "fewer classes, name those in convert.classes"
)


@dataclass(frozen=True)
class Legend:
    classes: list[dict[str, Any]]  # the background first; each has a name, a value and a colour
    known: list[int]  # every value of the masks, in order
    numbers: Labels  # the class of each

    def labels(self, values: Values) -> Labels:
        return self.numbers[np.searchsorted(self.known, values)]


def find_legend(
    census: Census,
    names: Mapping[str, int | str],
    foreground: int | str | None,
    ignore: int | str | None,
) -> Legend:
    """Apply the parameters convert.classes, convert.foreground and convert.ignore."""
    known, named = sorted(census.pixels), {census.value(it): name for name, it in names.items()}
    if len(named) < len(names):
        raise UserError("convert.classes: two names have one value")
    wanted = None if foreground is None or foreground == "nonzero" else census.value(foreground)
    ignored, left_out = {UNKNOWN}, None
    if ignore is not None and ignore != "auto":
        ignored.add(left_out := census.value(ignore))
    elif ignore and foreground == "nonzero":
        ignored |= {it for it in known if it < 0}
    elif ignore:
        ignored |= census.unlabelled() - {*named, wanted}

    if foreground == "nonzero":
        kinds, belongs = [0, 255], np.where(known, 255, 0)
    else:
        kinds = _kinds(census, [it for it in known if it not in ignored], list(named), left_out)
        anchors = kinds if left_out is None else [*kinds, left_out]
        belongs = np.array(anchors)[np.argmin([distances(known, it) for it in anchors], axis=0)]
        if wanted is not None:
            kinds = _against_the_rest(census, kinds, wanted)
        elif BACKGROUND in names:
            kinds.sort(key=lambda it: named[it] != BACKGROUND)
        elif len(kinds) == 2 or census.number(kinds[0]):  # else 0 is the background
            pixels = np.array([census.pixels[it] * (it not in ignored) for it in known])
            commonest = max(kinds, key=lambda it: pixels[belongs == it].sum())
            kinds.sort(key=lambda it: it != commonest)

    numbers = np.array([kinds.index(it) if it in kinds else 0 for it in belongs], np.uint8)
    numbers[np.isin(known, list(ignored)) | np.isin(belongs, list(ignored - {*kinds}))] = IGNORED
    if left_out is not None and IGNORED not in numbers:
        note(f"no mask has the value {ignore} of convert.ignore")
    saved = zip(kinds, census.as_saved(kinds), strict=True)
    return Legend([{"name": named.get(v, census.name(v)), **it} for v, it in saved], known, numbers)


def _kinds(census: Census, values: list[int], named: list[int], left_out: int | None) -> list[int]:
    """List the value of each class, in order of their numbers."""
    if not values:
        raise UserError(f"{census.first[max(census.first)]}: no mask has a labelled pixel")
    census.require_one_style()
    plain = painted(census, values)
    is_soft = len(plain) < len(values)
    near = tolerance(values) if is_soft else 0
    plain = [it for it in plain if left_out is None or distances([it], left_out)[0] > near]
    if not 2 <= len(kinds := named or plain) <= MOST_CLASSES:
        where = "convert.classes" if named else census.first[values[-1]]
        raise UserError(
            f"{where}: the masks have {counted(len(kinds), 'plain value')} in all "
            f"({listed(map(census.name, kinds))}), and there must be 2 to {MOST_CLASSES}; "
            + (MANY if kinds[2:] else "check them, or name two in convert.classes")
        )
    are_shades = CLASS_NUMBERS <= values[-1] < COLOUR and len(plain) > USUAL_CLASSES + len(named)
    if named and not are_shades:
        for value in (it for it in plain if distances(named, it).min() > near):
            lack = f"has the value {census.name(value)}, which convert.classes does not name"
            raise UserError(f"{census.first[value]}: {lack}")
    if is_soft and values[-1] >= COLOUR:
        require_blends(census, values, kinds if left_out is None else [*kinds, left_out])
    if is_soft and not named:
        note(
            f"the masks have soft edges, so each pixel counts as the nearest of "
            f"{listed(map(census.name, kinds), USUAL_CLASSES)}; to change that, set convert.classes"
        )
    if len(kinds) > USUAL_CLASSES and not named:
        note(f"the masks have {len(kinds)} classes; {MANY}")
    return sorted(kinds, key=census.number)


def _against_the_rest(census: Census, kinds: list[int], wanted: int) -> list[int]:
    gaps = distances(kinds, wanted)
    if gaps.min() > (tolerance(kinds) if max(kinds) >= COLOUR else 0):
        there = listed(map(census.name, kinds), USUAL_CLASSES)
        raise UserError(
            f"convert.foreground: the masks have no {census.name(wanted)}, only {there}"
        )
    return [kinds[int(gaps.argmin() == 0)], kinds[gaps.argmin()]]

"""Telling the values that were painted from those that smoothing or JPEG put between them."""

from itertools import combinations_with_replacement

import numpy as np

from stagewise.core.console import UserError
from stagewise.io.images.labels.census import CLASS_NUMBERS, Census
from stagewise.io.images.labels.values import COLOUR, channels_of, distances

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

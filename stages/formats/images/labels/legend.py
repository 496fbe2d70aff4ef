"""The classes that the masks have, and which of them is the background."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.console import UserError, counted, listed, note
from stages.formats.images.labels.census import CLASS_NUMBERS, NEAR, Census
from stages.formats.images.labels.values import COLOUR, UNKNOWN, Values, distances
from stages.formats.images.pixels.stacks import IGNORED, Labels

MOST_CLASSES, USUAL_CLASSES = 64, 8
BACKGROUND = "background"
OBJECTS = "if they number single objects, set convert.foreground: nonzero"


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
    wanted: int | str | None,
    ignore: int | str | None,
) -> Legend:
    """Apply the parameters convert.classes, convert.foreground and convert.ignore."""
    named = {census.value(value): name for name, value in names.items()}
    known, ignored = sorted(census.pixels), {UNKNOWN}
    if ignore is not None and ignore != "auto":
        ignored.add(census.value(ignore))
    elif ignore and wanted != "nonzero":
        ignored |= census.unlabelled() - {*named, None if wanted is None else census.value(wanted)}
    if wanted == "nonzero":
        kinds, nearest, order = [0, 255], np.sign(np.abs(known)), [0, 1]
    else:
        kinds = _kinds(census, [it for it in known if it not in ignored], list(named))
        kinds.sort(key=census.number)
        nearest = np.argmin([distances(known, it) for it in kinds], axis=0)
        order = list(range(len(kinds)))
        if wanted is not None:
            if (value := census.value(wanted)) not in kinds:
                there = listed(map(census.name, kinds), USUAL_CLASSES)
                raise UserError(f"convert.foreground: the masks have no {wanted}, only {there}")
            order = [int(kinds[0] == value), kinds.index(value)]
        elif BACKGROUND in names:
            order.insert(0, order.pop(kinds.index(census.value(names[BACKGROUND]))))
        elif len(kinds) == 2 or census.number(kinds[0]):  # else 0 is the background
            pixels = np.bincount(
                nearest, [census.pixels[it] * (it not in ignored) for it in known], len(kinds)
            )
            order.insert(0, order.pop(pixels.argmax()))
    if len(order) > USUAL_CLASSES and not named:
        note(f"the masks have {len(order)} classes; {OBJECTS}")
    numbers = np.array([order.index(it) if it in order else 0 for it in nearest], np.uint8)
    numbers[np.isin(known, list(ignored))] = IGNORED
    values = [kinds[it] for it in order]
    saved = zip(values, census.as_saved(values), strict=True)
    return Legend([{"name": named.get(v, census.name(v)), **it} for v, it in saved], known, numbers)


def _kinds(census: Census, values: list[int], named: list[int]) -> list[int]:
    if not 2 <= len(kinds := named[:] or census.plain(values)) <= MOST_CLASSES:
        where = "convert.classes" if named else census.first[max(census.first)]
        raise UserError(
            f"{where}: the masks have {counted(len(kinds), 'plain value')} in all "
            f"({listed(map(census.name, kinds))}), and there must be 2 to {MOST_CLASSES}; "
            + (OBJECTS if kinds[2:] else "check them, or name two in convert.classes")
        )
    if named and not CLASS_NUMBERS <= max(named) < COLOUR:  # any grey lies between two others
        for value in census.plain(values):
            if distances(named, value).min() > NEAR * (max(named) >= COLOUR):
                lack = f"has the value {census.name(value)}, which convert.classes does not name"
                raise UserError(f"{census.first[value]}: {lack}")
    return kinds

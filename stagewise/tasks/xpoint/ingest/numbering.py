"""Which number in a file's name counts the frames."""

import re
from collections import defaultdict
from collections.abc import Sequence

NUMBER = re.compile(r"(\d+(?:\.\d+(?:[eE][-+]?\d+)?|[eE][-+]\d+)?)")
INTEGER = re.compile(r"(\d+)")

Numbered = dict[str, tuple[str, int | None]]


def number_names(stems: Sequence[str]) -> Numbered:
    """Find each name's series and frame number: `turb_12_256x256` is (`turb_#_256x256`, 12)."""
    forms = defaultdict(list)
    for stem in dict.fromkeys(stems):
        forms[tuple(NUMBER.split(stem)[::2])].append(stem)
    numbered: Numbered = {}
    for names in forms.values():
        # run1.1 and run1.10 cannot be decimals.
        are_decimals = len({tuple(map(float, NUMBER.findall(it))) for it in names}) == len(names)
        numbered |= _number_form([(NUMBER if are_decimals else INTEGER).split(n) for n in names])
    return numbered


def _number_form(names: list[list[str]]) -> Numbered:
    """Number names of one form, which come in parts with the numbers at the odd places.

    The frame number is the first that differs in every name, or else the last that varies at all.
    Where it has decimals, as times do, the frames are numbered in their order.
    """
    places = range(1, min(map(len, names)), 2)
    if not places:
        return {names[0][0]: (names[0][0], None)}
    kinds = {place: len({parts[place] for parts in names}) for place in places}
    varying = [place for place in places if kinds[place] > 1]
    unique = [place for place in varying if kinds[place] == len(names)]
    place = unique[0] if unique else (varying or places)[-1]
    values = sorted({float(parts[place]) for parts in names})
    whole = all(parts[place].isdigit() for parts in names)
    return {
        "".join(parts): (
            "".join([*parts[:place], "#", *parts[place + 1 :]]),
            int(parts[place]) if whole else values.index(float(parts[place])),
        )
        for parts in names
    }

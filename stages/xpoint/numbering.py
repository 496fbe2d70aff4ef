"""Which number in a file's name counts the frames."""

import re
from collections import defaultdict
from collections.abc import Sequence

NUMBER = re.compile(r"(\d+(?:\.\d+)?)")


def natural_key(name: str) -> list[str | float]:
    """Sorts frame_2 before frame_10."""
    return [float(part) if n % 2 else part for n, part in enumerate(NUMBER.split(name))]


def number_names(stems: Sequence[str]) -> dict[str, tuple[str, int | None]]:
    """Each name's series and frame number: `turb_12_256x256` is (`turb_#_256x256`, 12).

    The frame number is the last number that varies among names of one form. Where it has decimals,
    as times do, the frames are numbered in their order.
    """
    forms = defaultdict(list)
    for stem in stems:
        forms[tuple(NUMBER.split(stem)[::2])].append(NUMBER.split(stem))
    numbered: dict[str, tuple[str, int | None]] = {}
    for names in forms.values():
        places = range(1, len(names[0]), 2)
        if not places:
            numbered[names[0][0]] = names[0][0], None
            continue
        varying = [place for place in places if len({parts[place] for parts in names}) > 1]
        place = (varying or places)[-1]
        values = sorted({float(parts[place]) for parts in names})
        whole = all(parts[place].isdigit() for parts in names)
        for parts in names:
            number = int(parts[place]) if whole else values.index(float(parts[place]))
            numbered["".join(parts)] = "".join([*parts[:place], "#", *parts[place + 1 :]]), number
    return numbered

"""Pictures with their masks laid over them, and where predicted masks are right and wrong."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.io.images.stacks import Pixels
from stagewise.tasks.masks.store import IGNORED, Labels

OPACITY = 0.6
# In order of precedence, where a large picture is thinned. Colour-blind readers tell them apart.
MARKS = {
    "ignored": (128, 128, 128),
    "found": (0, 114, 255),
    "wrong class": (255, 255, 0),
    "false alarm": (255, 130, 0),
    "missed": (255, 0, 200),
}
ALWAYS_IN_LEGEND = "found", "false alarm", "missed"
CASES_IN_A_ROW = 3
LONGEST_NAME = 28
LONGEST_SIDE = 600  # of a case


def overlay(pixels: Pixels, marks: Labels, colours: NDArray[Any], side: int) -> NDArray[np.uint8]:
    """Tint a picture, at full contrast, by `colours` (marks, 3) wherever the mark is not 0.

    One that is longer than `side` is thinned, and each pixel takes the highest mark in its place.
    """
    step = math.ceil(max(marks.shape) / side)
    for axis in (0, 1):
        marks = np.maximum.reduceat(marks, range(0, marks.shape[axis], step), axis)
    thinned = np.nan_to_num(pixels[:, ::step, ::step].astype(np.float32), posinf=0, neginf=0)
    if len(thinned) != 3:
        thinned = thinned.mean(axis=0, keepdims=True).repeat(3, axis=0)
    low, high = np.percentile(thinned, [0.1, 99.9]).tolist()
    stretched = (thinned - low) * (255 / ((high - low) or 1))
    picture = np.moveaxis(stretched, 0, -1).clip(0, 255)
    marked = marks > 0
    picture[marked] += OPACITY * (colours[marks[marked]] - picture[marked])
    return picture.astype(np.uint8)


@dataclass(frozen=True)
class Case:
    name: str
    dice: float
    pixels: Pixels
    found: Labels
    true: Labels

    def marks(self) -> Labels:
        """Give each pixel its place in MARKS, from 1 on, and 0 if it is rightly background."""
        is_true, is_found = self.true > 0, self.found > 0
        conditions = [
            self.true == IGNORED,
            is_true & (self.found == self.true),
            is_true & is_found,
            is_found,
            is_true,
        ]
        places = np.arange(1, len(MARKS) + 1, dtype=np.uint8)
        return np.select(conditions, list(places), np.uint8(0))


def draw_cases(rows: Mapping[str, Iterable[Case]], path: Path) -> None:
    """Draw a row of cases under each heading, each case plain and with its marks."""
    # `predict` needs only `overlay`, and matplotlib takes most of a second to import.
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    from stagewise.io.figures import save_figure

    figure = Figure((15, 3.4 * len(rows) + 0.4), layout="constrained")
    subfigures = figure.subfigures(len(rows), squeeze=False)[:, 0]
    colours = np.array([(0, 0, 0), *MARKS.values()])
    seen: set[int] = set()
    for (heading, cases), row in zip(rows.items(), subfigures, strict=True):
        row.suptitle(heading, fontweight="bold")
        for column, case in enumerate(cases):
            marks = case.marks()
            seen.update(np.unique(marks).tolist())
            name = case.name
            if len(name) > LONGEST_NAME:
                name = f"…{name[1 - LONGEST_NAME :]}"
            panels = [(name, 0 * marks), (f"Dice {case.dice:.3f}", marks)]
            for place, (title, shown) in enumerate(panels, 2 * column + 1):
                axes = row.add_subplot(1, 2 * CASES_IN_A_ROW, place)
                axes.imshow(overlay(case.pixels, shown, colours, LONGEST_SIDE))
                axes.set_title(title, parse_math=False, fontsize=10)
                axes.set_axis_off()

    legend = [
        Patch(color=colours[mark] / 255, label=meaning)
        for mark, meaning in enumerate(MARKS, 1)
        if mark in seen or meaning in ALWAYS_IN_LEGEND
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    save_figure(figure, path)

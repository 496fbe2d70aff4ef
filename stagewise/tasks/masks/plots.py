"""Pictures beside where their predicted masks are right and wrong."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from stagewise.io.figures import save_figure
from stagewise.io.images.png import overlay
from stagewise.io.images.stacks import IGNORED, Labels, Pixels

# In order of precedence, where a large picture is thinned. Colour-blind readers tell them apart.
MARKS = {
    "ignored": (128, 128, 128),
    "found": (0, 114, 255),
    "wrong class": (255, 255, 0),
    "false alarm": (255, 130, 0),
    "missed": (255, 0, 200),
}
COLUMNS, LONGEST_NAME, LONGEST_SIDE = 3, 28, 600

Case = tuple[str, float, Pixels, Labels, Labels]  # a name, its Dice, the picture, found and true


def draw_cases(rows: Mapping[str, Iterable[Case]], path: Path) -> None:
    """Draw a row of up to COLUMNS cases under each heading, each plain and with its marks."""
    figure, seen = Figure((15, 3.4 * len(rows) + 0.4), layout="constrained"), {2, 4, 5}
    colours = np.array([(0, 0, 0), *MARKS.values()])
    for (heading, cases), row in zip(
        rows.items(), figure.subfigures(len(rows), squeeze=False)[:, 0], strict=True
    ):
        row.suptitle(heading, fontweight="bold")
        for n, (name, dice, pixels, found, true) in enumerate(cases):
            kinds = true == IGNORED, (true > 0) & (found == true), (true > 0) & (found > 0)
            marks = np.select(
                [*kinds, found > 0, true > 0], [*np.arange(1, 6, dtype=np.uint8)], np.uint8(0)
            )
            seen |= {*np.unique(marks).tolist()}
            name = name if len(name) <= LONGEST_NAME else f"…{name[1 - LONGEST_NAME :]}"
            for place, (title, own) in enumerate(((name, 0 * marks), (f"Dice {dice:.3f}", marks))):
                axes = row.add_subplot(1, 2 * COLUMNS, 2 * n + place + 1)
                axes.imshow(overlay(pixels, own, colours, LONGEST_SIDE))
                axes.set_title(title, parse_math=False, fontsize=10)
                axes.set_axis_off()
    legend = [Patch(color=colours[n] / 255, label=it) for n, it in enumerate(MARKS, 1) if n in seen]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    save_figure(figure, path)

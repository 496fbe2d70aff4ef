"""Each side's training curves, drawn over the other side's on the same axes."""

import csv
import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from stages.engine.metric_files import EPOCHS, STEPS
from stages.formats.tables import saved_rows
from stages.report.reducers import Columns
from stages.report.revision import Corrupt, Revision

GREY = "#b5b5b5"


def curve_pictures(base: Revision, head: Revision) -> dict[str, list[bytes | None]]:
    """By title, a PNG for each side that has the curve."""
    pictures = {}
    for path, every in ((EPOCHS, "epoch"), (STEPS, "step")):
        sides = _columns(base, path), _columns(head, path)
        for name in {**sides[1], **sides[0]}:
            if name.endswith("loss") or name.startswith("valid_"):
                pictures[f"{name} by {every}"] = [
                    _draw(name, sides, own) if name in sides[own] else None for own in (0, 1)
                ]
    return pictures


def _columns(revision: Revision, path: Path) -> Columns:
    try:
        rows = list(saved_rows(io.StringIO(revision.read(path).decode(), newline="")))
        names = ["step", *rows[0]]
        return {name: np.array([float(row[name] or "nan") for row in rows]) for name in names}
    except (Corrupt, ValueError, LookupError, csv.Error):
        return {}


def _draw(name: str, sides: tuple[Columns, Columns], own: int) -> bytes:
    figure = Figure(figsize=(5, 2.6), layout="constrained")
    axes = figure.subplots()
    for columns, colour in ((sides[1 - own], GREY), (sides[own], f"C{own}")):
        if name in columns:
            marker = "o" if len(columns[name]) <= 30 else ""
            axes.plot(columns["step"], columns[name], color=colour, marker=marker, markersize=4)
    low, high = axes.dataLim.intervaly
    if low > 0 and high > 20 * low:
        axes.set_yscale("log")
    axes.set_xlabel("step")
    axes.set_ylabel(name, parse_math=False)
    axes.grid(alpha=0.3)
    figure.savefig(stream := io.BytesIO(), format="png", dpi=150)
    return stream.getvalue()

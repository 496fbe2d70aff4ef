"""A comparison as one HTML page, with both sides' curves, that needs no network or script."""

import csv
import io
from base64 import b64encode
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stagewise.core.metric_files import EPOCHS, PLOTS, STEPS
from stagewise.evaluation.intervals import Columns
from stagewise.io.figures import legible
from stagewise.io.tables import saved_rows
from stagewise.report.comparison import Comparison
from stagewise.report.markdown import FOLDED, details, summary
from stagewise.report.results import Side
from stagewise.report.revision import Corrupt, Revision

WITHHELD = "Not shown, as this side's pictures may hold samples (evaluate.examples)."
SHOWN = (".png", ".gif")
HEAD = Path(__file__).with_name("head.html").read_text(encoding="utf-8")


def page(comparison: Comparison) -> str:
    sides = comparison.base.revision, comparison.head.revision
    names = [escape(side.name) for side in sides]
    converter = MarkdownIt("commonmark", {"html": False}).enable("table")
    drawn = (_image(picture, escape(title)) for title, picture in curve_pictures(*sides).items())
    curves = "".join(f"<figure>{image}</figure>" for image in drawn)
    title, text = f"<title>{' → '.join(names)}</title>", converter.render(summary(comparison))
    if rest := details(comparison):
        text += f"<details><summary>{FOLDED}</summary>{converter.render(rest)}</details>"
    curves = curves and f"<h4>Training</h4>\n<div class=pair>{curves}</div>"
    pictures = _saved_pictures(comparison)
    return "\n".join([HEAD + title, text, pictures, curves, "</html>\n"])


def _saved_pictures(comparison: Comparison) -> str:
    """Set the sides' tracked pictures beside each other. A file's name, too, may be a sample's."""
    sides = comparison.base, comparison.head
    shown = [side.revision for side in sides if _may_show(side, comparison.head)]
    paths = sorted({path for side in shown for path in side.below(PLOTS) if path.suffix in SHOWN})
    sections = []
    for path in paths:
        title, figures = escape(path.relative_to(PLOTS).as_posix()), ""
        for side in sides:
            revision, content = side.revision, "<p class=absent>This side has none.</p>"
            if path in revision.files and _may_show(side, comparison.head):
                content = _image(revision.read(path), title)
            elif path in revision.files:
                content = f"<p class=absent>{WITHHELD}</p>"
            figures += f"<figure><figcaption>{escape(revision.name)}</figcaption>{content}</figure>"
        sections.append(f"<h4>{title}</h4>\n<div class=pair>{figures}</div>")
    return "\n".join(sections)


def _may_show(side: Side, head: Side) -> bool:
    """Tell whether a side's pictures hold none of the user's samples, or the head allows them."""
    if side.results and side.results.disclosure in ("hidden", "synthetic"):
        return True
    return bool(head.results and head.results.disclosure == "shown" and not head.fault)


def _image(picture: bytes, title: str) -> str:
    kind = "gif" if picture.startswith(b"GIF") else "png"
    return f'<img alt="{title}" src="data:image/{kind};base64,{b64encode(picture).decode()}">'


def curve_pictures(base: Revision, head: Revision) -> dict[str, bytes]:
    """Draw each curve of training once, with both sides in it, as a PNG by its title."""
    pictures: dict[str, bytes] = {}
    for path, every in ((EPOCHS, "epoch"), (STEPS, "step")):
        sides = [(side.name, _columns(side, path)) for side in (base, head)]
        first_names: dict[str, str] = {}  # by their values: valid_log_loss may be valid_loss
        for name in {**sides[1][1], **sides[0][1]}:
            if name.endswith("loss") or name.startswith("valid_"):
                values = repr([name in columns and columns[name].tolist() for _, columns in sides])
                first_names.setdefault(values, name)
        for name in first_names.values():
            pictures[f"{name} by {every}"] = _draw(name, every, sides)
    return pictures


def _columns(revision: Revision, path: Path) -> Columns:
    try:
        rows = list(saved_rows(io.StringIO(revision.read(path).decode(), newline="")))
        return {name: np.array([float(row[name] or "nan") for row in rows]) for name in rows[0]}
    except (Corrupt, ValueError, LookupError, csv.Error):
        return {}


def _draw(name: str, every: str, sides: Sequence[tuple[str, Columns]]) -> bytes:
    figure = Figure(figsize=(5, 2.6), layout="constrained")
    axes = figure.subplots()
    lines = []
    for (side, columns), style in zip(sides, ("C0-", "C1--"), strict=True):
        if {name, every} <= columns.keys():
            marker = "o" if len(columns[name]) <= 30 else ""
            (line,) = axes.plot(columns[every], columns[name], style + marker, markersize=4)
            lines.append((line, side))
    if lines:
        for label in axes.legend(*zip(*lines, strict=True)).get_texts():
            label.set_parse_math(False)
    low, high = axes.dataLim.intervaly
    if low > 0 and high > 20 * low:
        axes.set_yscale("log")
    axes.set_xlabel(every)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.set_ylabel(name, parse_math=False)
    axes.grid(alpha=0.3)
    with legible(figure):
        figure.savefig(stream := io.BytesIO(), format="png", dpi=150)
    return stream.getvalue()

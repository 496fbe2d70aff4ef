"""Saving matplotlib figures."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stages.formats.files.atomic import atomic_file


@contextmanager
def chart(path: Path, inches: tuple[float, float], title: str) -> Iterator[Axes]:
    """Give one set of axes with a grid to draw on, and then save the picture."""
    figure = Figure(inches, layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    yield axes
    save_figure(figure, path)


def save_figure(figure: Figure, path: Path) -> None:
    """Save as PNG, without matplotlib's version, so that the same picture has the same bytes."""
    with atomic_file(path) as draft:
        figure.savefig(draft, format="png", dpi=100, metadata={"Software": None})

"""Saving matplotlib figures."""

from pathlib import Path
from typing import TYPE_CHECKING

from stages.formats.atomic import atomic_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def save_figure(figure: "Figure", path: Path) -> None:
    """As PNG, without matplotlib's version, so that the same picture has the same bytes."""
    with atomic_file(path) as draft:
        figure.savefig(draft, format="png", dpi=100, metadata={"Software": None})

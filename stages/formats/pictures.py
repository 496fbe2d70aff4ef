"""Saving matplotlib figures."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from matplotlib import get_cachedir
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager, get_font
from matplotlib.text import Text

from stages.console import note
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
    with atomic_file(path) as draft, legible(figure):
        figure.savefig(draft, format="png", dpi=100, metadata={"Software": None})


@contextmanager
def legible(figure: Figure) -> Iterator[None]:
    """Have the block draw each script, such as Chinese, in an installed font that has it."""
    for text in figure.findobj(Text):
        if letters := {it for it in text.get_text() if not it.isascii()}:
            own = _letters_of(findfont(text.get_fontproperties()))
            others = [_family_with(it) for it in sorted(letters) if ord(it) not in own]
            text.set_fontfamily([*text.get_fontfamily(), *dict.fromkeys(filter(None, others))])
            if None in others:
                _note_boxes()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s)Glyph .* missing from|Matplotlib currently does not")
        yield


@cache
def _family_with(letter: str) -> str | None:
    plain = (it for it in fontManager.ttflist if (it.style, it.weight) == ("normal", 400))
    fonts = sorted((it.name, it.fname) for it in plain if not it.name.startswith("Last Resort"))
    return next((name for name, file in fonts if ord(letter) in _letters_of(file)), None)


@cache
def _letters_of(file: str) -> set[int]:
    return set(get_font(file).get_charmap()) if Path(file).exists() else set()


@cache  # so that it is said once
def _note_boxes() -> None:
    note(
        "pictures show boxes for some letters, which no installed font has; add one, such as Noto "
        f"Sans CJK, and delete matplotlib's list of fonts in {get_cachedir()}"
    )

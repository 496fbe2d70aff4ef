"""Saving matplotlib figures, and movies of them."""

import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from matplotlib import get_cachedir
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager, get_font
from matplotlib.text import Text
from PIL import GifImagePlugin, Image, ImageOps

from stagewise.core.console import UserError, note
from stagewise.core.files import WriteError, atomic_file, scratch_folder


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


PER_SECOND = 5


@dataclass
class Movie:
    folder: Path
    pictures: list[Path] = field(default_factory=list)

    def next_picture(self) -> Path:
        """Name the PNG file that the caller is to write."""
        self.pictures.append(self.folder / f"{len(self.pictures)}.png")
        return self.pictures[-1]


@contextmanager
def filming(path: Path) -> Iterator[Movie]:
    """Gather pictures, and then write them as the movie that the suffix names."""
    suffix = path.suffix.lower()
    if suffix not in (".gif", ".mp4"):
        raise UserError(f"{path}: the suffix chooses the movie's format; use .gif or .mp4")
    if suffix == ".mp4" and not shutil.which("ffmpeg"):
        raise UserError(f"{path}: an MP4 needs the program ffmpeg; install it, or write a .gif")
    with atomic_file(path) as draft, scratch_folder(path) as folder:
        yield (movie := Movie(folder))
        with Image.open(movie.pictures[0]) as first:
            size = first.width + first.width % 2, first.height + first.height % 2  # for H.264
        if suffix == ".gif":
            _write_gif(movie, size, draft)
        elif problem := _write_mp4(movie, size, draft):
            raise WriteError(path, f"ffmpeg: {problem}")


def _write_gif(movie: Movie, size: tuple[int, int], path: Path) -> None:
    """Write picture by picture, as Pillow's `save` would hold them all."""
    with path.open("wb") as stream:
        for number, file in enumerate(movie.pictures):
            with Image.open(file) as picture:
                padded = ImageOps.pad(picture.convert("RGB"), size, color="white")
            frame = padded.quantize(method=Image.Quantize.MAXCOVERAGE)  # keeps the rare colours
            if not number:
                stream.writelines(GifImagePlugin.getheader(frame, info={"loop": 0})[0])
            timing = {"duration": 1000 // PER_SECOND, "include_color_table": True}
            stream.writelines(data := GifImagePlugin.getdata(frame, (0, 0), **timing))
            data.clear()
        stream.write(b";")


def _write_mp4(movie: Movie, size: tuple[int, int], path: Path) -> str | None:
    """Return what went wrong, if anything."""
    box = "{}:{}".format(*size)
    fitted = f"scale={box}:force_original_aspect_ratio=decrease,pad={box}:-1:-1:white"
    command = f"ffmpeg -y -nostdin -loglevel error -framerate {PER_SECOND} -i %d.png -vf {fitted}"
    target = ["-pix_fmt", "yuv420p", "-f", "mp4", f"file:{path.absolute()}"]
    done = subprocess.run(
        [*command.split(), *target], cwd=movie.folder, capture_output=True, restore_signals=False
    )
    # After some failed writes, it exits 0.
    said = done.stderr.decode(errors="replace").replace(str(path.absolute()), "the file")
    return said.partition("\n")[0] or (f"status {done.returncode}" if done.returncode else None)

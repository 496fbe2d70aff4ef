"""Saving matplotlib figures, and movies of them."""

import math
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from matplotlib import get_cachedir
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager, get_font
from matplotlib.text import Text
from PIL import Image, ImageOps

from stagewise.core.console import UserError, note
from stagewise.core.files import WriteError, atomic_file, scratch_folder
from stagewise.core.memory import require_memory

FRAMES_PER_SECOND = 5


@contextmanager
def chart(path: Path, inches: tuple[float, float], title: str) -> Iterator[Axes]:
    """Give one set of axes with a grid to draw on, and then save the picture."""
    figure = Figure(inches, layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    yield axes
    save_figure(figure, path)


def shortened(name: str) -> str:
    """Cut a long name in its middle, so that it fits beside an axis."""
    return name if len(name) <= 28 else f"{name[:10]}…{name[-17:]}"


def save_figure(figure: Figure, path: Path) -> None:
    """Save as PNG, without matplotlib's version, so that the same picture has the same bytes."""
    with atomic_file(path) as draft, legible(figure):
        figure.savefig(draft, format="png", dpi=100, metadata={"Software": None})


@contextmanager
def legible(figure: Figure) -> Iterator[None]:
    """Have the block draw each script, such as Chinese, in an installed font that has it."""
    for text in figure.findobj(Text):
        letters = sorted({letter for letter in text.get_text() if not letter.isascii()})
        if not letters:
            continue
        drawable = _letters_of(findfont(text.get_fontproperties()))
        families = [_family_with(letter) for letter in letters if ord(letter) not in drawable]
        text.set_fontfamily([*text.get_fontfamily(), *dict.fromkeys(filter(None, families))])
        if None in families:
            _note_boxes()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s)Glyph .* missing from|Matplotlib currently does not")
        yield


@cache
def _family_with(letter: str) -> str | None:
    for font in sorted(fontManager.ttflist, key=lambda font: (font.name, font.fname)):
        is_plain = (font.style, font.weight) == ("normal", 400)
        draws_boxes = font.name.startswith("Last Resort")
        if is_plain and not draws_boxes and ord(letter) in _letters_of(font.fname):
            return font.name
    return None


@cache
def _letters_of(file: str) -> set[int]:
    return set(get_font(file).get_charmap()) if Path(file).exists() else set()


@cache  # so that it is said once
def _note_boxes() -> None:
    note(
        "pictures show boxes for some letters, which no installed font has; add one, such as Noto "
        f"Sans CJK, and delete matplotlib's list of fonts in {get_cachedir()}"
    )


@dataclass
class Movie:
    """A movie of that many `frames`, of which those so far are files in a scratch folder."""

    path: Path
    frames: int
    folder: Path
    pictures: list[Path] = field(default_factory=list)

    def next_picture(self) -> Path:
        """Name the PNG file that the caller is to write."""
        # Pillow holds all frames of a GIF, at a byte a pixel. The first shows how large they are.
        if len(self.pictures) == 1 and self.path.suffix.lower() == ".gif":
            what, needed = f"a GIF of {self.frames:,} frames", self.frames * math.prod(self.size)
            require_memory(self.path, what, needed, "write an .mp4")
        self.pictures.append(self.folder / f"{len(self.pictures)}.png")
        return self.pictures[-1]

    @cached_property
    def size(self) -> tuple[int, int]:
        with Image.open(self.pictures[0]) as first:
            return first.width + first.width % 2, first.height + first.height % 2  # for H.264


@contextmanager
def filming(path: Path, frames: int) -> Iterator[Movie]:
    """Gather that many pictures, and then write them as the movie that the suffix names."""
    suffix = path.suffix.lower()
    if suffix not in (".gif", ".mp4"):
        raise UserError(f"{path}: the suffix chooses the movie's format; use .gif or .mp4")
    if suffix == ".mp4" and not shutil.which("ffmpeg"):
        raise UserError(f"{path}: an MP4 needs the program ffmpeg; install it, or write a .gif")
    with atomic_file(path) as draft, scratch_folder(path) as folder:
        movie = Movie(path, frames, folder)
        yield movie
        write = _write_gif if suffix == ".gif" else _write_mp4
        write(movie, draft)


def _write_gif(movie: Movie, draft: Path) -> None:
    def frame(file: Path) -> Image.Image:
        with Image.open(file) as picture:
            padded = ImageOps.pad(picture.convert("RGB"), movie.size, color="white")
        return padded.quantize(method=Image.Quantize.MAXCOVERAGE)  # keeps the rare colours

    frames = map(frame, movie.pictures)
    milliseconds = 1000 // FRAMES_PER_SECOND
    next(frames).save(
        draft, "GIF", save_all=True, append_images=frames, duration=milliseconds, loop=0
    )


def _write_mp4(movie: Movie, draft: Path) -> None:
    """Run ffmpeg. After some failed writes it exits 0, and matplotlib's writer would not notice."""
    box = f"{movie.size[0]}:{movie.size[1]}"
    fitted = f"scale={box}:force_original_aspect_ratio=decrease,pad={box}:-1:-1:white"
    command = ["ffmpeg", "-y", "-nostdin", "-loglevel", "error"]
    command += ["-framerate", str(FRAMES_PER_SECOND), "-i", "%d.png", "-vf", fitted]
    command += ["-pix_fmt", "yuv420p", "-f", "mp4", f"file:{draft.absolute()}"]
    done = subprocess.run(command, cwd=movie.folder, capture_output=True, restore_signals=False)
    errors = done.stderr.decode(errors="replace").replace(str(draft.absolute()), "the file")
    if errors or done.returncode:
        cause = errors.partition("\n")[0] or f"status {done.returncode}"
        raise WriteError(movie.path, f"ffmpeg: {cause}")

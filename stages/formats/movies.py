"""Movies from pictures that wait on disk: GIF through Pillow, and MP4 through ffmpeg."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from PIL import GifImagePlugin, Image, ImageOps

from stages.console import UserError
from stages.formats.files.atomic import WriteError, atomic_file, scratch_folder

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

"""Writing PNG files with a signature, so that no file of the user's is ever replaced by one."""

import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from stagewise.core.console import UserError
from stagewise.core.files import atomic_file


def save_png(path: Path, values: NDArray[Any], palette: bytes = b"") -> None:
    """Save grey or colour, or indices into a palette of red, green and blue."""
    if path.exists() and not _is_as_written(path):
        raise UserError(f"{path}: exists, and is not as stagewise wrote it; choose another folder")
    image = Image.fromarray(values)
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", _signature(image))
    if palette:
        image.putpalette(palette)
    with atomic_file(path) as draft:
        image.save(draft, "PNG", pnginfo=info, compress_level=3)


def _is_as_written(path: Path) -> bool:
    with suppress(SyntaxError, OSError), PngImagePlugin.PngImageFile(path) as image:
        return image.info.get("Software") == _signature(image)
    return False


def _signature(image: Image.Image) -> str:
    return f"stagewise; pixels {zlib.crc32(image.tobytes()):08x}"

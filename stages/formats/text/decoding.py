"""A text file of any size in blocks, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stages.console import UserError, listed, note, progress_bar, working_on

BLOCK = 2**19  # characters
COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}
SHOWN_BYTES = 32  # of a value that is no text
SURROGATE = re.compile("[\ud800-\udfff]")
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
# RuntimeError is zipfile's, for a password or a rare method.
DAMAGE = (EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile)


def whole_letters(text: str) -> str:
    """Replace each half of a character, which JSON can spell and UTF-8 cannot."""
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def text_of(data: bytes) -> str:
    """Decode UTF-8. Other bytes, such as those of a UUID or a picture, start in hexadecimal."""
    try:
        return data.decode()
    except UnicodeError:
        return f"0x{data[:SHOWN_BYTES].hex()}"


def plain_name(path: Path) -> Path:
    """Return `a.csv` for `a.csv.gz`, or for a zip file that holds it."""
    if path.is_file() and not path.suffix.lower().startswith(".xl") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return Path(_member(archive, path).lower())
    name = Path(path.name.lower())
    return Path(name.stem) if name.suffix in PACKED_SUFFIXES else name


def text_blocks(path: Path, longest_line: int = 0) -> Iterator[str]:
    """Yield blocks that end with a line, unless that is longer than a block and `longest_line`."""
    working_on(path)
    with (
        path.open("rb") as file,
        progress_bar(path.name, path.stat().st_size // 10**6, "MB") as bar,
    ):
        try:
            stream = _unpacked(file, path)
            encoding = json.detect_encoding(stream.peek(4))
            errors = _latin_fallback(path) if "8" in encoding else "strict"
            text = io.TextIOWrapper(stream, encoding, errors, newline="")
            while block := text.read(BLOCK) + text.readline(max(BLOCK, longest_line)):
                yield block
                bar.update(file.tell() // 10**6 - bar.n if file.seekable() else 0)
        except UnicodeError:
            raise UserError(f"{path}: is not text, or is cut off within a character") from None
        except DAMAGE as error:
            raise UserError(f"{path}: cannot be unpacked ({error})") from None


def _latin_fallback(path: Path) -> str:
    """Register an error handler that reads stray bytes as browsers read Latin-1, and name it."""
    noted = False

    def handle(error: Any) -> tuple[str, int]:
        nonlocal noted
        if not noted:
            near = error.object[max(error.start - 15, 0) : error.end + 15].decode("latin-1")
            note(f"{path}: is not UTF-8, so it is read as Latin-1, as in {near!r}")
        byte, noted = error.object[error.start : error.start + 1], True
        return byte.decode("cp1252", errors="ignore") or byte.decode("latin-1"), error.start + 1

    codecs.register_error(name := ascii(path), handle)
    return name


def _unpacked(file: Any, path: Path) -> Any:
    start = file.peek(8)
    if start.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(file)
        return archive.open(_member(archive, path))
    modules = (module for magic, module in COMPRESSIONS.items() if start.startswith(magic))
    return next((module.open(file) for module in modules), file)


def _member(archive: zipfile.ZipFile, path: Path) -> str:
    names = [it for it in archive.namelist() if it[-1:] != "/" and Path(it).name[:1] != "."]
    if "[Content_Types].xml" in names:
        raise UserError(f"{path}: is an Office file; save it as CSV")
    if len(names) != 1:
        held = listed(names) or "nothing"
        raise UserError(f"{path}: holds {held}; unzip it, and name the file that you mean")
    return names[0]

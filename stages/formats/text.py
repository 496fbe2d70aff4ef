"""A text file of any size as blocks of UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import json
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from stages.console import UserError, listed, note, progress_bar

BLOCK_BYTES = 2**19
COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile)


def _as_latin(error: UnicodeError) -> tuple[str, int]:
    """As browsers read Latin-1: with Windows' quotes and dashes in place of control codes."""
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", errors="ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("latin", _as_latin)


def plain_name(path: Path) -> Path:
    """`a.csv` for `a.csv.gz`, or for a zip file that holds it."""
    if path.is_file() and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return Path(_member(archive, path).lower())
    name = Path(path.name.lower())
    return Path(name.stem) if name.suffix in PACKED_SUFFIXES else name


def text_blocks(path: Path) -> Iterator[bytes]:
    """Each ends with a line if it holds a line's end, and otherwise with a whole character."""
    noted = False
    for block in _blocks(path):
        try:
            block.isascii() or block.decode()
        except UnicodeDecodeError as error:
            if not noted:
                near = block[max(error.start - 15, 0) : error.end + 15].decode(errors="latin")
                note(f"{path}: is not UTF-8, so it is read as Latin-1, as in {near!r}")
            block, noted = block.decode(errors="latin").encode(), True
        yield block


def _blocks(path: Path) -> Iterator[bytes]:
    rest = b""
    for chunk in _chunks(path):
        data = rest + chunk  # no copy, where the last chunk ended with a line
        end = data.rfind(b"\n") + 1
        if not end:  # leave the last character, which may be incomplete
            end = len(data) - 1
            while end > max(len(data) - 4, 0) and data[end] & 0xC0 == 0x80:
                end -= 1
        rest = data[end:]
        yield data[:end]
    yield rest


def _chunks(path: Path) -> Iterator[bytes]:
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        bar = stack.enter_context(progress_bar(path.name, path.stat().st_size // 10**6, "MB"))
        try:
            stream = _unpacked(file, path, stack)
            chunk = stream.read(max(BLOCK_BYTES, 4))
            encoding = json.detect_encoding(chunk)
            decoder = None if "8" in encoding else codecs.getincrementaldecoder(encoding)()
            chunk = chunk.removeprefix(codecs.BOM_UTF8)
            while chunk:
                yield decoder.decode(chunk).encode() if decoder else chunk
                bar.update(file.tell() // 10**6 - bar.n if file.seekable() else 0)
                chunk = stream.read(BLOCK_BYTES) + stream.readline(BLOCK_BYTES)
            if decoder:
                decoder.decode(b"", final=True)
        except UnicodeError:
            raise UserError(f"{path}: is not text, or is cut off within a character") from None
        except (*DAMAGE, RuntimeError) as error:  # zipfile's, for a password or a rare method
            raise UserError(f"{path}: cannot be unpacked ({error})") from None


def _unpacked(file: Any, path: Path, stack: ExitStack) -> IO[bytes]:
    start = file.peek(8)
    if start.startswith(b"PK\x03\x04"):
        archive = stack.enter_context(zipfile.ZipFile(file))
        return stack.enter_context(archive.open(_member(archive, path)))
    for magic, module in COMPRESSIONS.items():
        if start.startswith(magic):
            return stack.enter_context(module.open(file))
    return file


def _member(archive: zipfile.ZipFile, path: Path) -> str:
    names = [
        entry.filename
        for entry in archive.infolist()
        if not entry.is_dir() and not Path(entry.filename).name.startswith(".")
    ]
    if "[Content_Types].xml" in names:
        raise UserError(f"{path}: is an Office file; save it as CSV")
    if len(names) != 1:
        held = listed(names) or "nothing"
        raise UserError(f"{path}: holds {held}; unzip it, and name the file that you mean")
    return names[0]

"""A text file of any size in blocks, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Generator, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from stages.console import Question, UserError, listed, note, progress_bar, working_on
from stages.formats.text.header import PLAIN, Dialect

BLOCK = 2**19  # bytes, and a whole number of UTF-32's characters
UNICODE = "utf_8", "utf_16", "utf_32"
NAME_THE_ENCODING = "convert.encoding: NAME, or --encoding NAME"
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


def text_blocks(path: Path, dialect: Dialect = PLAIN) -> Generator[str, None, None]:
    """Yield the text in blocks. One that holds a line feed ends with one, except the last."""
    rest = ""
    for text in _decoded(path, dialect):
        end = text.rfind("\n") + 1 or len(text)
        if block := rest + text[:end]:
            yield block
        rest = text[end:]
    if rest:
        yield rest


def _decoded(path: Path, dialect: Dialect) -> Iterator[str]:
    """Decode the blocks. ASCII says nothing of the encoding, so the first other block decides."""
    blocks, encoding = _byte_blocks(path), dialect.encoding
    for data in blocks:
        if encoding or not data.isascii():
            break
        yield data.decode("ascii")
    else:
        return
    encoding = encoding or _encoding_of(path, data, dialect.code_page)
    try:
        "".encode(encoding)  # refuses codecs that are not of text, such as hex
        texts = codecs.iterdecode(chain([data], blocks), encoding)
        yield next(texts, "").removeprefix("\ufeff")
        yield from texts
    except LookupError:
        raise UserError(f"{encoding!r} is no encoding of text; give one such as cp1251") from None
    except UnicodeError as error:
        raise Question(
            f"{path}: is not {encoding} throughout ({error}); save it as UTF-8, or name its "
            "encoding",
            {"its encoding, such as cp1252": NAME_THE_ENCODING},
        ) from None


def _encoding_of(path: Path, data: bytes, code_page: str) -> str:
    # With no chunk to weigh, a BOM or the first candidate that fits all the bytes decides. Weighing
    # the letters takes a table with `€5` in UTF-8 for cp1252.
    match = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=[*UNICODE, code_page], preemptive_behaviour=False
    ).best()
    if match is None:
        raise Question(
            f"{path}: is no text in UTF-8, UTF-16 or {code_page}",
            {"its encoding, such as cp932": NAME_THE_ENCODING},
        )
    if match.encoding not in UNICODE:
        near = re.search(r".{0,15}[^\0-\x7f].{0,15}", str(match))
        note(
            f"{path}: is read as {match.encoding}, as in {near and near[0]!r}; for another "
            f"encoding, give {NAME_THE_ENCODING}"
        )
    return match.encoding


def _byte_blocks(path: Path) -> Iterator[bytes]:
    """Yield the unpacked bytes. A block ends on two of ASCII, and so between characters."""
    working_on(path)
    with (
        path.open("rb") as file,
        progress_bar(path.name, path.stat().st_size // 10**6, "MB") as bar,
    ):
        try:
            stream = _unpacked(file, path)
            while block := stream.read(BLOCK):
                parts = [block]
                while not parts[-1][-2:].isascii() and len(parts) < BLOCK:
                    parts.append(stream.read(4))
                yield b"".join(parts)
                bar.update(file.tell() // 10**6 - bar.n if file.seekable() else 0)
        except DAMAGE as error:
            raise UserError(f"{path}: cannot be unpacked ({error})") from None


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

"""What all readers of text share: decoding a file of any size, its header, and broken records."""

import bz2
import codecs
import gzip
import json
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import IO, Annotated, Any

from charset_normalizer import from_bytes
from pydantic import Field

from stagewise.core.console import (
    Question,
    UserError,
    counted,
    listed,
    note,
    progress_bar,
    warn,
    working_on,
)
from stagewise.core.files import atomic_file, writing

LONGEST_RECORD = 16 * 2**20  # characters
HEADER_WITHIN_LINES = 50
CODE_PAGE = "cp1252"  # of Windows in western Europe and the Americas
NO_HEADER = "if the file has no header, set convert.header to false, or to its columns' names"
BLOCK = 2**19  # bytes, and a whole number of UTF-32's characters
MOST_EXTENSIONS = 2**19  # of a block, by four bytes each, in search of a place to end it
UNICODE = "utf_8", "utf_16", "utf_32"
NAME_THE_ENCODING = "convert.encoding: NAME, or --encoding NAME"
COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}
SHOWN_BYTES = 32  # of a value that is no text
SURROGATE = re.compile("[\ud800-\udfff]")
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
# RuntimeError is zipfile's, for a password or a rare method.
DAMAGE = (EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile)


@dataclass(frozen=True)
class Dialect:
    """What a file cannot say of itself."""

    header: bool | Sequence[str] = True  # or none, or the names that it would have
    backslashes: bool = False  # whether they escape quotation marks
    answers: Collection[str] = ()  # columns that a file without a header may lack
    sparse: Collection[str] = ()  # keys that a JSON record may leave out, for a missing value
    encoding: str | None = None  # if the user named it
    code_page: str = CODE_PAGE  # for a file that is not Unicode, if they did not

    def is_header(self, cells: Sequence[str]) -> bool:
        """Tell whether the likeliest line is a header. With names given, it must have most."""
        if isinstance(self.header, bool):
            return self.header
        names = list(self.header)
        if names == [cell.strip() for cell in cells] and names != _numbered_columns(len(names)):
            return True
        words = [name for name in names if not name.isdigit()]
        return likeness(cells, words)[0] > len(self.header) / 2

    def names(self, path: Path, width: int) -> list[str]:
        """Name the columns of a file without a header."""
        if isinstance(self.header, bool):
            return _numbered_columns(width)
        without_answers = [name for name in self.header if name not in self.answers]
        for names in (list(self.header), without_answers):
            if len(names) == width:
                return names
        raise UserError(
            f"{path}: has {counted(width, 'column')} and no header, but convert.header gives "
            f"{len(self.header):,}"
        )


PLAIN = Dialect()

# The parameters of a task from which it makes its dialect.
Header = Annotated[
    bool | list[str],
    Field(
        description="For a file without a header: false numbers its columns from 1, and a list "
        "names them."
    ),
]
Backslashes = Annotated[
    bool, Field(description='Whether \\" stands for a quotation mark in CSV, as Spark writes it.')
]
Encoding = Annotated[
    str | None,
    Field(description="The encoding of a text file that is not Unicode or cp1252, such as cp1251."),
]


def plain_name(path: Path) -> Path:
    """Return `a.csv` for `a.csv.gz`, or for a zip file that holds it."""
    if path.is_file() and not path.suffix.lower().startswith(".xl") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return Path(_only_member(archive, path).lower())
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
            stream = unpacked(file, path)
            while block := stream.read(BLOCK):
                parts = [block]
                while not parts[-1][-2:].isascii() and len(parts) < MOST_EXTENSIONS:
                    parts.append(stream.read(4))
                yield b"".join(parts)
                bar.update(file.tell() // 10**6 - bar.n if file.seekable() else 0)
        except DAMAGE as error:
            raise UserError(f"{path}: cannot be unpacked ({error})") from None


def unpacked(file: Any, path: Path) -> Any:
    """Give a binary stream of what an open file holds, whether it is compressed or not."""
    start = file.peek(8)
    if start.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(file)
        return archive.open(_only_member(archive, path))
    for magic, module in COMPRESSIONS.items():
        if start.startswith(magic):
            return module.open(file)
    return file


def _only_member(archive: zipfile.ZipFile, path: Path) -> str:
    """Name the one file in the archive, apart from hidden ones."""
    files = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in files if not Path(name).name.startswith(".")]
    if "[Content_Types].xml" in names:
        raise UserError(f"{path}: is an Office file; save it as CSV")
    if len(names) != 1:
        held = listed(names) or "nothing"
        raise UserError(f"{path}: holds {held}; unzip it, and name the file that you mean")
    return names[0]


def whole_letters(text: str) -> str:
    """Replace each half of a character, which JSON can spell and UTF-8 cannot."""
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def text_of(data: bytes) -> str:
    """Decode UTF-8. Other bytes, such as those of a UUID or a picture, start in hexadecimal."""
    try:
        return data.decode()
    except UnicodeError:
        return f"0x{data[:SHOWN_BYTES].hex()}"


@dataclass(frozen=True)
class Headed:
    """The rows of a text file or a sheet, under their header."""

    line: int  # of the header, or 0
    separator: str  # if it is a text file
    header: list[str]
    rows: Iterator[tuple[int, list[str], str]]  # each with its first line, its cells and any text
    numeric: Collection[int] = ()  # the places in `header` of the columns that have numbers
    unread: Mapping[int, str] = field(default_factory=dict)  # and why cells have no value


def likeness(cells: Sequence[str], wanted: Collection[str]) -> tuple[int, int]:
    """Score a line as a header: by how many wanted names it has, then by how many at all."""
    names = {letters(cell) for cell in cells} - {""}
    words = [name for name in names if not name.isdigit()]
    return len(names & set(map(letters, wanted))), len(words)


def named_width(header: list[str]) -> int:
    """Count the columns up to the last that has a name."""
    return max((place for place, name in enumerate(header, 1) if name.strip()), default=0)


def miscounted(cells: list[str], header: list[str]) -> str:
    return f"has {counted(len(cells), 'cell')} under {named_width(header)} columns"


def letters(name: str) -> str:
    """Reduce a column's name to what is left without its case, spacing and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFC", name).casefold()))


def _numbered_columns(width: int) -> list[str]:
    return [str(number) for number in range(1, width + 1)]


class BadRecord(Exception):
    """A record that cannot be read. The message says what is wrong, but not where it is."""


@dataclass
class Rejects:
    """Where broken records go: to a stream or, without one, into an error."""

    hint: str = ""  # how to have them set aside
    stream: IO[str] | None = None
    path: Path = Path()  # of that stream
    count: int = 0

    def refuse(self, path: Path, line: int, cause: str, place: str = "line") -> None:
        """Raise for a broken record, unless there is a set-aside file to write it to."""
        if not self.stream:
            raise UserError(f"{path}, {place} {line:,}: {cause}{self.hint and '; '}{self.hint}")

    def add(self, path: Path, line: int, cause: str, text: str, place: str = "line") -> None:
        self.refuse(path, line, cause, place)
        entry = {"file": path.name, "line": line, "cause": cause, "text": text}
        with writing(self.path):
            print(json.dumps(entry), file=self.stream)
        self.count += 1


@contextmanager
def setting_aside(path: Path, shown_as: Path | None = None) -> Iterator[Rejects]:
    """Write the block's broken records to a file, and warn if there are any."""
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8") as stream:
        rejects = Rejects(stream=stream, path=path)
        yield rejects
    if rejects.count:
        warn(f"{counted(rejects.count, 'broken record')} set aside → {shown_as or path}")

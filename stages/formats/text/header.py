"""What names a table's columns: one of its first lines, or the user."""

import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stages.console import UserError, counted

HEADER_WITHIN_LINES = 50
CODE_PAGE = "cp1252"  # of Windows in western Europe and the Americas
NO_HEADER = "if the file has no header, set convert.header to false, or to its columns' names"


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
        if names == [cell.strip() for cell in cells] and names != _numbers(len(names)):
            return True
        words = [name for name in names if not name.isdigit()]
        return likeness(cells, words)[0] > len(self.header) / 2

    def names(self, path: Path, width: int) -> list[str]:
        """Name the columns of a file without a header."""
        if isinstance(self.header, bool):
            return _numbers(width)
        for names in (list(self.header), [it for it in self.header if it not in self.answers]):
            if len(names) == width:
                return names
        raise UserError(
            f"{path}: has {counted(width, 'column')} and no header, but convert.header gives "
            f"{len(self.header):,}"
        )


PLAIN = Dialect()


@dataclass(frozen=True)
class Headed:
    line: int  # of the header, or 0
    separator: str  # if it is a text file
    header: list[str]
    rows: Iterator[tuple[int, list[str], str]]  # each with its first line, its cells and any text
    numeric: Collection[int] = ()  # the places in `header` of the columns that have numbers
    unread: Mapping[int, str] = field(default_factory=dict)  # and why cells have no value


def _numbers(width: int) -> list[str]:
    return [str(number) for number in range(1, width + 1)]


def likeness(cells: Sequence[str], wanted: Collection[str]) -> tuple[int, int]:
    """Score a line as a header: by how many wanted names it has, then by how many at all."""
    names = {letters(cell) for cell in cells} - {""}
    return len(names & set(map(letters, wanted))), sum(not name.isdigit() for name in names)


def named_width(header: list[str]) -> int:
    """Count the columns up to the last that has a name."""
    return max((place for place, name in enumerate(header, 1) if name.strip()), default=0)


def miscounted(cells: list[str], header: list[str]) -> str:
    return f"has {counted(len(cells), 'cell')} under {named_width(header)} columns"


def letters(name: str) -> str:
    """Reduce a column's name to what is left without its case, spacing and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFC", name).casefold()))

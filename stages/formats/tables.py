"""Small CSV tables: written plainly, and read as people and spreadsheets save them."""

import codecs
import csv
import io
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING

from stages.console import UserError
from stages.formats.atomic import atomic_file

if TYPE_CHECKING:
    from _csv import Reader

SEPARATORS = ",;\t| "
HEADER_WITHIN_LINES = 50
# What a spreadsheet would run. Apostrophes count too, so that the escape can be undone.
FORMULA = re.compile(r"(?!-\d+(\.\d*)?(e[-+]\d+)?\Z)'*\s*[-+=@]")


@dataclass(frozen=True)
class Row:
    """The cells of one line, stripped, under their column's name in lower case."""

    where: str
    cells: dict[str, str]

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def number(self, column: str) -> float:
        """A point or a comma is the decimal mark. There are no thousands separators."""
        text = self.text(column)
        try:
            value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(f"{self.where}: {column} is {text!r}, which is not a number")
        return value


def read_table(path: Path, is_header: Callable[[set[str]], bool], expected: str) -> list[Row]:
    """The rows below the first line whose names `is_header` accepts; `expected` describes it."""
    lines = io.StringIO(_decode(path.read_bytes()), newline=None).readlines()
    try:
        for start, line in enumerate(lines[:HEADER_WITHIN_LINES]):
            for separator in SEPARATORS:
                names = [_column_name(cell) for cell in next(_split([line], separator), [])]
                if is_header(set(names)):
                    return _rows(path, lines, start + 1, separator, names)
    except csv.Error as error:
        raise UserError(f"{path}: cannot be read as CSV ({error})") from None
    raise UserError(f"{path}: found no header line with {expected}")


def _rows(path: Path, lines: list[str], start: int, separator: str, names: list[str]) -> list[Row]:
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{path}, line {start}: there are two columns named {name}")
    rows = []
    reader = _split(lines[start:], separator)
    for record in reader:
        cells = [cell.strip() for cell in record]
        if not any(cells) or cells[0].startswith("#") or list(map(_column_name, cells)) == names:
            continue
        where = f"{path}, line {start + reader.line_num}"
        if any(cells[len(names) :]):
            raise UserError(f"{where}: has {len(cells)} cells under {len(names)} columns")
        rows.append(Row(where, dict(zip(names, map(_unescaped, cells), strict=False))))
    return rows


def _split(lines: list[str], separator: str) -> "Reader":
    if separator == " ":  # as numpy.savetxt writes, with the header as a comment
        lines = [line.removeprefix("# ").lstrip() for line in lines]
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _column_name(cell: str) -> str:
    """`# X (m)` is `x`."""
    return re.sub(r"\s*[(\[].*[)\]]$", "", cell.strip().lstrip("# ")).lower()


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def save_table(path: Path | None, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Without a path, to standard output.

    Text that looks like a formula gets an apostrophe, and NaN or infinity a blank.
    """
    with ExitStack() as stack:
        stream: IO[str] = sys.stdout
        if not path and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8")
        if path:
            draft = stack.enter_context(atomic_file(path))
            stream = stack.enter_context(draft.open("w", encoding="utf-8", newline=""))
        plain, quoting = (
            csv.writer(stream, lineterminator="\n", quoting=rule)
            for rule in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
        )
        for row in chain([columns], rows):
            cells = list(map(_cell, row))
            # Before Python 3.13, csv leaves a carriage return bare, where it starts a new row.
            (quoting if "\r" in "".join(cells) else plain).writerow(cells)


def saved_rows(stream: IO[str]) -> Iterator[dict[str, str]]:
    """What `save_table` wrote, by column. A row of the wrong length is a ValueError."""
    rows = (map(_unescaped, row) for row in csv.reader(stream))
    columns = list(next(rows, ()))
    return (dict(zip(columns, row, strict=True)) for row in rows)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.8g}" if math.isfinite(value) else ""
    text = "" if value is None else str(value)
    return f"'{text}" if FORMULA.match(text) else text


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell, 1) else cell

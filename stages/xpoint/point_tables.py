"""Small tables of points, read as people, numpy and spreadsheets save them."""

import csv
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stages.console import UserError
from stages.formats.delimited import HEADER_WITHIN_LINES, text_lines
from stages.formats.tables import unescaped

if TYPE_CHECKING:
    from _csv import Reader

SEPARATORS = ",;\t| "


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
    lines = list(text_lines(path))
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
        rows.append(Row(where, dict(zip(names, map(unescaped, cells), strict=False))))
    return rows


def _split(lines: list[str], separator: str) -> "Reader":
    if separator == " ":  # as numpy.savetxt writes, with the header as a comment
        lines = [line.removeprefix("# ").lstrip() for line in lines]
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _column_name(cell: str) -> str:
    """`# X (m)` is `x`."""
    return re.sub(r"\s*[(\[].*[)\]]$", "", cell.strip().lstrip("# ")).lower()

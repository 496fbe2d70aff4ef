"""Small tables of points, read as people, numpy and spreadsheets save them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stagewise.core.console import UserError
from stagewise.io.delimited import read_delimited
from stagewise.io.tables import unescaped


@dataclass(frozen=True)
class Row:
    """The cells of one line, stripped, under their column's name in lower case."""

    where: str
    cells: dict[str, str]

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def number(self, column: str) -> float:
        """Read a number with a decimal point or comma, and no thousands separators."""
        text = self.text(column)
        try:
            value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(f"{self.where}: {column} is {text!r}, which is not a number")
        return value


def read_table(path: Path) -> Iterator[Row]:
    """Read the rows below the first line that names the columns of a position."""
    table = read_delimited(path, lambda cells: (_has_position(cells),), like_numpy=True)
    if not _has_position(table.header):
        raise UserError(f"{path}: found no header line with the columns i and j, or x and y")
    names = list(map(_column_name, table.header))
    for name in (name for name in names if name and names.count(name) > 1):
        raise UserError(f"{path}, line {table.line}: there are two columns named {name}")
    for line, cells, _ in table.rows:
        if "".join(cells).strip() and list(map(_column_name, cells)) != names:
            texts = (unescaped(cell.strip()) for cell in cells)
            yield Row(f"{path}, line {line}", dict(zip(names, texts, strict=False)))


def _has_position(header: list[str]) -> bool:
    names = set(map(_column_name, header))
    return names >= {"i", "j"} or names >= {"x", "y"}


def _column_name(cell: str) -> str:
    """Reduce a header such as `# X (m)` to `x`."""
    return re.sub(r"\s*[(\[].*[)\]]$", "", cell.strip().lstrip("# ")).lower()

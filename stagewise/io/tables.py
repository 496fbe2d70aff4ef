"""The CSV tables that stagewise writes, and reading them back."""

import csv
import io
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO

from stagewise.core.files import atomic_file

# What a spreadsheet would run. Apostrophes count too, so that the escape can be undone.
FORMULA = re.compile(r"'*\s*[-+=@]")
# A number as people write one, or a dash that stands for none.
NUMBER = re.compile(
    r"[-+][$€£¥₹]?(\d[\d.,]*([ '\u2019\xa0\u202f]\d{3}[\d.,]*)*|[.,]\d+)(e[-+]?\d+)?( ?[%$€£¥₹])?"
    r"|[-+]inf(inity)?|--?",
    re.IGNORECASE | re.ASCII,
)


def save_table(path: Path | None, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV table to `path`, or without one to standard output."""
    if path:
        with atomic_file(path) as draft, draft.open("w", encoding="utf-8", newline="") as stream:
            write_table(stream, columns, rows)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    write_table(sys.stdout, columns, rows)


def write_table(stream: IO[str], columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write CSV. Text that looks like a formula gets an apostrophe, and NaN or infinity a blank."""
    plain = csv.writer(stream, lineterminator="\n")
    quoting = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in chain([columns], rows):
        cells = list(map(_cell, row))
        # Before Python 3.13, csv leaves a carriage return bare, where it starts a new row.
        writer = quoting if "\r" in "".join(cells) else plain
        writer.writerow(cells)


def saved_rows(stream: IO[str]) -> Iterator[dict[str, str]]:
    """Read what `save_table` wrote, by column. A row of the wrong length is a ValueError."""
    rows = (map(unescaped, row) for row in csv.reader(stream))
    columns = list(next(rows, ()))
    return (dict(zip(columns, row, strict=True)) for row in rows)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.8g}" if math.isfinite(value) else ""
    text = "" if value is None else str(value)
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text.strip(" ")) else text


def unescaped(cell: str) -> str:
    """Take off the apostrophe that `write_table` put before a formula."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell, 1) else cell

"""The CSV tables that stagewise writes, and reading them back."""

import csv
import io
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO

from stages.formats.files.atomic import atomic_file

# What a spreadsheet would run. Apostrophes count too, so that the escape can be undone.
FORMULA = re.compile(r"(?!-\d+(\.\d*)?(e[-+]\d+)?\Z)'*\s*[-+=@]")


def save_table(path: Path | None, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV table to `path`, or without one to standard output.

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
    """Read what `save_table` wrote, by column. A row of the wrong length is a ValueError."""
    rows = (map(unescaped, row) for row in csv.reader(stream))
    columns = list(next(rows, ()))
    return (dict(zip(columns, row, strict=True)) for row in rows)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.8g}" if math.isfinite(value) else ""
    text = "" if value is None else str(value)
    return f"'{text}" if FORMULA.match(text) else text


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell, 1) else cell

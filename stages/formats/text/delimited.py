"""The one reader of delimited text, such as CSV and TSV, for files and cells of any size."""

import csv
import io
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from stages.console import UserError
from stages.formats.text.broken import LONGEST_RECORD, Rejects
from stages.formats.text.decoding import text_blocks

SUFFIXES = (".csv", ".tsv", ".tab")
SEPARATORS = "\t,;|"
HEADER_WITHIN_LINES = 50
BAD_QUOTES = "a quotation mark is not closed, or not doubled within a cell"


@dataclass(frozen=True)
class Delimited:
    line: int  # of the header
    separator: str
    header: list[str]
    rows: Iterator[tuple[int, list[str], str]]  # each with its first line, its cells and its text


def read_delimited(
    path: Path,
    likeness: Callable[[list[str]], Any],
    rejects: Rejects | None = None,
    like_numpy: bool = False,
) -> Delimited:
    """Take as the header the first line and separator whose cells have the highest `likeness`.

    Repeats of the header are left out. A row with unsound quotes or with too many cells goes to
    `rejects`. With `like_numpy`, spaces may separate cells, and `#` marks a comment or the header.
    """
    lines, rejects = _lines(path), rejects or Rejects()
    first = list(islice(lines, HEADER_WITHIN_LINES))
    if not "".join(first).strip() or "\0" in first[0]:
        raise UserError(f"{path}: is empty, or is not text")
    bare = (text.strip("\r\n").lstrip("# " * like_numpy) for text in first)
    candidates = (
        (number, mark, cells)
        for number, text in enumerate(bare, 1)
        for mark in SEPARATORS + " " * like_numpy
        for cells in csv.reader([text], delimiter=mark, skipinitialspace=True)
    )
    line, separator, header = max(candidates, key=lambda it: likeness(it[2]))
    rest: Iterator[str] = chain(first[line:], lines)
    if like_numpy:  # typed tables have their columns lined up, also after a closing quotation mark
        rest = (re.sub(r'(?<=[^"])" +(?=[\t,;|]|\s*$)', '"', text) for text in rest)

    def rows(line: int) -> Iterator[tuple[int, list[str], str]]:
        for cells, taken in _split_rows(rest, separator, named_width(header)):
            start, line, text = line + 1, line + len(taken), "".join(taken)
            if cells == header or (like_numpy and text.lstrip(' "').startswith("#")):
                continue
            if cells is None:
                rejects.add(path, start, BAD_QUOTES, text)
            elif "".join(cells[len(header) :]).strip():
                remedy = f"a cell that holds {separator!r} needs quotation marks"
                rejects.add(path, start, f"{miscounted(cells, header)}; {remedy}", text)
            else:
                yield start, cells, text

    return Delimited(line, separator, header, rows(line))


def named_width(header: list[str]) -> int:
    """Count the columns up to the last that has a name."""
    return max((place for place, name in enumerate(header, 1) if name.strip()), default=0)


def miscounted(cells: list[str], header: list[str]) -> str:
    return f"has {len(cells)} cells under {named_width(header)} columns"


def letters(name: str) -> str:
    """Reduce a column's name to what is left without its case, spacing and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFC", name).casefold()))


def _lines(path: Path) -> Iterator[str]:
    csv.field_size_limit(LONGEST_RECORD)
    for block in text_blocks(path, LONGEST_RECORD + 1):
        lines = io.StringIO(block, newline="").readlines()
        if len(lines[-1]) > LONGEST_RECORD:
            raise UserError(f"{path}: a line is longer than the limit of {LONGEST_RECORD >> 20} MB")
        yield from lines


def _split_rows(
    lines: Iterator[str], separator: str, width: int
) -> Iterator[tuple[list[str] | None, list[str]]]:
    """Yield each row's cells, or None if it is broken, and its lines."""
    again: deque[str] = deque()
    taken: list[str] = []

    def take() -> str | None:
        if line := again.popleft() if again else next(lines, None):
            taken.append(line)
        return line

    def is_plain_row(line: str) -> bool:
        return separator == "\t" and line.count("\t") + 1 >= width

    while True:
        taken.clear()
        reader = csv.reader(
            iter(take, None), delimiter=separator, strict=True, skipinitialspace=True
        )
        try:
            cells: list[str] | None = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = None
        # Much TSV has no quoting. Its quotation marks are only text, and must join no rows.
        if cells is None or (len(taken) > 1 and all(map(is_plain_row, filter(str.strip, taken)))):
            again.extendleft(reversed(taken[1:]))
            cells = taken[0].rstrip("\r\n").split("\t") if is_plain_row(taken[0]) else None
            del taken[1:]
        yield cells, taken

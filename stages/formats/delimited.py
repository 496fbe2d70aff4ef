"""The rows of a CSV or TSV file of any size, whose cells are long texts."""

import csv
import io
import unicodedata
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from stages.console import UserError, listed
from stages.formats.broken import LONGEST_RECORD, BadRecord, Rejects
from stages.formats.text import text_blocks

T = TypeVar("T")
SUFFIXES = (".csv", ".tsv", ".tab")
SEPARATORS = "\t,;|"
HEADER_WITHIN_LINES = 50
BAD_QUOTES = "a quotation mark is not closed, or not doubled within a cell"


def read_rows(
    path: Path, names: Collection[str], convert: Callable[[dict[str, str]], T], rejects: Rejects
) -> Iterator[T]:
    """Below the line that has the most of `names`, which it may case or space otherwise."""
    lines = text_lines(path)
    first = list(islice(lines, HEADER_WITHIN_LINES))
    line, separator, header = _header(path, first, names)
    columns = _columns(header, names)
    for name in {name for name in names if columns.count(name) > 1}:
        raise UserError(f"{path}, line {line}: there are two columns named {name}")
    needed = max(place for place, name in enumerate(columns, 1) if name)
    for cells, taken in split_rows(chain(first[line:], lines), separator, needed):
        start, line = line + 1, line + len(taken)
        try:
            if cells is None:
                raise BadRecord(BAD_QUOTES)
            if not "".join(cells).strip() or cells == header:
                continue
            if len(cells) < needed or "".join(cells[len(columns) :]).strip():
                raise BadRecord(f"has {len(cells)} cells under {needed} columns")
            converted = convert({n: cell for n, cell in zip(columns, cells, strict=False) if n})
        except BadRecord as error:
            rejects.add(path, start, str(error), "".join(taken))
        else:
            yield converted


def text_lines(path: Path) -> Iterator[str]:
    csv.field_size_limit(LONGEST_RECORD)  # for whoever splits them
    rest = ""
    for block in text_blocks(path):
        lines = io.StringIO(rest + block.decode(), newline="").readlines()
        rest = lines.pop() if lines and not lines[-1].endswith("\n") else ""
        if len(rest) > LONGEST_RECORD:
            raise UserError(f"{path}: a line is longer than the limit of {LONGEST_RECORD >> 20} MB")
        yield from lines
    yield from filter(None, [rest])


def header_candidates(lines: list[str]) -> list[tuple[int, str, list[str]]]:
    """Each line as each separator splits it: its number, the separator and its cells."""
    return [
        (number, mark, cells)
        for number, line in enumerate(lines, 1)
        for mark in SEPARATORS
        for cells in csv.reader([line.strip("\r\n")], delimiter=mark, skipinitialspace=True)
    ]


def _header(path: Path, lines: list[str], names: Collection[str]) -> tuple[int, str, list[str]]:
    if not (splits := header_candidates(lines)):
        raise UserError(f"{path}: is empty")
    best = max(splits, key=lambda split: len({*_columns(split[2], names)} & {*names}))
    if not {*_columns(best[2], names)} & {*names}:
        held = max((cells for *_, cells in splits[: len(SEPARATORS)]), key=len)
        raise UserError(
            f"{path}: has none of the columns {listed(names, 8)}; its first line has "
            f"{listed((cell[:30] for cell in held), 8)}"
        )
    return best


def letters(name: str) -> str:
    """A column's name without its case, spacing and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFC", name).casefold()))


def _columns(header: list[str], names: Collection[str]) -> list[str]:
    spelled = {letters(name): name for name in names}
    return [spelled.get(letters(cell), cell.strip()) for cell in header]


def split_rows(
    lines: Iterator[str], separator: str, width: int
) -> Iterator[tuple[list[str] | None, list[str]]]:
    """Each row's cells, or None if it is broken, and its lines."""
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

"""The one reader of delimited text, such as CSV and TSV, for files and cells of any size."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from stagewise.core.console import UserError, note, warn
from stagewise.io.text import (
    HEADER_WITHIN_LINES,
    LONGEST_RECORD,
    PLAIN,
    Dialect,
    Headed,
    Rejects,
    miscounted,
    named_width,
    text_blocks,
)

SUFFIXES = (".csv", ".tsv", ".tab")
SEPARATORS = "\t,;|"
BAD_QUOTES = "a quotation mark is not closed, or not doubled within a cell"
BACKSLASHES = 'if \\" stands for a quotation mark, set convert.backslashes, or give --backslashes'
ESCAPED_QUOTE = re.compile(r'\\"(?!["\t,;|\r\n]|\Z)')
STRAY_RETURN = re.compile(r"\r(?=[^\r\n])")
HIDDEN_RETURN = "\udc0d"  # from csv, which refuses one outside quotes; no decoded text has this

Likeness = Callable[[list[str]], tuple[int, ...]]  # of a line to the header; (0, …) for none


def read_delimited(
    path: Path,
    likeness: Likeness,
    rejects: Rejects | None = None,
    dialect: Dialect = PLAIN,
    like_numpy: bool = False,
) -> Headed:
    """Take as the header the first line and separator whose cells have the highest `likeness`.

    Repeats of the header are left out. A row with unsound quotes or with too many cells goes to
    `rejects`. With `like_numpy`, spaces may separate cells, and `#` marks a comment or the header.
    """
    lines, rejects = _lines(path, dialect), rejects or Rejects()
    first = list(islice(lines, HEADER_WITHIN_LINES))
    if not "".join(first).strip() or "\0" in first[0]:
        raise UserError(f"{path}: is empty, or is no text, or is UTF-16 without a BOM")
    line, separator, own = _likeliest(first, likeness, like_numpy)
    if not dialect.is_header(own):
        line, (separator, width) = 0, _steadiest(first, dialect)
        own = dialect.names(path, width)
    header = own
    if line and not like_numpy and _has_row_names(first[line - 1 :], separator, own, dialect):
        note(f"{path}: its rows have a cell more than its header, so the first names the row")
        header = ["", *own]
    rest: Iterator[str] = _parted(chain(first[line:], lines), separator, named_width(header))
    if like_numpy:  # typed tables have their columns lined up, also after a closing quotation mark
        rest = (re.sub(r'(?<=[^"])" +(?=[\t,;|]|\s*$)', '"', text) for text in rest)
    repeat = [name.strip() for name in own] if dialect.is_header(own) else None

    def rows(line: int) -> Iterator[tuple[int, list[str], str]]:
        may_escape = not (dialect.backslashes or like_numpy)
        for cells, taken in _split_rows(rest, separator, named_width(header), dialect):
            start, line, text = line + 1, line + len(taken), "".join(taken)
            if (cells and repeat and _repeats(cells, repeat)) or (
                like_numpy and text.lstrip(' "').startswith("#")
            ):
                continue
            hint = BACKSLASHES if may_escape and '\\"' in text else ""
            if cells is None:
                rejects.add(path, start, f"{BAD_QUOTES}{hint and '; '}{hint}", text)
            elif "".join(cells[len(header) :]).strip():
                remedy = hint or f"a cell that holds {separator!r} needs quotation marks"
                rejects.add(path, start, f"{miscounted(cells, header)}; {remedy}", text)
            else:
                if hint and ESCAPED_QUOTE.search(text):
                    warn(f"{path}, line {start:,}: its backslashes are kept as text; {hint}")
                    may_escape = False
                yield start, cells, text

    return Headed(line, separator, header, rows(line))


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Tell whether a row is the header again, as where files were joined, each with its BOM."""
    if cells[0].strip('\ufeff" ') != header[0]:
        return False
    return [cell.strip() for cell in cells[1:]] == header[1:]


def _likeliest(
    first: list[str], likeness: Likeness, like_numpy: bool
) -> tuple[int, str, list[str]]:
    """Find the header's line, separator and cells. Spaces separate only where nothing else does."""

    def best(marks: str) -> tuple[int, str, list[str]]:
        bare = (text.strip("\r\n").replace("\r", " ").lstrip("# " * like_numpy) for text in first)
        candidates = (
            (number, mark, cells)
            for number, text in enumerate(bare, 1)
            for mark in marks
            for cells in csv.reader([text], delimiter=mark, skipinitialspace=True)
        )
        return max(candidates, key=lambda it: likeness(it[2]))

    usual = best(SEPARATORS + " " * like_numpy)
    if likeness(usual[2])[0]:
        return usual
    line, _, cells = spaced = best(" ")
    widths = {len(row) - len(cells) for row in _sample(first[line:], " ", PLAIN)}
    is_plain = likeness(cells)[0] and not set(first[line - 1]) & set(SEPARATORS)
    return spaced if is_plain and widths in ({0}, {1}) else usual


def _steadiest(first: list[str], dialect: Dialect) -> tuple[str, int]:
    """Find the separator that gives most lines one width, and that width."""
    named = () if isinstance(dialect.header, bool) else dialect.header
    fitting = len(named), len(named) - len(dialect.answers)
    found = Counter((mark, len(row)) for mark in "\t;,| " for row in _sample(first, mark, dialect))
    return max(found, key=lambda it: (it[1] > 1, found[it], it[1] in fitting), default=(",", 1))


def _has_row_names(lines: list[str], separator: str, header: list[str], dialect: Dialect) -> bool:
    """Tell whether each row starts with a name that the header has no cell for, as R writes.

    The `lines` start with the header.
    """
    rows = _sample(lines[1:], separator, dialect, len(header) + 1)
    if len(rows) < 2 or any(len(row) != len(header) + 1 for row in rows):
        return False
    # A decimal comma without quotation marks gives each row another cell too.
    bare = separator == "," and '"' not in lines[0][0] + lines[1][0] and "." not in "".join(lines)
    if bare and all(re.search(r"\d,\d", ",".join(row[1:])) for row in rows):
        return False
    return len({row[0] for row in rows}) == len(rows) and any(row[-1].strip() for row in rows)


def _sample(
    lines: Iterable[str], separator: str, dialect: Dialect, width: int = 3
) -> list[list[str]]:
    """Split the sound rows among a few lines."""
    spaced = (text.strip(" \r\n") + "\n" if separator == " " else text for text in lines)
    rows = (cells for cells, _ in _split_rows(spaced, separator, width, dialect))
    return [cells for cells in rows if cells and "".join(cells).strip()]


def _lines(path: Path, dialect: Dialect) -> Iterator[str]:
    """Yield the lines. A carriage return alone ends a line only if one ends the first."""
    csv.field_size_limit(LONGEST_RECORD)
    rest, newline = "", None
    for block in text_blocks(path, dialect):
        if newline is None and (end := re.search(r"\r*\n|\r", block)):
            newline = "" if end[0] == "\r" else "\n"
        *lines, rest = io.StringIO(rest + block, newline=newline or "").readlines()
        if len(rest) > LONGEST_RECORD:
            raise UserError(f"{path}: a line is longer than the limit of {LONGEST_RECORD >> 20} MB")
        yield from lines
    if rest:
        yield rest


def _parted(lines: Iterable[str], separator: str, width: int) -> Iterator[str]:
    """Part a line at carriage returns where whole rows lie between them, as in joined files."""
    for line in lines:
        if line.find("\r", 0, -2) >= 0 and width > 1:
            rows = io.StringIO(line.rstrip("\r\n") + "\n", newline="").readlines()
            if len(rows) > 1 and all(row.count(separator) + 1 >= width for row in rows):
                yield from rows
                continue
        yield line


def _split_rows(
    lines: Iterator[str], separator: str, width: int, dialect: Dialect
) -> Iterator[tuple[list[str] | None, list[str]]]:
    """Yield each row's cells, or None if it is broken, and its lines."""
    again: deque[str] = deque()
    taken: list[str] = []
    escape = re.compile(rf'(\\[\\"\r\n{separator}])|(\\)')
    padded_quote = re.compile(rf'(^|[{separator}]) +"')
    style: Any = {"strict": True, "delimiter": separator}
    style["escapechar"] = "\\" if dialect.backslashes else None

    def take() -> str | None:
        if line := again.popleft() if again else next(lines, None):
            taken.append(line)
        return line

    def for_csv(line: str) -> str:
        # csv would drop every backslash, even that of C:\temp or of \N for a missing value.
        line = escape.sub(r"\1\2\2", line) if dialect.backslashes else line
        return STRAY_RETURN.sub(HIDDEN_RETURN, line) if "\r" in line else line

    def is_plain_row(line: str) -> bool:
        return separator == "\t" and line.count("\t") + 1 >= width

    while True:
        taken.clear()
        if not (line := take()):
            return
        if not ('"' in line or dialect.backslashes or separator == " "):
            yield line.rstrip("\r\n").split(separator), taken
            continue
        is_padded = separator == " " or (' "' in line and bool(padded_quote.search(line)))
        row = map(for_csv, chain([line], iter(take, None)))
        try:
            cells: list[str] | None = next(csv.reader(row, skipinitialspace=is_padded, **style))
        except csv.Error:
            cells = None
        # Much TSV has no quoting. Its quotation marks are only text, and must join no rows.
        if cells is None or (len(taken) > 1 and all(map(is_plain_row, filter(str.strip, taken)))):
            again.extendleft(reversed(taken[1:]))
            cells = taken[0].rstrip("\r\n").split("\t") if is_plain_row(taken[0]) else None
            del taken[1:]
        elif any(map(STRAY_RETURN.search, taken)):
            cells = [cell.replace(HIDDEN_RETURN, "\r") for cell in cells]
        yield cells, taken

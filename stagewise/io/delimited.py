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
SPACES_AFTER_QUOTE = re.compile(r'(?<=[^"])" +(?=[\t,;|]|\s*$)')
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
    lines = _lines(path, dialect)
    first = list(islice(lines, HEADER_WITHIN_LINES))
    if not "".join(first).strip() or "\0" in first[0]:
        raise UserError(f"{path}: is empty, or is no text, or is UTF-16 without a BOM")
    header_line, separator, names = _likeliest_header(first, likeness, like_numpy)
    if not dialect.is_header(names):
        header_line = 0
        separator, width = _steadiest_separator(first, dialect)
        names = dialect.names(path, width)

    header = names
    may_have_row_names = header_line and not like_numpy
    if may_have_row_names and _has_row_names(first[header_line - 1 :], separator, names, dialect):
        note(f"{path}: its rows have a cell more than its header, so the first names the row")
        header = ["", *names]
    body = _split_at_returns(chain(first[header_line:], lines), separator, named_width(header))
    if like_numpy:  # typed tables have their columns lined up, also after a closing quotation mark
        body = (SPACES_AFTER_QUOTE.sub('"', text) for text in body)
    repeatable = [name.strip() for name in names] if dialect.is_header(names) else None

    def rows(rejects: Rejects) -> Iterator[tuple[int, list[str], str]]:
        may_escape = not (dialect.backslashes or like_numpy)
        next_line = header_line + 1
        for cells, row_lines in _split_rows(body, separator, named_width(header), dialect):
            line, text = next_line, "".join(row_lines)
            next_line += len(row_lines)
            if cells and repeatable and _repeats(cells, repeatable):
                continue
            if like_numpy and text.lstrip(' "').startswith("#"):
                continue
            hint = BACKSLASHES if may_escape and '\\"' in text else ""
            if cells is None:
                rejects.add(path, line, f"{BAD_QUOTES}; {hint}" if hint else BAD_QUOTES, text)
            elif "".join(cells[len(header) :]).strip():
                remedy = hint or f"a cell that holds {separator!r} needs quotation marks"
                rejects.add(path, line, f"{miscounted(cells, header)}; {remedy}", text)
            else:
                if hint and ESCAPED_QUOTE.search(text):
                    warn(f"{path}, line {line:,}: its backslashes are kept as text; {hint}")
                    may_escape = False
                yield line, cells, text

    return Headed(header_line, separator, header, rows(rejects or Rejects()))


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Tell whether a row is the header again, as where files were joined, each with its BOM."""
    if cells[0].strip('\ufeff" ') != header[0]:
        return False
    return [cell.strip() for cell in cells[1:]] == header[1:]


def _likeliest_header(
    first: list[str], likeness: Likeness, like_numpy: bool
) -> tuple[int, str, list[str]]:
    """Find the header's line, separator and cells. Spaces separate only where nothing else does."""

    def best(marks: str) -> tuple[int, str, list[str]]:
        candidates = []
        for number, text in enumerate(first, 1):
            bare = text.strip("\r\n").replace("\r", " ")
            if like_numpy:
                bare = bare.lstrip("# ")
            for mark in marks:
                for cells in csv.reader([bare], delimiter=mark, skipinitialspace=True):
                    candidates.append((number, mark, cells))
        return max(candidates, key=lambda candidate: likeness(candidate[2]))

    usual = best(SEPARATORS + " " if like_numpy else SEPARATORS)
    if likeness(usual[2])[0]:
        return usual
    line, _, cells = best(" ")
    surplus = {len(row) - len(cells) for row in _sample(first[line:], " ", PLAIN)}  # 1: row names
    has_separator = any(mark in first[line - 1] for mark in SEPARATORS)
    if likeness(cells)[0] and not has_separator and surplus in ({0}, {1}):
        return line, " ", cells
    return usual


def _steadiest_separator(first: list[str], dialect: Dialect) -> tuple[str, int]:
    """Find the separator that gives most lines one width, and that width."""
    named = () if isinstance(dialect.header, bool) else dialect.header
    fitting = len(named), len(named) - len(dialect.answers)
    rows: Counter[tuple[str, int]] = Counter()  # by the separator and the width
    for mark in "\t;,| ":
        rows.update((mark, len(row)) for row in _sample(first, mark, dialect))

    def rank(choice: tuple[str, int]) -> tuple[bool, int, bool]:
        _, width = choice
        return width > 1, rows[choice], width in fitting

    return max(rows, key=rank, default=(",", 1))


def _has_row_names(lines: list[str], separator: str, header: list[str], dialect: Dialect) -> bool:
    """Tell whether each row starts with a name that the header has no cell for, as R writes.

    The `lines` start with the header.
    """
    rows = _sample(lines[1:], separator, dialect, len(header) + 1)
    if len(rows) < 2 or any(len(row) != len(header) + 1 for row in rows):
        return False
    # A decimal comma without quotation marks gives each row another cell too.
    is_quoted = lines[0].startswith('"') or lines[1].startswith('"')
    may_be_decimal = separator == "," and not is_quoted and "." not in "".join(lines)
    if may_be_decimal and all(re.search(r"\d,\d", ",".join(row[1:])) for row in rows):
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


def _split_at_returns(lines: Iterable[str], separator: str, width: int) -> Iterator[str]:
    """Split a line at carriage returns where whole rows lie between them, as in joined files."""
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
    again: deque[str] = deque()  # lines that a broken row had swallowed
    taken: list[str] = []  # the lines of this row
    escape = re.compile(rf'(\\[\\"\r\n{separator}])|(\\)')
    padded_quote = re.compile(rf'(^|[{separator}]) +"')
    escape_character = "\\" if dialect.backslashes else None
    style: Any = {"strict": True, "delimiter": separator, "escapechar": escape_character}

    def take() -> str | None:
        line = again.popleft() if again else next(lines, None)
        if line:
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

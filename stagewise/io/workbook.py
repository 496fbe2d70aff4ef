"""The table in an xlsx file: its sheet, its header and its rows."""

import re
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any
from warnings import catch_warnings

from openpyxl import load_workbook
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from stagewise.core.console import UserError, explaining, listed, note, working_on
from stagewise.core.memory import require_memory
from stagewise.io.text import HEADER_WITHIN_LINES, Dialect, Headed, letters, likeness

Row = dict[int, str]  # by column, from 1
Range = tuple[int, int, int, int]  # the first column and row, and the last

NO_VALUE = "formulas with no stored values"
WORKBOOK_PART = "xl/workbook.xml"
ERRORS = "errors such as #N/A"
LONGEST_GAP = 100  # of blank rows or columns, within a table
MOST_BLANKS, BLANKS_PER_CELL = 2_000_000, 1000  # a sheet may exceed one of these


class Sheet(WorkSheetParser):  # type: ignore[misc]
    """One reading of a sheet, which notes what each column holds."""

    def __init__(self, sheet: Any, computed: bool = True) -> None:
        book = sheet.parent
        formats = book.epoch, book._date_formats, book._timedelta_formats
        super().__init__(sheet._get_source(), sheet._shared_strings, True, *formats)
        self.size = book._archive.getinfo(sheet._worksheet_path).file_size
        self.computed = computed  # whether the formulas' stored values are to be believed
        self._archive = book._archive
        self.numeric: set[int] = set()
        self.unread: dict[int, dict[str, int]] = {}  # by column and cause, the first such row
        self.results: set[object] = set()  # of the first formulas

    def rows(self) -> Iterator[tuple[int, Row]]:
        with self.source:
            for number, cells in self.parse():
                if row := {column: text for column, text in cells if text}:
                    yield number, row

    def merged(self) -> list[Range]:
        """List the merged ranges, which come after the rows."""
        ranges = getattr(self.merged_cells, "mergeCell", ())
        return [range_boundaries(cells.ref) for cells in ranges]

    def has_placeholders(self) -> bool:
        """Tell whether each formula that was read holds the 0 that XlsxWriter leaves in it."""
        if self.results != {0} or WORKBOOK_PART not in self._archive.namelist():
            return False
        return b'fullCalcOnLoad="1"' in self._archive.read(WORKBOOK_PART)

    def parse_cell(self, element: Any) -> tuple[int, str]:
        cell = super().parse_cell(element)
        column, value, kind = cell["column"], cell["value"], cell["data_type"]
        formula = element.find(FORMULA_TAG)
        if formula is not None and len(self.results) < 2:
            self.results.add(value)
        is_empty = formula is not None and (not self.computed or (value is None and kind == "n"))
        if is_empty and _sums_up(formula.text or "", column):
            return column, ""
        if kind == "e" or is_empty:
            causes = self.unread.setdefault(column, {})
            causes.setdefault(ERRORS if kind == "e" else NO_VALUE, cell["row"])
            return column, ""
        if kind == "n" and value is not None:
            self.numeric.add(column)
            value = int(value) if value % 1 == 0 else value
        if isinstance(value, timedelta):
            value = str(value).replace(", ", " +" if value.days < 0 else " ")
        return column, "" if value is None else str(value)


def _sums_up(formula: str, column: int) -> bool:
    """Tell whether a formula is over a range of its own column, as in a row of totals."""
    cell = rf"\$?{get_column_letter(column)}\$?\d+"
    return bool(re.search(rf"\b{cell}:{cell}", formula))


@contextmanager
def open_sheets(path: Path) -> Iterator[dict[str, Any]]:
    """Give the sheets by name, for `Sheet` to read within the block."""
    working_on(path)
    # openpyxl passes on whatever zipfile and its XML parser raise, and warns of styles.
    with (
        path.open("rb") as stream,
        explaining(path, "cannot be read as xlsx", Exception),
        catch_warnings(action="ignore"),
    ):
        parts = zipfile.ZipFile(stream).infolist()
        shared = sum(part.file_size for part in parts if part.filename.count("/") == 1)
        require_memory(path, "its text", 2 * shared)
        with closing(
            load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        ) as book:
            yield {sheet.title: sheet for sheet in book.worksheets}


def read_workbook(
    path: Path, wanted: Collection[str], dialect: Dialect, name: str | None, complete: bool
) -> Headed:
    """Read the sheet of that name, or else the first whose header has most `wanted` names.

    With `complete`, the wanted columns are all that will be used, and none may lack its values.
    """
    with open_sheets(path) as sheets:
        name, header_row = _find_header(path, sheets, name, wanted)
        sheet = Sheet(sheets[name])
        require_memory(path, f"the sheet {name!r}", sheet.size)
        rows = dict(sheet.rows())
        merged = sheet.merged()
        if sheet.has_placeholders():
            sheet = Sheet(sheets[name], computed=False)
            rows = dict(sheet.rows())
    if not dialect.is_header(list(rows[header_row].values())):
        header_row = 0
    titles = rows.get(header_row, {})
    rows = {number: row for number, row in rows.items() if number > header_row}

    used = set(titles).union(sheet.unread, *rows.values())
    numbers = _with_gaps(rows, header_row or min(rows) - 1)
    columns = _with_gaps(used, 0)
    if not header_row and not isinstance(dialect.header, bool):  # the names may follow a margin
        margin = min(len(columns) - len(dialect.header), columns.index(min(used)))
        columns = columns[max(margin, 0) :]
    filled = sum(map(len, rows.values()))
    if len(numbers) * len(columns) > max(MOST_BLANKS, BLANKS_PER_CELL * filled):
        raise UserError(
            f"{path}: the {filled:,} cells of {name!r} are strewn over {len(numbers):,} rows and "
            f"{len(columns):,} columns; copy the table alone to a new sheet"
        )
    for cells in merged:
        _fill_merged(rows, cells, numbers, columns)

    header = _cells_at(titles, columns) if header_row else dialect.names(path, len(columns))
    for column, title in zip(columns, header, strict=True):
        first_row = sheet.unread.get(column, {}).get(NO_VALUE, 0)
        if first_row <= header_row:
            continue
        # A column without any value is left out of training, which says why.
        has_values = any(column in row for row in rows.values())
        if _is_wanted(title, wanted) if complete else has_values:
            raise UserError(
                f"{path}: {title or column} has {NO_VALUE}, from row {first_row:,}; open it in a "
                "spreadsheet program, and save it"
            )
    unread = [max(sheet.unread.get(column, [""])) for column in columns]
    return Headed(
        line=header_row,
        separator="",
        header=header,
        rows=((number, _cells_at(rows.get(number, {}), columns), "") for number in numbers),
        numeric={place for place, column in enumerate(columns) if column in sheet.numeric},
        unread={place: cause for place, cause in enumerate(unread) if cause},
    )


def _find_header(
    path: Path, sheets: dict[str, Any], name: str | None, wanted: Collection[str]
) -> tuple[str, int]:
    """Choose the sheet, unless it is named, and the row that is most like a header."""
    if name and name not in sheets:
        raise UserError(f"{path}: has no sheet {name!r}, only {listed(sheets, 8)}")
    best_rows, ranks = {}, {}
    for title in [name] if name else sheets:
        top = islice(Sheet(sheets[title]).rows(), HEADER_WITHIN_LINES)
        scores = {number: likeness(list(row.values()), wanted) for number, row in top}
        if scores:
            best_rows[title] = max(scores, key=lambda number: scores[number])
            wanted_names, all_names = scores[best_rows[title]]
            ranks[title] = wanted_names, all_names > 1
    if not ranks:
        raise UserError(f"{path}: is empty")
    chosen = max(ranks, key=lambda title: ranks[title])
    if len(ranks) > 1:
        note(f"{path}: the sheet {chosen!r} is read, and no other")
    return chosen, best_rows[chosen]


def _cells_at(row: Row, columns: list[int]) -> list[str]:
    return [row.get(column, "") for column in columns]


def _with_gaps(used: Iterable[int], before: int) -> list[int]:
    """List the used rows or columns with the blank ones between, but not those up to a stray."""
    places: list[int] = []
    for place in sorted(used):
        start = before + 1 if place - before <= LONGEST_GAP else place
        places += range(start, place + 1)
        before = place
    return places


def _fill_merged(
    rows: dict[int, Row], merged: Range, numbers: list[int], columns: list[int]
) -> None:
    """Give each cell of a range its value. One that is alone in its row is a remark, and stays."""
    left, top, right, bottom = merged
    text = rows.get(top, {}).get(left)
    if not text or len(rows[top]) == 1:
        return
    within = dict.fromkeys(columns[bisect_left(columns, left) : bisect_right(columns, right)], text)
    for number in numbers[bisect_left(numbers, top) : bisect_right(numbers, bottom)]:
        rows[number] = within | rows.get(number, {})


def _is_wanted(title: str, wanted: Collection[str]) -> bool:
    return any(letters(title) == letters(name) or fnmatchcase(title, name) for name in wanted)

"""The filled cells of an xlsx file's sheets.

openpyxl's own rows are padded out to a sheet's farthest cell, and know nothing of merged cells
unless every sheet is loaded. So this takes the cells from its parser.
"""

import re
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any
from warnings import catch_warnings

from openpyxl import load_workbook
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from stages.console import explaining, working_on
from stages.formats.files.memory import require_memory

Row = dict[int, str]  # by column, from 1
Range = tuple[int, int, int, int]  # the first column and row, and the last

NO_VALUE = "formulas with no stored values"
WORKBOOK_PART = "xl/workbook.xml"
ERRORS = "errors such as #N/A"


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
        return [range_boundaries(it.ref) for it in getattr(self.merged_cells, "mergeCell", ())]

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
        shared = sum(it.file_size for it in parts if it.filename.count("/") == 1)
        require_memory(path, "its text", 2 * shared)
        with closing(load_workbook(stream, True, data_only=True, keep_links=False)) as book:
            yield {sheet.title: sheet for sheet in book.worksheets}

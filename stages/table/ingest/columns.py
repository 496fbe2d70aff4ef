"""Each column of the user's table with its type."""

import json

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stages.console import UserError, counted, listed, note
from stages.table.dataset.cells import (
    NO_VALUE,
    label,
    labels,
    present,
)
from stages.table.dataset.encoding import Column
from stages.table.dataset.rows import Kind
from stages.table.ingest.kinds import guess_kind, missing_in
from stages.table.ingest.options import Convert
from stages.table.ingest.styles import settle_styles
from stages.table.ingest.table import Table, find_column

TOTALS = r"(?i)(grand |sub ?)?(totals?|sum|summe|gesamt|mean|average)\b"
LAST_ROWS = 5
FIRST_COLUMNS = 3


def _drop_totals(table: Table) -> None:
    """Drop a spreadsheet's last rows where they sum up the others."""
    for name in table.columns[:FIRST_COLUMNS] if table.place != "record" else ():
        cells = table[name]
        totals = cells.str.match(TOTALS)
        if totals.any() and not totals.iloc[:-LAST_ROWS].any() and len(cells) > 2 * LAST_ROWS:
            for row, text in cells[totals].items():
                note(f"{table.where(row)}: passed over, as {text!r} sums up other rows")
            table.drop(totals)


def wanted_columns(settings: Convert) -> dict[str, str]:
    """Map each column that a parameter names to that parameter."""
    named = {getattr(settings, it): f"convert.{it}" for it in ("target", "group", "time", "split")}
    for key in ("types", "independent"):
        named |= {name: f"convert.{key}" for name in getattr(settings, key) if name not in named}
    return {name: key for name, key in named.items() if name}


class Columns:
    """A table's columns with their types. It drops totals, and rows without a target."""

    def __init__(self, table: Table, settings: Convert) -> None:
        self.table, self.settings, missing = table, settings, settings.missing
        self.found = {
            name: find_column(table.path, table.columns, name, key)
            for name, key in wanted_columns(settings).items()
        }
        _drop_totals(table)
        self.target = self.found[settings.target]
        given = {self.found[name]: kind for name, kind in settings.types.items()}
        self.kinds: dict[str, Kind] = {}
        self.reasons: dict[str, str] = {}
        for name in sorted(table.columns, key=self.target.__ne__):
            if name in given:
                kind, reason = given[name], "convert.types"
            elif name in (self.found.get(it or "") for it in (settings.group, settings.split)):
                kind, reason = "ignored", "it decides the split"
            else:
                stated, own = table.stated.get(name), missing_in(table, name, settings)
                kind, reason = guess_kind(table[name], stated, own, name == self.target)
                reason = table.unread.get(name, reason) if reason == "empty" else reason
            self.kinds[name], self.reasons[name] = kind, reason
            if name == self.target:
                self._drop_unlabelled(kind, reason)
        styles = {"number": settings.decimal, "date": settings.dates}
        styles = {kind: style for kind, style in styles.items() if style != "auto"}
        self.styles = settle_styles(table, self.kinds, missing, styles)

    def _drop_unlabelled(self, kind: Kind, reason: str) -> None:
        table, cells = self.table, self.table[self.target]
        if kind not in ("number", "category"):
            raise UserError(
                f"{table.path}: the target {self.target} must be a number or a category, but it "
                f"is {'a date' if kind == 'date' else f'{kind} ({reason})'}"
            )
        missing = missing_in(table, self.target, self.settings)
        absent = ~cells.index.isin(present(cells, kind, missing).index)
        if kind == "category":
            self._note_marks(cells, absent)
        if absent.all():
            raise UserError(f"{table.path}: no row has a {self.target}")
        if absent.any():
            places = listed(
                " of ".join(map(str, it[::-1])) for it in table.spelled(cells.index[absent])
            )
            rows = counted(int(absent.sum()), "row")
            note(f"{table.path}: left out {rows} with no {self.target}: {table.place} {places}")
            table.drop(absent)

    def _note_marks(self, cells: pd.Series, absent: NDArray[np.bool_]) -> None:
        """Say how a class such as NA is taken, unless a parameter has settled it."""
        settled = map(label, [*self.settings.missing, *self.settings.not_missing])
        marked = cells.str.lower().isin(NO_VALUE[1:])
        if not marked.any():
            return
        marked &= ~labels(cells).isin(settled)
        if marks := cells[marked].unique().tolist():
            taken, key = (
                ("missing", "not_missing") if absent[marked].all() else ("a class", "missing")
            )
            note(
                f"{self.table.path}: {self.target} is {listed(map(repr, marks))} in "
                f"{counted(marked.sum(), 'row')}, which is taken as {taken}; if it is not, set "
                f"convert.{key}: {json.dumps(marks)}"
            )

    def unfitted(self, name: str, kind: Kind | None = None) -> Column:
        return Column(name, kind or self.kinds[name], self.styles.get(name, ""))

    def values(self, name: str, kind: Kind | None = None) -> pd.Series:
        missing = missing_in(self.table, name, self.settings)
        return self.unfitted(name, kind).values(self.table[name], missing)

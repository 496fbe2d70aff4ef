"""Settling whether 1,234 is about one or a thousand, and which month 01/02/2024 is in."""

from collections.abc import Collection, Mapping

import pandas as pd

from stages.console import UserError, note
from stages.table.dataset.cells import STYLES, Missing, parse, present
from stages.table.dataset.rows import Kind
from stages.table.ingest.table import Table

PARAMETERS = {"number": "convert.decimal", "date": "convert.dates"}
REMEDY = "mend it, list it in convert.missing, or give the column another type in convert.types"


def settle_styles(
    table: Table,
    kinds: Mapping[str, Kind],
    missing: Collection[str],
    stated: Mapping[str, str],
    trained: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Settle the style of each column of numbers or dates, in which every cell must be readable.

    A style that is `stated` for its kind holds. Otherwise the column's cells decide, then the other
    columns, and then its style in training. If none does and it makes no difference, it is "".
    """
    styles: dict[str, str] = {}
    doubts, shown = {}, {kind: set[str]() for kind in STYLES}
    remedy = "mend it, or leave it empty" if trained else REMEDY
    for name, kind in ((name, kind) for name, kind in kinds.items() if kind in STYLES):
        cells = present(table[name], kind, Missing(missing))
        tried = [stated[kind]] if kind in stated else STYLES[kind]
        if table.stated.get(name) == kind == "number" and not cells.str.contains(",").any():
            tried = ["point"]  # as the file's own numbers were spelled when they were read
        read = _readings(table, cells, kind, tried, remedy)
        first, *second = read.values()
        styles[name] = "" if second else min(read)
        if not second:
            shown[kind].add(styles[name])
        elif (differ := first != second[0]).any():
            doubts[name] = differ.idxmax(), cells[differ.idxmax()]
    if not table.separator:  # only in a text file does one program write all the numbers
        shown["number"].clear()
    for name in (name for name, style in styles.items() if not style):
        kind, before = kinds[name], (trained or {}).get(name, "")
        if len(shown[kind]) == 1:
            (styles[name],) = shown[kind]
        elif name in doubts:
            styles[name] = _by_custom(table, name, kind, *doubts[name], before, bool(trained))
    return styles


def _by_custom(
    table: Table, name: str, kind: Kind, row: object, cell: str, before: str, predicting: bool
) -> str:
    """Choose the usual style for a column that reads in two ways, if nothing shows which."""
    doubt, usual = f"{table.where(row)}: {name} is {cell!r}", STYLES[kind][0]
    dotted = "." in cell and (kind == "date" or table.separator != ";")
    if dotted and (kind == "date" or table.separator in (",", None) or before in ("", usual)):
        return usual
    if before:
        note(f"{doubt}, which is read as in training: {before.replace('_', ' ')}")
        return before
    remedy = f"set {PARAMETERS[kind]} to {' or '.join(STYLES[kind])}"
    plain = "dates as 2024-02-01, and numbers with a point and no separated thousands"
    remedy = f"write {plain}" if predicting else remedy
    raise UserError(f"{doubt}, which can be read in two ways; {remedy}")


def _readings(
    table: Table, cells: pd.Series, kind: Kind, styles: Collection[str], remedy: str
) -> dict[str, pd.Series]:
    """Parse the cells in each style that reads all of them."""
    first = cells.iloc[:100]  # which rule most wrong styles out, at little cost
    likely = [it for it in styles if not parse(first, kind, it).hasnans] or styles
    read = {style: parse(cells, kind, style) for style in likely}
    if whole := {style: values for style, values in read.items() if not values.hasnans}:
        return whole
    row = min((values.isna() for values in read.values()), key=pd.Series.sum).idxmax()
    if row == cells.index[0]:
        remedy += ". If that row is a second one of the header, delete it"
    raise UserError(
        f"{table.where(row)}: {cells.name} is {cells[row]!r}, which is no {kind} like the others; "
        f"{remedy}"
    )

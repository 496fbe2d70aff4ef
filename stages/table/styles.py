"""Settling whether 1,234 is about one or a thousand, and which month 01/02/2024 is in."""

from collections.abc import Collection, Mapping

import pandas as pd

from stages.console import UserError
from stages.table.cells import STYLES, parse, present
from stages.table.source import Kind
from stages.table.table import Table

PARAMETERS = {"number": "convert.decimal", "date": "convert.dates"}


def settle_styles(
    table: Table,
    kinds: Mapping[str, Kind],
    missing: Collection[str],
    stated: Mapping[str, str],
    fallbacks: Mapping[str, str],
) -> dict[str, str]:
    """For each column of numbers or dates, every cell of which must then be readable.

    A style that is `stated` for its kind holds. Otherwise the column's cells decide, then the other
    columns, and then its fallback. If none of those does and it makes no difference, it is "".
    """
    styles: dict[str, str] = {}
    doubts, shown = {}, {kind: set[str]() for kind in STYLES}
    for name, kind in ((name, kind) for name, kind in kinds.items() if kind in STYLES):
        cells = present(table[name], kind, missing)
        read = _readings(table, cells, kind, [stated[kind]] if kind in stated else STYLES[kind])
        first, *second = read.values()
        if not second:
            shown[kind].add(styles.setdefault(name, *read))
        elif (differ := first != second[0]).any():
            doubts[name] = differ.idxmax(), cells[differ.idxmax()]
        else:
            styles[name] = ""
    for name, kind in kinds.items():
        if kind in STYLES and not styles.get(name):
            # Only in a text file does one program write all the numbers.
            others = shown[kind] if table.separator or kind == "date" else set()
            styles[name] = min(others) if len(others) == 1 else fallbacks.get(name, "")
    for name, (row, cell) in doubts.items():
        kind = kinds[name]
        if "." in cell and (kind == "date" or table.separator != ";"):
            typed = kind == "number" and not table.separator
            styles[name] = STYLES[kind][0] if typed else styles[name] or STYLES[kind][0]
        if not styles[name]:
            raise UserError(
                f"{table.where(row)}: {name} is {cell!r}, which can be read in two ways; set "
                f"{PARAMETERS[kind]} to {' or '.join(STYLES[kind])}"
            )
    return styles


def _readings(
    table: Table, cells: pd.Series, kind: Kind, styles: Collection[str]
) -> dict[str, pd.Series]:
    """In each style that reads every cell."""
    # A few cells rule most wrong styles out, at no cost.
    likely = [it for it in styles if parse(cells.iloc[:100], kind, it).notna().all()] or styles
    read = {style: parse(cells, kind, style) for style in likely}
    if whole := {style: values for style, values in read.items() if values.notna().all()}:
        return whole
    unread = min((values.isna() for values in read.values()), key=pd.Series.sum)
    raise UserError(
        f"{table.where(unread.idxmax())}: {cells.name} is {cells[unread.idxmax()]!r}, which is no "
        f"{kind} like the others; mend it, list it in convert.missing, or give the column another "
        "type in convert.types"
    )

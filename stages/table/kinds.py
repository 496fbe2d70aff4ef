"""Telling what a column holds."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from stages.table.cells import STYLES, labels, parse, present
from stages.table.source import Kind

GLANCE = 2000  # cells, from all through the column
FEW = 20  # distinct values
ODD = 3  # distinct texts among numbers that still look like mistakes
ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|uuid)$|^_*index(_level_\d+__)?$|^unnamed)|[a-z]I[dD]$")


def guess_kind(cells: pd.Series, missing: Collection[str], is_target: bool) -> tuple[Kind, str]:
    """And the reason, where it is not plain."""
    filled = present(cells, "number", missing)
    distinct, named_id = filled.nunique(), bool(ID_NAME.search(str(cells.name)))
    if present(cells, "category", missing).empty:
        return "ignored", "empty"
    glance = filled.iloc[:: len(filled) // GLANCE + 1]
    few = distinct <= min(FEW, len(filled) / 4)
    unique = distinct == len(filled) > 1 and not is_target

    odd = _unread(glance, "number")
    if len(odd) < len(glance) * (0.05 if few else 0.5 if odd.nunique() <= ODD else 0.1):
        if not glance.str.fullmatch(r"[-+]?\d+([.,]00?)?").all():
            return "number", ""
        if is_target:
            return ("category", "a few whole numbers") if few else ("number", "")
        if unique and (named_id or _counts_up(filled)):
            return "ignored", "an id"
        if not named_id and not glance.str.match(r"0\d\d").any():
            return "number", ""
    elif len(_unread(glance, "date")) < len(glance) * 0.1:
        return "date", ""
    if not is_target and (unique or labels(filled).nunique() > max(FEW, len(filled) / 2)):
        return "ignored", "an id, or free text"
    return "category", ""


def _unread(cells: pd.Series, kind: Kind) -> pd.Series:
    """Those that no style reads."""
    return cells[np.all([parse(cells, kind, style).isna() for style in STYLES[kind]], axis=0)]


def _counts_up(whole: pd.Series) -> bool:
    """From 0 or 1 as row numbers do, and not as years do."""
    values = parse(whole, "number", "point")
    return bool(len(values) > FEW and values.min() in (0, 1) and values.max() < 1.1 * len(values))

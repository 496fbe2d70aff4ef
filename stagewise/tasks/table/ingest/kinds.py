"""What a column holds, by what its file says and by its cells."""

import re

import numpy as np
import pandas as pd

from stagewise.core.console import listed
from stagewise.tasks.table.dataset.cells import (
    DURATION,
    NO_VALUE,
    STYLES,
    Missing,
    labels,
    parse,
    present,
)
from stagewise.tasks.table.dataset.dates import may_lack_years
from stagewise.tasks.table.dataset.rows import Kind
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.readers import Stated
from stagewise.tasks.table.ingest.table import Table

GLANCE = 2000  # cells, from all through the column
FEW = 20  # distinct values
ODD = 3  # distinct texts among numbers that still look like mistakes
ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|uuid)$|^_*index(_level_\d+__)?$|^unnamed)|[a-z]I[dD]$")
IN_SECONDS = "in seconds"


def missing_in(table: Table, name: str, settings: Convert) -> Missing:
    """A file with types has its own missing value, so there a text such as NA is a category."""
    is_text = not table.separator and table.stated.get(name) != "number"
    return Missing(settings.missing, NO_VALUE if is_text else settings.not_missing)


def guess_kind(
    cells: pd.Series, stated: Stated | None, missing: Missing, is_target: bool
) -> tuple[Kind, str]:
    """Tell what a column holds, and give the reason where it is not plain."""
    filled = present(cells, "number", missing)
    distinct, named_id = filled.nunique(), bool(ID_NAME.search(str(cells.name)))
    if filled.empty and present(cells, "category", missing).empty:
        marks = listed(map(repr, cells[cells != ""].unique()))
        return "ignored", f"only {marks}, which counts as missing" if marks else "empty"
    glance = glance_at(filled)
    few = distinct <= min(FEW, len(filled) / 4)
    unique = distinct == len(filled) > 1 and not is_target

    odd = unread(glance, "number")
    if len(odd) < len(glance) * (0.05 if few else 0.5 if odd.nunique() <= ODD else 0.1):
        if glance.str.match(DURATION).mean() > 0.5:
            return ("category", "") if few else ("number", IN_SECONDS)
        if not glance.str.fullmatch(r"[-+]?\d+([.,]00?)?").all():
            return ("category", "") if stated == "category" else ("number", "")
        if stated in ("text", "category") and distinct <= len(filled) / 2:
            return "category", "stored as text"
        is_padded = glance.str.match(r"0\d\d").any()
        if is_target and few:
            return "category", "a few whole numbers"
        if is_target:
            are_codes = is_padded and distinct <= len(filled) / 4
            return ("category", "codes with leading zeros") if are_codes else ("number", "")
        if unique and (named_id or _counts_up(filled)):
            return "ignored", "an id" if named_id else "it numbers the rows"
        if not named_id and not is_padded:
            return "number", ""
    elif len(unread(glance, "date")) < len(glance) * 0.1 and not may_lack_years(glance):
        return "date", ""
    if not is_target and (unique or labels(filled).nunique() > max(FEW, len(filled) / 2)):
        if named_id or stated == "nested":
            return "ignored", "lists or objects" if stated == "nested" else "an id"
        return "ignored", f"{distinct:,} different texts, such as {filled.iloc[0][:30]!r}"
    return "category", ""


def glance_at(cells: pd.Series) -> pd.Series:
    return cells.iloc[:: len(cells) // GLANCE + 1]


def unread(cells: pd.Series, kind: Kind) -> pd.Series:
    """Keep the cells that no style reads."""
    left = np.ones(len(cells), bool)
    for style in STYLES[kind]:
        if left.any():
            left &= np.isnan(parse(cells, kind, style).to_numpy())
    return cells if left.all() else cells[left]


def _counts_up(whole: pd.Series) -> bool:
    """Tell whether the values count from 0 or 1 as row numbers do, and not as years do."""
    values = parse(whole, "number", "point")
    return bool(len(values) > FEW and values.min() in (0, 1) and values.max() < 1.1 * len(values))

"""Columns that may have to decide the split: ids that repeat, and dates."""

import re

import numpy as np
import pandas as pd

from stages.engine.splits import SPLITS
from stages.table.ingest.columns import Columns
from stages.table.ingest.kinds import GLANCE, ID_NAME

UNIT_NAME = re.compile(
    r"(subject|patient|participant|person|customer|client|user|account|household|family|student"
    r"|player|animal|specimen|sample|device|machine|engine|unit|sensor|station|store|session|run"
    r"|batch|speaker)[\W_]*(id|no|nr|num|number|name|code|key)?\W*",
    re.IGNORECASE,
)
TIME_NAME = re.compile(r"(?i)date|time|_at$|^(t|ts|year|month|week|day|hour|step|period)$")
BIRTH = re.compile(r"birth|born|^dob$", re.IGNORECASE)  # such a date says an age, and not when
MEASURE = r"-?\d*[.,]\d+$"
FEWEST_VALUES = 5
FEWEST_UNNAMED = 30  # for a column that only its values make like an id
REPEATED = 0.05  # of the rows
OWN_SHARE = 0.05  # of the target's variance
MOST_IDS, MOST_DATES, MOST_CLASSES = 3, 3, 20
LEAST_STAMP = 1e7  # as 20221210 and Unix times are larger


def repeated_ids(columns: Columns, names: list[str]) -> tuple[list[str], list[str]]:
    """List the columns that are named like ids, and those that only behave like them."""
    named, shares = [], {}
    for name in names:
        cells = columns.table[name]
        is_named = ID_NAME.search(name) or UNIT_NAME.fullmatch(name)
        is_whole = cells.head(GLANCE).str.fullmatch(r"\d*(\.0)?").all()
        is_measure = columns.kinds[name] == "number" or cells.head(GLANCE).str.match(MEASURE).any()
        if columns.kinds[name] == "date" or (is_measure and not (is_named or is_whole)):
            continue
        filled = cells[cells != ""]
        sizes = filled.value_counts()
        if len(sizes) < FEWEST_VALUES or len(filled) - len(sizes) < REPEATED * len(cells):
            continue
        if is_named:
            named.append(name)
        elif len(sizes) >= FEWEST_UNNAMED and sizes.max() < len(cells) / FEWEST_VALUES:
            values = pd.to_numeric(filled, errors="coerce") if is_whole else filled
            shares[name] = _own_share(values, columns.values(columns.target))
    unnamed = [name for name in shares if shares[name] > OWN_SHARE]
    return named[:MOST_IDS], sorted(unnamed, key=lambda name: -shares[name])[:MOST_IDS]


def _own_share(values: pd.Series, target: pd.Series) -> float:
    """Estimate the share of the target's variance that goes with a value, and not with the next.

    It is near 0 for an age or a count, as neighbouring values then have like targets.
    """
    if target.dtype == float:
        parts = [target.rank(pct=True)]
    else:
        parts = [(target == name) * 1.0 for name in target.value_counts().index[:MOST_CLASSES]]
    codes = pd.Series(values.factorize(sort=True)[0], values.index).where(values.notna())
    own = total = 0.0
    for part in parts:
        by_value = part.groupby(codes).agg(["mean", "var", "size"])
        within = np.average(by_value["var"].fillna(0), weights=by_value["size"] - 1 + 1e-9)
        own += (by_value["mean"].diff() ** 2).mean() / 2 - within * (1 / by_value["size"]).mean()
        total += part.var()
    return own / total if total else 0.0


def dates(columns: Columns, names: list[str]) -> list[str]:
    """List the dates, and the numbers that are named like a time and run like one."""
    found, has_months = [], "month" in map(str.lower, names)
    for name in (name for name in names if not BIRTH.search(name)):
        if columns.kinds[name] == "date":
            found.append(name)
        elif columns.kinds[name] == "number" and TIME_NAME.search(name):
            values = columns.values(name).dropna()
            is_ordered = values.is_monotonic_increasing and values.nunique() >= FEWEST_UNNAMED
            starts_date = has_months and name.lower() == "year" and values.nunique() >= len(SPLITS)
            if is_ordered or starts_date or values.min() > LEAST_STAMP:
                found.append(name)
    return found[:MOST_DATES]

"""Columns that may have to decide the split: ids that repeat, and dates."""

import re
from heapq import nlargest

import numpy as np
import pandas as pd

from stagewise.core.splits import SPLITS
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.kinds import GLANCE, ID_NAME

UNIT_NAME = re.compile(
    r"(?i:(sub|subj|subject|patient|participant|person|individual|respondent|donor|customer|client"
    r"|user|member|employee|account|household|family|student|player|animal|mouse|rat|plant|specimen"
    r"|sample|device|machine|engine|vehicle|unit|sensor|station|store|session|run|batch|speaker)"
    r"[\W_]*(id|no|nr|num|number|name|code|key)?\W*|[cepsu]id)|[A-Z]+ID"
)
CODE = r"[^\W\d]+[-_ #]?\d+"  # such as M17
MEASURE = r"-?\d*[.,]\d+$"
YEAR_NAME = re.compile(r"(?i)year|yr|jahr|année|año|anno|ano")
COUNT_NAME = re.compile(r"(?i)t|ts|time|month|week|day|hour|step|period|.*date.*")
TIME_NAME = re.compile(r"(?i).*(time.*|_at)")
BIRTH = re.compile(r"(?i)birth|born|^dob$")  # such a date says an age, and not when
FEWEST_VALUES, FEWEST_CODES, MANY_VALUES = 5, 8, 30
CYCLE = 60  # values; with no more, it may be the day of a month, or a minute
REPEATED = 0.05  # of the rows
OWN_SHARE, OWN_SHARE_OF_FEW = 0.05, 0.2  # of the target's variance
MOST_TRIED, MOST_CLASSES = 3, 20
LEAST_STAMP = 1e7  # as 20221210 and Unix times are larger


def repeated_ids(columns: Columns, names: list[str]) -> tuple[list[str], list[str]]:
    """List the likeliest columns that are named or numbered like ids, and those that behave so."""
    target, named, unnamed = columns.values(columns.target), dict[str, float](), dict[str, float]()
    fewest = max(FEWEST_VALUES, 0 if target.dtype == float else target.nunique() + 1)
    for name in names:
        cells = columns.table[name]
        glance = cells.head(GLANCE)
        is_named = ID_NAME.search(name) or UNIT_NAME.fullmatch(name)
        is_whole = glance.str.fullmatch(r"\d*(\.0)?").all()
        is_measure = columns.kinds[name] == "number" or glance.str.match(MEASURE).any()
        if columns.kinds[name] == "date" or (is_measure and not (is_named or is_whole)):
            continue
        filled = cells[cells != ""]
        sizes = filled.value_counts()
        if len(sizes) < fewest or len(filled) - len(sizes) < REPEATED * len(cells):
            continue
        is_coded = (is_whole or filled.head(GLANCE).str.fullmatch(CODE).all()) and not (
            len(sizes) < FEWEST_CODES or COUNT_NAME.fullmatch(name)
        )
        is_spread = sizes.max() < len(cells) / FEWEST_VALUES
        if not (is_named or (is_spread and (is_coded or len(sizes) >= MANY_VALUES))):
            continue
        values = pd.to_numeric(filled, errors="coerce") if is_whole else filled
        share = _own_share(values, target)
        is_in_blocks = is_coded and (filled != filled.shift()).sum() == len(sizes)
        if is_named or (is_in_blocks and (not is_whole or values.min() <= 1)):
            named[name] = share
        elif share > (OWN_SHARE if len(sizes) >= MANY_VALUES else OWN_SHARE_OF_FEW):
            unnamed[name] = share
    return nlargest(MOST_TRIED, named, named.__getitem__), nlargest(
        MOST_TRIED, unnamed, unnamed.__getitem__
    )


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
    names = [name for name in names if not BIRTH.search(name)]
    numbers = (name for name in names if columns.kinds[name] == "number")
    stated = [name for name in names if columns.kinds[name] == "date"]
    return [*stated, *(name for name in numbers if _counts_time(columns, name))][:MOST_TRIED]


def _counts_time(columns: Columns, name: str) -> bool:
    if not any(pattern.fullmatch(name) for pattern in (YEAR_NAME, COUNT_NAME, TIME_NAME)):
        return False
    values = columns.values(name).dropna()
    count = values.nunique()
    if YEAR_NAME.fullmatch(name):
        return count >= len(SPLITS)
    is_sorted = values.is_monotonic_increasing or values.is_monotonic_decreasing
    is_long = COUNT_NAME.fullmatch(name) and count > CYCLE
    return bool(is_long or (is_sorted and count >= MANY_VALUES) or values.min() > LEAST_STAMP)

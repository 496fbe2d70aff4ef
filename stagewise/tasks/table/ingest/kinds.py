"""What a column holds, by what its file says and by its cells."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.console import Question, counted, listed
from stagewise.tasks.table.cells import (
    DURATION,
    NO_VALUE,
    STYLES,
    Missing,
    label,
    labels,
    may_lack_years,
    parse,
    present,
    spelling,
)
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.readers import Stated
from stagewise.tasks.table.ingest.table import Table
from stagewise.tasks.table.rows import Kind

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


FEWEST_ROWS = 3  # of a spelling that is more than a slip
RARE_SPELLING = 0.05  # of the rows of the commonest one
RARE_MARK = 0.02  # of all rows
YES_OR_NO = {"yes", "no", "y", "n", "true", "false"}
# The marks of a missing value that are also names, or answers. No one's class is #N/A or NaN.
WORDS = r"(?i:na|n/a|n\.a\.|null)|Nan|Nat|NAT"


def cased_spellings(
    table: Table, cells: pd.Series, is_target: bool, match_case: bool | None
) -> list[str]:
    """List the categories that only their case tells apart, with the commonest first.

    To keep two inputs apart loses nothing, but classes must be neither merged nor doubled.
    """
    if match_case is False:
        return []
    counts = cells.value_counts().groupby(spelling).sum()
    counts = counts.sort_values(ascending=False, kind="stable")
    by_label = defaultdict[str, dict[str, int]](dict)
    for text, count in counts.items():
        by_label[label(text)][text] = count
    varied = {key: rows for key, rows in by_label.items() if len(rows) > 1}
    if match_case:
        return [text for rows in varied.values() for text in rows]

    # Where several words come in several cases, that is how the column was typed.
    typed = [key for key, rows in varied.items() if len(key) > 2 and all(map(_is_plain, rows))]
    cased = []
    for key, rows in varied.items():
        if key in YES_OR_NO and by_label.keys() & YES_OR_NO != {key}:
            continue
        if key in typed and len(typed) > 1:
            continue
        common = [text for text, count in rows.items() if count >= FEWEST_ROWS]
        most, second, *_ = rows.values()
        is_code = is_target and len(key) <= 2
        if len(common) > 1 and (second >= RARE_SPELLING * most or is_code or len(by_label) == 1):
            cased += common
    if cased and is_target and len(by_label) > 1:
        sizes = listed((f"{text!r} in {counted(counts[text], 'row')}" for text in cased), 6)
        line = f"convert.match_case: {{{json.dumps(cells.name, ensure_ascii=False)}: %s}}"
        raise Question(
            f"{table.path}: {cells.name} has classes that differ only in case: {sizes}",
            {
                "if they are different classes": line.replace("%s", "true"),
                "if they are spellings of one": line.replace("%s", "false"),
            },
        )
    return cased


def _is_plain(word: str) -> bool:
    return word in (word.lower(), word.upper(), word.title(), word.capitalize())


def marks_that_are_values(
    table: Table, cells: pd.Series, missing: Missing, is_target: bool, gaps: Callable[[], set[str]]
) -> list[str]:
    """List the marks such as NA that are a category of this column, and not a missing one.

    `gaps` gives the table's `marks_among_numbers`, which takes a pass over all of it.
    """
    settled = set(map(label, [*missing.also, *missing.spared]))
    counts = cells[cells.str.fullmatch(WORDS)].value_counts()
    marks = [mark for mark in counts.index if label(mark) not in settled]
    if not marks:
        return []
    others = pd.Series(present(cells, "category", missing).unique())
    if len(others) and unread(others, "number").empty:
        return []
    values = []
    for mark in marks:
        is_like_others = _is_like(mark, others, any_length=not is_target)
        is_a_gap_elsewhere = mark in gaps()
        is_common = counts[mark] >= max(FEWEST_ROWS, RARE_MARK * len(cells))
        if is_like_others and not (is_target and is_a_gap_elsewhere):
            values.append(mark)
        elif is_like_others or (is_common and not is_a_gap_elsewhere):
            if is_target:
                quoted = json.dumps([mark])
                raise Question(
                    f"{table.path}: {cells.name} is {mark!r} in {counted(counts[mark], 'row')}, "
                    "which may be a class or a missing value",
                    {
                        "if it is a class": f"convert.not_missing: {quoted}",
                        "to leave those rows out": f"convert.missing: {quoted}",
                    },
                )
            if (cells == "").any():  # else the missing value is a category for this mark alone
                values.append(mark)
    return values


def _is_like(mark: str, others: pd.Series, any_length: bool) -> bool:
    """Tell whether the other values are codes as the mark is: NA among EU and AS, Na among Cl."""
    if not mark.isalpha() or others.str.lower().isin(YES_OR_NO).all():
        return False
    if mark.istitle():  # as no program writes a missing value
        return True
    length = "2,5" if any_length else len(mark)
    shape = f"[{'A-Z' if mark.isupper() else 'a-z'}]{{{length}}}"
    return bool(len(mark) == 2 and others.str.fullmatch(shape).mean() > 0.5)


def marks_among_numbers(table: Table) -> set[str]:
    """Find how the program that wrote the table spells a missing value, as R does with NA."""
    marks: set[str] = set()
    for name in table.columns:
        cells = table[name]
        if found := set(cells[cells.str.fullmatch(WORDS)].unique()) - marks:
            filled = glance_at(present(cells, "number", Missing()))
            if len(filled) and unread(filled, "number").empty:
                marks |= found
    return marks


MOST_CLASSES = 1000
ROWS_OF_A_CODE = 4  # of a value, to know what its rows are like
FEWEST_VALUES = 12
SHORT_LIST = 200  # values
MOST_ROWS = 50_000
MOST_CATEGORIES = 30  # of one input
UNORDERED = 0.6  # neighbouring values differ by this share of what any two do
CLEARLY = 6  # standard errors


def are_class_codes(target: pd.Series, inputs: Iterable[pd.Series]) -> bool:
    """Tell whether the inputs set the target's values apart, but 7 is no more like 8 than like 20.

    This is von Neumann's ratio, of each input's mean by the target's value, less the noise.
    """
    if (target % 1 != 0).any() or target.nunique() > MOST_CLASSES:
        return False
    sampled = target.sample(min(len(target), MOST_ROWS), random_state=0)
    common = sampled[sampled.map(sampled.value_counts()) >= ROWS_OF_A_CODE]
    values, codes, sizes = np.unique(common, return_inverse=True, return_counts=True)
    if len(values) < FEWEST_VALUES or len(common) < 0.8 * len(sampled) or not _may_be_codes(values):
        return False
    adjacent, overall, variance = 0.0, 0.0, 0.0
    # A list of prices follows the article's name in no order either.
    is_price_list = np.isin(values % 10, (0, 5, 9)).mean() > 0.8 and np.ptp(np.diff(values)) > 0
    for column in inputs:
        if is_price_list and column.dtype != float:
            continue
        for feature in _features(column[common.index]):
            means = np.bincount(codes, feature) / sizes
            within = np.square(feature - means[codes]).sum() / (len(codes) - len(values))
            noise = within / sizes  # the variance of each mean
            pairs = noise[1:] + noise[:-1]
            # Inputs that say nothing of the target would only add their noise.
            between = (sizes * np.square(means - feature.mean())).sum() / (len(values) - 1)
            if between <= within * (1 + 3 * np.sqrt(2 / len(values))):
                continue
            adjacent += np.mean(np.square(np.diff(means)) - pairs)
            overall += 2 * (means.var(ddof=1) - noise.mean())
            variance += 3 * np.square(pairs).mean() / len(pairs)
    return bool(adjacent > max(UNORDERED * overall, CLEARLY * np.sqrt(variance)))


def _may_be_codes(values: NDArray[np.float64]) -> bool:
    """Codes are counted off, or else they are a short list with one number of digits."""
    if len(values) > np.ptp(values) / 2:
        return True
    digits = np.bincount([len(f"{value:.0f}") for value in values])
    return bool(values[0] > 0 and len(values) <= SHORT_LIST and digits.max() >= 0.8 * len(values))


def _features(column: pd.Series) -> Iterator[NDArray[np.float64]]:
    """Yield a number's ranks, or a flag for each category. A column's variance is at most 1."""
    if column.dtype == float:
        yield (column.rank(pct=True).fillna(0.5) * np.sqrt(12)).to_numpy()
    else:
        for category in column.value_counts().index[:MOST_CATEGORIES]:
            yield (column == category).to_numpy(float)

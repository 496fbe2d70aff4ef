"""Which cells are one category: whether `Aa` is `AA`, and whether `NA` is a value or a gap."""

import json
from collections import defaultdict
from collections.abc import Callable

import pandas as pd

from stagewise.core.console import Question, counted, listed
from stagewise.tasks.table.dataset.cells import Missing, label, present, spelling
from stagewise.tasks.table.ingest.kinds import glance_at, unread
from stagewise.tasks.table.ingest.table import Table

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

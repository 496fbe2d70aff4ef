"""Rows of a spreadsheet that are no data: totals, and a second row of the header."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import Question, note
from stagewise.tasks.table.cells import STYLES, Missing, parse, present
from stagewise.tasks.table.ingest.kinds import ID_NAME, glance_at, unread
from stagewise.tasks.table.ingest.table import Table
from stagewise.tasks.table.rows import Kind

TOTALS = r"(?i)\b(?:sub ?)?(?:totals?|sum|summe|gesamt|mean|average)\b"
ONLY_TOTALS = r"(?i)(?:grand |sub ?)?(?:totals?|sum|summe|gesamt):?"
LAST_ROWS = 5
FIRST_COLUMNS = 3  # in which a total has its label
MOST_COLUMNS = 12  # of numbers, to add up
MOST_SUBTOTALS = 1000
FEWEST_ROWS = 10
BY_CHANCE = 0.02


def drop_totals(table: Table) -> None:
    """Drop the rows that the data show to sum up others. A shop may be called Total Wine."""
    if table.place == "record" or len(table) <= FEWEST_ROWS:
        return
    labelled, totals = np.zeros((2, len(table)), bool)
    is_last = np.arange(len(table)) >= len(table) - LAST_ROWS
    for name in table.columns[:FIRST_COLUMNS]:
        cells = table[name]
        named = cells.str.contains(TOTALS).to_numpy()
        if 0 < named.sum() <= min(MOST_SUBTOTALS, len(table) / 3):
            labelled |= named
            others = glance_at(present(cells[~named], "number", Missing()))
            if len(others) and any(unread(others, kind).empty for kind in STYLES):
                totals |= named & is_last  # a word is no value of a column of numbers or dates
    if numbers := list(islice(_columns_of_numbers(table), MOST_COLUMNS)):
        totals |= _sums_of_others(np.column_stack(numbers), labelled)
        totals |= is_last & _dwarfing_totals(table, np.column_stack(numbers), labelled)
    if totals.any():
        first = table[table.columns[0]].index[totals][0]
        more = f", as are {totals.sum() - 1:,} more" * bool(totals.sum() > 1)
        note(f"{table.where(first)}: sums up other rows, and is passed over{more}")
        table.drop(totals)


def _columns_of_numbers(table: Table) -> Iterator[NDArray[np.float64]]:
    for name in table.columns:
        if not ID_NAME.search(name):
            cells = table[name]
            glance = glance_at(present(cells, "number", Missing()))
            read = {style: parse(glance, "number", style).count() for style in STYLES["number"]}
            style = max(read, key=read.__getitem__)
            if read[style] > len(glance) / 2:
                yield parse(cells.where(cells != ""), "number", style).to_numpy()


def _sums_of_others(numbers: NDArray[np.float64], labelled: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Mark the sums and means among the labelled rows, and a first or last row of sums."""
    totals = np.zeros(len(numbers), bool)
    places = np.flatnonzero(labelled).tolist()
    for row in {0, len(numbers) - 1}.union(places if len(places) <= LAST_ROWS else ()):
        is_other = ~labelled
        is_other[row] = False
        totals[row] = _sums_up(numbers[row], numbers[is_other], bool(labelled[row]))
    # Subtotals, each of the rows since the one before. A few could fit by chance, but not most.
    starts = [0, *(place + 1 for place in places)]
    subtotals = [
        row
        for start, row in zip(starts, places, strict=False)
        if row > start and _sums_up(numbers[row], numbers[start:row], True)
    ]
    if len(subtotals) >= max(2, 0.6 * len(places)):
        totals[subtotals] = True
    return totals


def _sums_up(row: NDArray[np.float64], others: NDArray[np.float64], labelled: bool) -> bool:
    """Tell whether a row [column] has the sums or means of the others [row, column], rounded."""
    filled = ~np.isnan(row) & (np.nan_to_num(others) != 0).any(axis=0)
    row, others = row[filled], others[:, filled]
    is_sum = np.isclose(row, np.nansum(others, axis=0), rtol=1e-3, atol=0.005)
    # An ordinary value is seldom far beyond all the others.
    is_clear = is_sum & (np.abs(row) > 1.5 * np.nanmax(np.abs(others), axis=0))
    if not labelled:
        is_clear &= (np.nan_to_num(others) != 0).sum(axis=0) >= FEWEST_ROWS
        return bool(is_clear.sum() >= 2 or is_clear.sum() > len(row) / 2)
    means, spreads = np.nanmean(others, axis=0), np.nanstd(others, axis=0)
    rounding = np.where(row % 1 == 0, 0, np.where((row * 10).round(6) % 1 == 0, 0.05, 0.005))
    is_mean = np.abs(row - means) <= np.clip(rounding, spreads / 500, spreads / 20)
    return bool(is_clear.any() or (is_sum | is_mean).sum() > len(row) / 2)


def _dwarfing_totals(
    table: Table, numbers: NDArray[np.float64], labelled: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Mark the rows called just Total that dwarf the others, as of a table that was cut since."""
    if not labelled.any() or labelled.all():
        return np.zeros(len(numbers), bool)
    named = [table[name].str.fullmatch(ONLY_TOTALS) for name in table.columns[:FIRST_COLUMNS]]
    sizes = np.abs(np.nan_to_num(numbers))
    dwarfing = (sizes > 3 * sizes[~labelled].max(axis=0)).sum(axis=1)
    return np.any(named, axis=0) & (2 * dwarfing >= (sizes > 0).sum(axis=1).clip(1))


def refuse_second_header(table: Table, kinds: Mapping[str, Kind], target: str) -> None:
    """Stop at a first row of text that no other row has, such as the questions of a survey."""
    chance = 1.0  # that a row of data would be so unlike the others
    for name in sorted(kinds, key=target.__ne__):
        cells = table[name]
        if not cells.iloc[0]:
            continue
        if kinds[name] in STYLES or unread(cells.iloc[:1], "number").empty:
            return
        counts = cells.str.lower().value_counts()
        if counts[cells.iloc[:1].str.lower().iloc[0]] > 1:
            return
        chance *= (counts == 1).sum() / len(cells)
    if chance <= BY_CHANCE:
        cells, quoted = table[target], json.dumps(target, ensure_ascii=False)
        raise Question(
            f"{table.where(cells.index[0])}: {target} is {cells.iloc[0]!r}, and no cell of that "
            "row is in any other, as in a second row of the header",
            {
                "if it belongs to the header": "delete that row",
                "if it is data": f"convert.types: {{{quoted}: category}}",
            },
        )

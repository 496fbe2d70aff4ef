"""Rows of a spreadsheet that are no data: totals, and a second row of the header."""

from collections.abc import Iterator, Mapping
from itertools import islice, pairwise

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import Question, note
from stagewise.tasks.table.cells import STYLES, Missing, parse, present
from stagewise.tasks.table.ingest.kinds import ID_NAME, are_all, glance_at
from stagewise.tasks.table.ingest.options import line_for_column
from stagewise.tasks.table.ingest.table import Table
from stagewise.tasks.table.rows import Kind

Numbers = NDArray[np.float64]
Mask = NDArray[np.bool_]  # one entry for each row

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
    is_labelled = np.zeros(len(table), bool)
    is_total = np.zeros(len(table), bool)
    is_last = np.arange(len(table)) >= len(table) - LAST_ROWS
    for name in table.columns[:FIRST_COLUMNS]:
        cells = table[name]
        says_total = cells.str.contains(TOTALS).to_numpy()
        if 0 < says_total.sum() <= min(MOST_SUBTOTALS, len(table) / 3):
            is_labelled |= says_total
            others = glance_at(present(cells[~says_total], "number", Missing()))
            if are_all(others, "number") or are_all(others, "date"):
                is_total |= says_total & is_last  # a word is no value of such a column

    if columns := list(islice(_columns_of_numbers(table), MOST_COLUMNS)):
        numbers = np.column_stack(columns)
        is_total |= _sums_of_others(numbers, is_labelled)
        is_total |= is_last & _dwarfing_totals(table, numbers, is_labelled)
    if is_total.any():
        first, *later = table.index[is_total]
        more = f", as are {len(later):,} more" if later else ""
        note(f"{table.where(first)}: sums up other rows, and is passed over{more}")
        table.drop(is_total)


def _columns_of_numbers(table: Table) -> Iterator[Numbers]:
    """Yield the columns that are mostly numbers and no ids, each in the style that reads most."""
    for name in table.columns:
        if ID_NAME.search(name):
            continue
        cells = table[name]
        glance = glance_at(present(cells, "number", Missing()))
        counts = {style: parse(glance, "number", style).count() for style in STYLES["number"]}
        style = max(counts, key=lambda style: counts[style])
        if counts[style] > len(glance) / 2:
            yield parse(cells.where(cells != ""), "number", style).to_numpy()


def _sums_of_others(numbers: Numbers, is_labelled: Mask) -> Mask:
    """Mark the sums and means among the labelled rows, and a first or last row of sums."""
    is_total = np.zeros(len(numbers), bool)
    labelled = np.flatnonzero(is_labelled).tolist()
    candidates = {0, len(numbers) - 1}
    if len(labelled) <= LAST_ROWS:
        candidates.update(labelled)
    for row in candidates:
        is_other = ~is_labelled
        is_other[row] = False
        is_total[row] = _sums_up(numbers[row], numbers[is_other], bool(is_labelled[row]))

    # Subtotals, each of the rows since the one before. A few could fit by chance, but not most.
    subtotals = []
    for previous, row in pairwise([-1, *labelled]):
        between = numbers[previous + 1 : row]
        if len(between) and _sums_up(numbers[row], between, is_labelled=True):
            subtotals.append(row)
    if len(subtotals) >= max(2, 0.6 * len(labelled)):
        is_total[subtotals] = True
    return is_total


def _sums_up(row: Numbers, others: Numbers, is_labelled: bool) -> bool:
    """Tell whether a row [column] has the sums or means of the others [row, column], rounded."""
    is_filled = ~np.isnan(row) & (np.nan_to_num(others) != 0).any(axis=0)
    row, others = row[is_filled], others[:, is_filled]
    is_sum = np.isclose(row, np.nansum(others, axis=0), rtol=1e-3, atol=0.005)
    # An ordinary value is seldom far beyond all the others.
    is_clear = is_sum & (np.abs(row) > 1.5 * np.nanmax(np.abs(others), axis=0))
    if not is_labelled:
        is_clear &= (np.nan_to_num(others) != 0).sum(axis=0) >= FEWEST_ROWS
        return bool(is_clear.sum() >= 2 or is_clear.sum() > len(row) / 2)

    means, spreads = np.nanmean(others, axis=0), np.nanstd(others, axis=0)
    is_whole, has_one_decimal = row % 1 == 0, (row * 10).round(6) % 1 == 0
    rounding = np.select([is_whole, has_one_decimal], [0, 0.05], default=0.005)
    is_mean = np.abs(row - means) <= np.clip(rounding, spreads / 500, spreads / 20)
    return bool(is_clear.any() or (is_sum | is_mean).sum() > len(row) / 2)


def _dwarfing_totals(table: Table, numbers: Numbers, is_labelled: Mask) -> Mask:
    """Mark the rows called just Total that dwarf the others, as of a table that was cut since."""
    if not is_labelled.any() or is_labelled.all():
        return np.zeros(len(numbers), bool)
    is_named = [table[name].str.fullmatch(ONLY_TOTALS) for name in table.columns[:FIRST_COLUMNS]]
    sizes = np.abs(np.nan_to_num(numbers))
    dwarfing = (sizes > 3 * sizes[~is_labelled].max(axis=0)).sum(axis=1)
    filled = (sizes > 0).sum(axis=1)
    return np.any(is_named, axis=0) & (2 * dwarfing >= filled.clip(1))


def refuse_second_header(table: Table, kinds: Mapping[str, Kind], target: str) -> None:
    """Stop at a first row of text that no other row has, such as the questions of a survey."""
    chance = 1.0  # that a row of data would be so unlike the others
    for name, kind in kinds.items():
        cells = table[name]
        if not cells.iloc[0]:
            continue
        if kind in STYLES or are_all(cells.head(1), "number"):
            return
        lowered = cells.str.lower()
        counts = lowered.value_counts()
        if counts[lowered.iloc[0]] > 1:
            return
        chance *= (counts == 1).sum() / len(cells)
    if chance <= BY_CHANCE:
        raise Question(
            f"{table.quote(table[target])}, and no cell of that row is in any other, as in a "
            "second row of the header",
            {
                "if it belongs to the header": "delete that row",
                "if it is data": line_for_column("types", target, "category"),
            },
        )

"""Each column of the user's table with its type, and with the way that it is read."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.console import Question, UserError, counted, listed, note
from stagewise.core.splits import named_split
from stagewise.io.split_files import UNLABELLED
from stagewise.tasks.table.cells import (
    NO_VALUE,
    STYLES,
    Missing,
    are_durations,
    labels,
    parse,
    present,
)
from stagewise.tasks.table.encoding import Column
from stagewise.tasks.table.ingest.kinds import (
    ID_NAME,
    IN_SECONDS,
    Guess,
    are_all,
    are_class_codes,
    cased_spellings,
    glance_at,
    guess_kind,
    marks_among_numbers,
    marks_that_are_values,
)
from stagewise.tasks.table.ingest.options import Convert, line_for_column
from stagewise.tasks.table.ingest.readers import HELD_OUT, PER_PART, Table, find_column
from stagewise.tasks.table.ingest.styles import settle_styles
from stagewise.tasks.table.rows import Kind

MOST_INPUTS = 200  # to look at for the order of the target's values


class Columns:
    """A table's columns with their types. It drops totals, and rows without a target."""

    def __init__(self, table: Table, settings: Convert) -> None:
        self.table, self.settings = table, settings
        self.found = {  # by its name in params.yaml, a column's name in the table
            name: find_column(table.path, table.columns, name, parameter)
            for name, parameter in settings.named_columns.items()
        }
        self.target = self.found[settings.target]
        self.kinds: dict[str, Kind] = {}
        self.reasons: dict[str, str] = {}
        self._given_kinds = self._by_column(settings.types)
        self._missing = {name: self._usual_missing(name) for name in table.columns}
        self._marks_among_numbers = cache(partial(marks_among_numbers, table))

        drop_totals(table)
        self._drop_hidden_targets()
        # The target comes first, so that the inputs are judged by the rows that have one.
        self._settle_kind(self.target)
        self._drop_unlabelled()
        for name in table.columns:
            if name != self.target:
                self._settle_kind(name)

        target_is_guessed = self.target not in self._given_kinds
        if target_is_guessed:
            refuse_second_header(table, self.kinds, self.target)
        first_years = self._by_column(settings.first_year)
        self.unfitted = settle_styles(table, self.kinds, settings, first_years)
        self._settle_case()
        self.unfitted |= {name: Column(name, "text") for name in self.texts}
        if target_is_guessed and self.kinds[self.target] == "number":
            self._ask_about_class_codes()

    @property
    def inputs(self) -> list[str]:
        """The columns to learn from, other than `texts`."""
        used = (name for name, kind in self.kinds.items() if kind not in ("ignored", "text"))
        return [name for name in used if name != self.target]

    @property
    def texts(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind == "text"]

    def values(self, name: str, kind: Kind | None = None) -> pd.Series:
        """Read the column, as its own type or as another."""
        column = Column(name, kind) if kind and kind != self.kinds[name] else self.unfitted[name]
        return column.values(self.table[name], self._missing[name])

    def _by_column(self, parameter: dict[str, Any]) -> dict[str, Any]:
        return {self.found[name]: value for name, value in parameter.items()}

    def _usual_missing(self, name: str) -> Missing:
        """Say what is missing. A file with types has its own null, so there NA is a category."""
        is_typed_text = not self.table.separator and self.table.stated.get(name) != "number"
        spared = NO_VALUE if is_typed_text else self.settings.not_missing
        return Missing(self.settings.missing, spared)

    def _settle_kind(self, name: str) -> None:
        """Find the column's kind and, for categories, the marks such as NA that are among them."""
        self.kinds[name], self.reasons[name] = self._kind_of(name)
        if self.kinds[name] == "category":
            missing, is_target = self._missing[name], name == self.target
            marks = marks_that_are_values(
                self.table, self.table[name], missing, is_target, self._marks_among_numbers
            )
            self._missing[name] = replace(missing, spared=[*missing.spared, *marks])

    def _kind_of(self, name: str) -> Guess:
        table, settings = self.table, self.settings
        if kind := self._given_kinds.get(name):
            has_durations = kind == "number" and are_durations(table[name]).any()
            return kind, IN_SECONDS if has_durations else "convert.types"
        if name in [self.found[named] for named in (settings.group, settings.split) if named]:
            return "ignored", "it decides the split"
        stated, missing = table.stated.get(name), self._missing[name]
        kind, reason = guess_kind(table[name], stated, missing, is_target=name == self.target)
        if reason == "empty":
            reason = table.unread.get(name, reason)
        return kind, reason

    def _settle_case(self) -> None:
        match_case = self._by_column(self.settings.match_case)
        for name, kind in self.kinds.items():
            if kind == "category":
                cells = present(self.table[name], kind, self._missing[name])
                cased = cased_spellings(
                    self.table, cells, name == self.target, match_case.get(name)
                )
                self.unfitted[name] = Column(name, kind, categories=cased)

    def _ask_about_class_codes(self) -> None:
        inputs = self.inputs[:MOST_INPUTS]
        target = self.values(self.target)
        if are_class_codes(target, map(self.values, inputs)):
            typed_as = partial(line_for_column, "types", self.target)
            raise Question(
                f"{self.table.path}: {self.target} has {target.nunique():,} whole numbers, and "
                "rows with neighbouring ones are no more alike than any others",
                {
                    "if they are codes of classes": typed_as("category"),
                    "if they count or measure something": typed_as("number"),
                },
            )

    def _drop_hidden_targets(self) -> None:
        """Leave out a held-out split of the user's whose every target is -1, if train has none."""
        table, split_column = self.table, self.settings.split
        if not (split_column or table.parts) or UNLABELLED in self.settings.not_missing:
            return
        if split_column:
            words = table[self.found[split_column]]
            splits = words.map({word: named_split([word]) for word in words.unique()})
        else:
            by_part = pd.Series(table.split_of.values())
            splits = by_part[table.index // PER_PART].set_axis(table.index)

        values = labels(table[self.target])
        is_held_out = splits.isin(HELD_OUT)
        if is_held_out.all() or (values[~is_held_out] == UNLABELLED).any():
            return
        targets = {split: set(values[splits == split].unique()) - {""} for split in HELD_OUT}
        if hidden := [split for split in HELD_OUT if targets[split] == {UNLABELLED}]:
            is_hidden = splits.isin(hidden)
            note(
                f"{table.path}: left out the {counted(int(is_hidden.sum()), 'row')} of "
                f"{listed(hidden)}, where every {self.target} is {UNLABELLED}, which marks no label"
            )
            table.drop(is_hidden)

    def _drop_unlabelled(self) -> None:
        table, target = self.table, self.target
        kind = self.kinds[target]
        if kind not in ("number", "category"):
            what = "a date" if kind == "date" else f"{kind} ({self.reasons[target]})"
            raise UserError(
                f"{table.path}: the target {target} must be a number or a category, but it "
                f"is {what}"
            )
        labelled = present(table[target], kind, self._missing[target])
        if labelled.empty:
            raise UserError(f"{table.path}: no row has a {target}")
        is_unlabelled = ~table.index.isin(labelled.index)
        if is_unlabelled.any():
            rows = table.index[is_unlabelled]
            places = listed(" of ".join(map(str, reversed(table.locate(row)))) for row in rows)
            note(
                f"{table.path}: left out {counted(len(rows), 'row')} with no {target}: "
                f"{table.place} {places}"
            )
            table.drop(is_unlabelled)


# Rows of a spreadsheet that are no data: totals, and a second row of the header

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
    is_labelled, is_total = np.zeros((2, len(table)), bool)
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

"""Each column of the user's table with its type, and with the way that it is read."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import pandas as pd

from stagewise.core.console import Question, UserError, counted, listed, note
from stagewise.core.splits import named_split
from stagewise.io.split_files import UNLABELLED, file_split
from stagewise.tasks.table.cells import NO_VALUE, Missing, are_durations, labels, present
from stagewise.tasks.table.encoding import Column
from stagewise.tasks.table.ingest.kinds import (
    IN_SECONDS,
    Guess,
    are_class_codes,
    cased_spellings,
    guess_kind,
    marks_among_numbers,
    marks_that_are_values,
)
from stagewise.tasks.table.ingest.options import Convert, line_for_column
from stagewise.tasks.table.ingest.readers import PER_PART
from stagewise.tasks.table.ingest.stray_rows import drop_totals, refuse_second_header
from stagewise.tasks.table.ingest.styles import settle_styles
from stagewise.tasks.table.ingest.table import Table, find_column
from stagewise.tasks.table.rows import Kind

HELD_OUT = ("valid", "test")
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
        self._unfitted = settle_styles(table, self.kinds, settings, first_years)
        self._settle_case()
        if target_is_guessed and self.kinds[self.target] == "number":
            self._ask_about_class_codes()

    @property
    def inputs(self) -> list[str]:
        """The columns that are neither ignored nor the target."""
        used = (name for name, kind in self.kinds.items() if kind != "ignored")
        return [name for name in used if name != self.target]

    def unfitted(self, name: str, kind: Kind | None = None) -> Column:
        """Say how the column is read, as its own type or as another."""
        if kind in (None, self.kinds[name]) and name in self._unfitted:
            return self._unfitted[name]
        return Column(name, kind or self.kinds[name])

    def values(self, name: str, kind: Kind | None = None) -> pd.Series:
        """Read the column, as its own type or as another."""
        return self.unfitted(name, kind).values(self.table[name], self._missing[name])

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
                is_target = name == self.target
                cased = cased_spellings(self.table, cells, is_target, match_case.get(name))
                self._unfitted[name] = Column(name, kind, categories=cased)

    def _ask_about_class_codes(self) -> None:
        inputs = [name for name in self._unfitted if name != self.target][:MOST_INPUTS]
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
            by_part = pd.Series([file_split(table.path, table.path / part) for part in table.parts])
            splits = by_part[table.index // PER_PART].set_axis(table.index)

        values = labels(table[self.target])
        is_held_out = splits.isin(HELD_OUT)
        if is_held_out.all() or (values[~is_held_out] == UNLABELLED).any():
            return
        hidden = [
            split
            for split in HELD_OUT
            if set(values[splits == split].unique()) - {""} == {UNLABELLED}
        ]
        if hidden:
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

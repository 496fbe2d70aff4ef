"""Each column of the user's table with its type."""

import json
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

import pandas as pd

from stagewise.core.console import Question, UserError, counted, listed, note
from stagewise.core.splits import named_split
from stagewise.io.split_files import UNLABELLED, file_split
from stagewise.tasks.table.cells import are_durations, labels, present
from stagewise.tasks.table.encoding import Column
from stagewise.tasks.table.ingest.kinds import (
    IN_SECONDS,
    are_class_codes,
    cased_spellings,
    guess_kind,
    marks_among_numbers,
    marks_that_are_values,
    missing_in,
)
from stagewise.tasks.table.ingest.options import Convert
from stagewise.tasks.table.ingest.readers import PER_PART
from stagewise.tasks.table.ingest.stray_rows import drop_totals, refuse_second_header
from stagewise.tasks.table.ingest.styles import settle_styles
from stagewise.tasks.table.ingest.table import Table, find_column
from stagewise.tasks.table.rows import Kind

MOST_INPUTS = 200  # to look at for the order of the target's values


def wanted_columns(settings: Convert) -> dict[str, str]:
    """Map each column that a parameter names to that parameter."""
    named = {getattr(settings, it): f"convert.{it}" for it in ("target", "group", "time", "split")}
    for key in ("types", "independent", "match_case", "first_year"):
        named |= {name: f"convert.{key}" for name in getattr(settings, key) if name not in named}
    return {name: key for name, key in named.items() if name}


class Columns:
    """A table's columns with their types. It drops totals, and rows without a target."""

    def __init__(self, table: Table, settings: Convert) -> None:
        self.table, self.settings = table, settings
        self.found = {
            name: find_column(table.path, table.columns, name, key)
            for name, key in wanted_columns(settings).items()
        }
        drop_totals(table)
        self.target = self.found[settings.target]
        self._drop_hidden_targets()
        given = self._by_column(settings.types)
        self._missing = {name: missing_in(table, name, settings) for name in table.columns}
        self._gaps = cache(partial(marks_among_numbers, table))
        self.kinds: dict[str, Kind] = {}
        self.reasons: dict[str, str] = {}
        for name in sorted(table.columns, key=self.target.__ne__):
            if name in given:
                kind, reason = given[name], "convert.types"
                if kind == "number" and are_durations(table[name]).any():
                    reason = IN_SECONDS
            elif name in (self.found.get(it or "") for it in (settings.group, settings.split)):
                kind, reason = "ignored", "it decides the split"
            else:
                stated, missing = table.stated.get(name), self._missing[name]
                kind, reason = guess_kind(table[name], stated, missing, name == self.target)
                reason = table.unread.get(name, reason) if reason == "empty" else reason
            self.kinds[name], self.reasons[name] = kind, reason
            if kind == "category":
                self._spare_marks(name)
            if name == self.target:
                self._drop_unlabelled(kind, reason)
        if self.target not in given:
            refuse_second_header(table, self.kinds, self.target)
        first_years = self._by_column(settings.first_year)
        self._unfitted = settle_styles(table, self.kinds, settings, first_years)
        self._settle_case()
        if self.target not in given and self.kinds[self.target] == "number":
            self._ask_about_class_codes()

    def _by_column(self, parameter: dict[str, Any]) -> dict[str, Any]:
        return {self.found[name]: value for name, value in parameter.items()}

    def _spare_marks(self, name: str) -> None:
        missing = self._missing[name]
        marks = marks_that_are_values(
            self.table, self.table[name], missing, name == self.target, self._gaps
        )
        self._missing[name] = replace(missing, spared=[*missing.spared, *marks])

    def _settle_case(self) -> None:
        match_case = self._by_column(self.settings.match_case)
        for name, kind in self.kinds.items():
            if kind == "category":
                cells = present(self.table[name], kind, self._missing[name])
                cased = cased_spellings(
                    self.table, cells, name == self.target, match_case.get(name)
                )
                self._unfitted[name] = Column(name, kind, categories=cased)

    def _ask_about_class_codes(self) -> None:
        names = (name for name in self._unfitted if name != self.target)
        target = self.values(self.target)
        if are_class_codes(target, map(self.values, islice(names, MOST_INPUTS))):
            line = f"convert.types: {{{json.dumps(self.target, ensure_ascii=False)}: "
            raise Question(
                f"{self.table.path}: {self.target} has {target.nunique():,} whole numbers, and "
                "rows with neighbouring ones are no more alike than any others",
                {
                    "if they are codes of classes": line + "category}",
                    "if they count or measure something": line + "number}",
                },
            )

    def _drop_hidden_targets(self) -> None:
        """Leave out a held-out split of the user's whose every target is -1, if train has none."""
        table, split = self.table, self.settings.split
        if not (split or table.parts) or UNLABELLED in self.settings.not_missing:
            return
        values = labels(table[self.target])
        if split:
            words = table[self.found[split]]
            sides = words.map({word: named_split([word]) for word in words.unique()})
        else:
            named = pd.Series([file_split(table.path, table.path / part) for part in table.parts])
            sides = named[values.index // PER_PART].set_axis(values.index)
        is_held_out = sides.isin(["valid", "test"])
        if is_held_out.all() or (values[~is_held_out] == UNLABELLED).any():
            return
        hidden = [
            side
            for side in ("valid", "test")
            if set(values[sides == side].unique()) - {""} == {UNLABELLED}
        ]
        if (unlabelled := sides.isin(hidden)).any():
            note(
                f"{table.path}: left out the {counted(int(unlabelled.sum()), 'row')} of "
                f"{listed(hidden)}, where every {self.target} is {UNLABELLED}, which marks no "
                "label"
            )
            table.drop(unlabelled)

    def _drop_unlabelled(self, kind: Kind, reason: str) -> None:
        table, cells = self.table, self.table[self.target]
        if kind not in ("number", "category"):
            raise UserError(
                f"{table.path}: the target {self.target} must be a number or a category, but it "
                f"is {'a date' if kind == 'date' else f'{kind} ({reason})'}"
            )
        absent = ~cells.index.isin(present(cells, kind, self._missing[self.target]).index)
        if absent.all():
            raise UserError(f"{table.path}: no row has a {self.target}")
        if absent.any():
            places = listed(
                " of ".join(map(str, it[::-1])) for it in table.spelled(cells.index[absent])
            )
            rows = counted(int(absent.sum()), "row")
            note(f"{table.path}: left out {rows} with no {self.target}: {table.place} {places}")
            table.drop(absent)

    def unfitted(self, name: str, kind: Kind | None = None) -> Column:
        """Say how the column is read, as its own type or as another."""
        if kind in (None, self.kinds[name]) and name in self._unfitted:
            return self._unfitted[name]
        return Column(name, kind or self.kinds[name])

    def values(self, name: str, kind: Kind | None = None) -> pd.Series:
        return self.unfitted(name, kind).values(self.table[name], self._missing[name])

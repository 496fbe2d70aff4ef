"""Two ways for a score to flatter: a split that ignores an id or a date, and a column that is the
answer. Each is a question for the user."""

import json
from dataclasses import replace

import numpy as np

from stagewise.core.console import Question, listed
from stagewise.core.splits import TEST, TRAIN, VALID, Samples, Sides
from stagewise.tasks.table.ingest import suspects
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.probe import (
    LATE,
    Array,
    Probe,
    folds_of,
    least_errors,
    looked_up,
    read_inputs,
    some_rows,
)
from stagewise.tasks.table.ingest.splitting import RowSplit, group_hashes
from stagewise.tasks.table.ingest.twins import input_names

# A squared error is clearly larger if it is so by a factor, by a share of the target's variance,
# and beyond the noise. Any late period differs a little, and so do the values of any category.
BY_ID, BY_DATE, BY_ID_LIKE = 1.1, 1.25, 1.5
OF_VARIANCE = 0.005
STANDARD_ERRORS = 3
GIVES_CLASS, GIVES_NUMBER = 0.95, 0.99  # of the error of guessing, that one column removes
FEWEST_ROWS = 20  # to answer, or a column could be right by luck


def refuse_leaks(columns: Columns, split: RowSplit) -> None:
    if not input_names(columns):
        return
    samples = split.samples
    if not split.repeats.by_chance:  # or any column would find a row's twin, and so its answer
        samples = replace(samples, twins=split.repeats.sets)
    if (samples.given != TRAIN).any():
        _refuse_giveaways(columns, samples, split.sides)
        return
    _refuse_flattering_split(columns, samples)
    # What only tells which customer a row is of gives nothing away.
    for name in (columns.found[name] for name in columns.settings.independent):
        if samples.group is None and columns.kinds[name] != "date":
            samples = replace(samples, group=group_hashes(columns, name))
    _refuse_giveaways(columns, samples)


def _refuse_flattering_split(columns: Columns, present: Samples) -> None:
    """Try the split with each date and id that the user has said nothing of."""
    settings = columns.settings
    taken = {columns.found[name] for name in (settings.target, settings.time) if name}
    answered = {columns.found[name] for name in settings.independent}
    names = [name for name in columns.table.columns if name not in taken]
    dates, ids, id_like = suspects.dates(columns, names), list[str](), list[str]()
    if present.group is None:
        ids, id_like = suspects.repeated_ids(columns, [name for name in names if name not in dates])

    def also_by(name: str, samples: Samples) -> Samples:
        if name in dates:
            return replace(samples, time=columns.values(name).to_numpy())
        return replace(samples, group=group_hashes(columns, name))

    def rises(names: list[str], least: float) -> dict[str, float]:
        tried = (name for name in names if name not in answered)
        found = {name: _rise(columns, name, present, also_by(name, present)) for name in tried}
        return {name: factor for name, factor in found.items() if factor > least}

    by_group = rises(ids, BY_ID)
    if not by_group and answered <= set(dates):  # or an age would be asked about after its customer
        by_group = rises(id_like, BY_ID_LIKE)
    by_time = rises(dates, BY_DATE) if present.time is None else {}
    if factors := by_group | by_time:
        strictest = present
        for name in (*list(by_group)[:1], *list(by_time)[:1]):
            strictest = also_by(name, strictest)
        _refuse_giveaways(columns, strictest)  # as beside one, any error is a large factor
        lines = {f"a new {name}": f"convert.group: {_typed(name)}" for name in by_group}
        lines |= {f"a later {name}": f"convert.time: {_typed(name)}" for name in by_time}
        both = ", ".join(map(_typed, [*settings.independent, *factors]))
        lines[f"the same {' and '.join(factors)} as these"] = f"convert.independent: [{both}]"
        sizes = listed(f"{factor:.1f} times as large by {name}" for name, factor in factors.items())
        raise Question(
            f"{columns.table.path}: the score depends on how the rows are split, as a quick "
            f"rival's squared error is {sizes}. Answer in params.yaml:",
            {f"if the rows to predict will have {rows}": line for rows, line in lines.items()},
        )


def _rise(columns: Columns, name: str, present: Samples, other: Samples) -> float:
    """Give the factor by which the other split raises the same rows' error, or 1 if unclear."""
    rows, adds_time = some_rows(len(other.given), other.group), other.time is not present.time
    probe, folds = Probe(columns, rows), folds_of(other[rows])
    mixed = [probe.residuals(folds_of(present[rows], dropped=LATE * adds_time))]
    apart = [probe.residuals(folds), probe.residuals_of_mean(folds)]
    if adds_time:
        apart.append(probe.residuals(folds, with_trend=True))
    elif other.group is not None and columns.kinds[name] != "ignored":
        mixed.append(looked_up(apart[0], other.group[rows]))
    before, after = least_errors(mixed), least_errors(apart)
    both = ~np.isnan(before + after)
    if both.sum() < FEWEST_ROWS:
        return 1
    rises = (after - before)[both]
    noise = STANDARD_ERRORS * rises.std() / len(rises) ** 0.5
    if rises.mean() <= max(OF_VARIANCE * probe.variance, noise):
        return 1
    return float(1 + rises.mean() / max(before[both].mean(), 1e-3 * probe.variance))


def _refuse_giveaways(columns: Columns, samples: Samples, own_sides: Sides | None = None) -> None:
    """Answer each row by the nearest known rows in one input, for each input in turn."""
    rows = some_rows(len(samples.given), samples.group)
    inputs, target = read_inputs(columns, rows), columns.values(columns.target).iloc[rows]
    if own_sides is None:
        folds = folds_of(samples[rows])
    else:
        folds = [(own_sides[rows] == TRAIN, np.isin(own_sides[rows], (VALID, TEST)))]
    settings, is_number = columns.settings, target.dtype == float
    # A number counts by its rank, so that a few large values do not decide.
    answers = target.rank(pct=True).to_numpy() if is_number else target.factorize()[0]
    folds = [fold for fold in folds if fold[0].any()]
    if sum(asked.sum() for _, asked in folds) < FEWEST_ROWS:
        return

    def error(values: Array) -> float:
        total = 0.0
        for known, asked in folds:
            said = _nearest(values[known], answers[known], values[asked])
            total += np.sum((said - answers[asked]) ** 2 if is_number else said != answers[asked])
        return total

    true = np.concatenate([answers[asked] for _, asked in folds])
    if is_number:
        most = (1 - GIVES_NUMBER) * 2 * len(true) * true.var()
    else:  # less half an error, so that a few rows cannot be right by luck
        guessed_wrong = len(true) - np.square(np.bincount(true)).sum() / len(true)
        most = (1 - GIVES_CLASS) * guessed_wrong - 0.5
    named = {columns.found[name] for name in (*settings.types, *settings.independent)}
    telling = [
        name
        for name in input_names(columns)
        if name not in named and error(inputs[name].to_numpy()) < most
    ]
    if telling:
        given = [f"{_typed(name)}: {kind}" for name, kind in settings.types.items()]
        ignored = ", ".join([*given, *(f"{_typed(name)}: ignored" for name in telling)])
        used = ", ".join([*given, *(f"{_typed(name)}: {columns.kinds[name]}" for name in telling)])
        raise Question(
            f"{columns.table.path}: {listed(telling, 8)} alone "
            f"{'each gives' if telling[1:] else 'gives'} {columns.target} away. Answer in "
            "params.yaml:",
            {
                "if that is known only once the answer is": f"convert.types: {{{ignored}}}",
                "if it is known beforehand": f"convert.types: {{{used}}}",
            },
        )


def _nearest(known: Array, answers: Array, asked: Array) -> Array:
    """Give the median answer of the nearest known value, which is the majority if there is one."""
    order = np.lexsort((answers, known))
    values, starts, sizes = np.unique(known[order], return_index=True, return_counts=True)
    return answers[order[starts + sizes // 2]][((values[1:] + values[:-1]) / 2).searchsorted(asked)]


def _typed(name: str) -> str:
    """Write a column's name as params.yaml needs it."""
    is_plain = name.isidentifier() and name.lower() not in ("true", "false", "null")
    return name if is_plain else json.dumps(name, ensure_ascii=False)

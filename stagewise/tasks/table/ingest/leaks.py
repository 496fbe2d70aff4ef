"""Two ways for a score to flatter: a split that ignores an id or a date, and a column that is the
answer. Each is a question for the user."""

import json
import re
from dataclasses import replace
from heapq import nlargest

import numpy as np
import pandas as pd

from stagewise.core.console import Question, listed
from stagewise.core.splits import SPLITS, TEST, TRAIN, VALID, Samples, Sides
from stagewise.tasks.table.ingest.columns import Columns
from stagewise.tasks.table.ingest.kinds import GLANCE, ID_NAME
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
from stagewise.tasks.table.ingest.splits import RowSplit, group_hashes, input_names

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
    dates, ids, id_like = date_columns(columns, names), list[str](), list[str]()
    if present.group is None:
        ids, id_like = repeated_ids(columns, [name for name in names if name not in dates])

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


def date_columns(columns: Columns, names: list[str]) -> list[str]:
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

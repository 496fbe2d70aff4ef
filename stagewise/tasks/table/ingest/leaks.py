"""Questions about what would flatter a score: a split blind to an id or a date, and a giveaway."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from heapq import nlargest
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.console import Question, listed
from stagewise.core.fold_paths import FOLD
from stagewise.core.splits import SPLITS, TEST, TRAIN, VALID, Samples, Sides, split_samples
from stagewise.tasks.table.ingest.columns import Columns, Mask
from stagewise.tasks.table.ingest.kinds import GLANCE, ID_NAME
from stagewise.tasks.table.ingest.splits import RowSplit, group_hashes
from stagewise.tasks.table.rows import CYCLES
from stagewise.tasks.table.text import Fold, answers_for_text, fit_text

# A quick model on some of the rows, which shows what a way of splitting is worth

Array = NDArray[Any]
FOLDS = 3
LATE = 0.3  # the share of the rows that a split by time asks
MOST_ROWS, FEWEST_GROUPS = 6000, 100
TREES = 30
MOST_FEATURES = 16  # that a tree tries at each branch
MOST_CLASSES = 20  # the rarer ones count as one
# For target encoding, in which a row gets its category's mean answer:
FEWEST_CATEGORIES = 5
MOST_ENCODED_CLASSES = 3
PARTS = 10  # of the rows; those of a row's own part do not count for its means


def draw_rows(count: int, group: Array | None) -> NDArray[np.intp]:
    """Draw the rows to probe, and as far as can be whole groups."""
    rows = np.arange(count)
    if group is not None and count > MOST_ROWS:
        groups = np.unique(group)  # which are hashes, so the first are a random choice
        last = max(np.sort(group)[MOST_ROWS], groups[:FEWEST_GROUPS][-1])
        rows = rows[group <= last]
    return np.sort(np.random.default_rng(0).permutation(rows)[:MOST_ROWS])


def folds_of(samples: Samples, dropped: float = 0, count: int = FOLDS) -> list[Fold]:
    """Divide the rows as the splitter would, `count` times, so that as many as can be are asked.

    A random share of `dropped` teaches nothing, as the latest rows do not in a split by time.
    """
    rows = len(samples.given)
    rng = np.random.default_rng(0)
    units: Array = np.arange(rows)
    if samples.group is not None:
        units = samples.group
    elif samples.twins is not None:
        units = samples.twins
    distinct, codes = np.unique(units, return_inverse=True)
    fold = rng.permutation(len(distinct))[codes] % count
    known, asked = rng.random(rows) >= dropped, np.ones(rows, bool)
    if samples.time is not None:
        by_time = split_samples(replace(samples, group=None), 0, LATE)
        known, asked = by_time == TRAIN, by_time == TEST
    return [(known & (fold != number), asked & (fold == number)) for number in range(count)]


def read_inputs(columns: Columns, rows: NDArray[np.intp]) -> pd.DataFrame:
    """Read those rows' inputs as numbers: a category as a code, and a gap as the least value."""
    inputs = {}
    for name in columns.inputs:
        values = columns.values(name).iloc[rows]
        numbers = values.to_numpy() if values.dtype == float else values.factorize(sort=True)[0]
        least = np.nanmin(numbers, initial=0)
        inputs[name] = np.nan_to_num(numbers, nan=2 * least - 1).astype(float)
    return pd.DataFrame(inputs, rows)


def corrected_by_group(residuals: Array, group: Array) -> Array:
    """Correct each residual by the others of its group, as a model that is given the id can."""
    by_group = pd.DataFrame(residuals).groupby(group)
    others = by_group.transform("sum").to_numpy() - residuals
    return np.asarray(residuals - others / by_group.transform("count").to_numpy().clip(1))


def least_errors(tries: list[Array]) -> Array:
    """Give each row's squared error, for classes Brier's, of the residuals that do best."""
    errors = [np.square(residuals).sum(axis=1) for residuals in tries]
    return np.asarray(min(errors, key=np.nansum))


class Probe:
    """Randomised trees, which learn what can be learnt and remember the rest.

    A network has an embedding for each category, so the trees get each category's mean answer.
    """

    def __init__(self, columns: Columns, rows: NDArray[np.intp]) -> None:
        inputs = read_inputs(columns, rows)
        seasons, self.categories = [], []
        for name, values in inputs.items():
            if columns.kinds[name] == "date":
                seasons += [values % cycle for cycle in CYCLES]
            elif columns.kinds[name] == "category" and values.max() >= FEWEST_CATEGORIES:
                self.categories.append(values.to_numpy(int))
        self.inputs = pd.concat([inputs, *seasons], axis=1).rank(pct=True).to_numpy(np.float32)
        self.texts = [columns.values(name).iloc[rows].tolist() for name in columns.texts]

        target = columns.values(columns.target).iloc[rows]
        self.text_answers = answers_for_text(target)
        self.is_number = target.dtype == float
        if self.is_number:
            self.answers = target.clip(*target.quantile([0.01, 0.99])).to_numpy()[:, None]
        else:
            common = target.value_counts().index[:MOST_CLASSES]
            self.answers = np.column_stack([target == name for name in common]).astype(float)
        self.variance = float(self.answers.var(axis=0).sum())

    def residuals_of_mean(self, folds: list[Fold]) -> Array:
        """Always answer the mean, which beats trees that learn only noise."""
        residuals = np.full(self.answers.shape, np.nan)
        for known, asked in folds:
            if known.any():
                residuals[asked] = self.answers[asked] - self.answers[known].mean(axis=0)
        return residuals

    def residuals(self, folds: list[Fold], with_trend: bool = False) -> Array:
        """Give each row's answer less the trees', as [row, class], or NaN if it is not asked.

        Trees cannot carry a steady trend on in time, as a network can. With `with_trend`, they
        learn only what a linear model leaves.
        """
        # Imported here, as it takes a second, which most tables are spared.
        from sklearn.ensemble import ExtraTreesRegressor
        from sklearn.linear_model import Ridge

        answers = self.answers
        residuals = np.full(answers.shape, np.nan)
        for known, asked in folds:
            if not (known.any() and asked.any()):
                continue
            means, scores = self._category_means(known), self._text_scores(known)
            inputs = np.column_stack([self.inputs, *means, *scores])
            trend = np.zeros_like(answers)
            if with_trend:
                linear = Ridge().fit(inputs[known], answers[known])
                trend = linear.predict(inputs).reshape(answers.shape)
                if not self.is_number:
                    trend = trend.clip(0, 1)
            features = min(inputs.shape[1], MOST_FEATURES)
            trees = ExtraTreesRegressor(
                TREES, min_samples_leaf=2, max_features=features, random_state=0
            )
            trees.fit(inputs[known], (answers - trend)[known].squeeze())
            predicted = trend[asked] + trees.predict(inputs[asked]).reshape(asked.sum(), -1)
            residuals[asked] = answers[asked] - predicted
        return residuals

    def _text_scores(self, known: Mask) -> Iterator[Array]:
        """Score each text by the known rows, and one of those by their other half."""
        is_even = np.arange(len(known)) % 2 == 0
        halves = [(known & half, ~half) for half in (is_even, ~is_even) if (known & half).any()]
        for texts in self.texts:
            yield fit_text(texts, self.text_answers, halves)[1]

    def _category_means(self, known: Mask) -> Iterator[Array]:
        """Give each row the mean answer of other known rows in its category, shrunk to 0."""
        centred = (self.answers - self.answers[known].mean(axis=0))[:, :MOST_ENCODED_CLASSES]
        parts = np.random.default_rng(0).integers(PARTS, size=len(known))
        for codes in self.categories:
            sums = np.zeros((codes.max() + 1, PARTS, centred.shape[1]))
            counts = np.zeros((codes.max() + 1, PARTS, 1))
            np.add.at(sums, (codes[known], parts[known]), centred[known])
            np.add.at(counts, (codes[known], parts[known]), 1)
            others_sum = sums.sum(axis=1)[codes] - sums[codes, parts]
            others_count = counts.sum(axis=1)[codes] - counts[codes, parts]
            yield others_sum / (others_count + 1)


# The checks

# A squared error is clearly larger if it is so by a factor, by a share of the target's variance,
# and beyond the noise. Any late period differs a little, and so do the values of any category.
BY_ID, BY_DATE, BY_ID_LIKE = 1.1, 1.25, 1.5
OF_VARIANCE = 0.005
STANDARD_ERRORS = 3
GIVES_CLASS, GIVES_NUMBER = 0.95, 0.99  # of the error of guessing, that one column removes
FEWEST_ROWS = 20  # to answer, or a column could be right by luck


def refuse_leaks(columns: Columns, split: RowSplit) -> None:
    """Ask the user if the score would depend on the way of splitting, or on a giveaway column."""
    if (
        not (columns.inputs or columns.texts) or FOLD
    ):  # the project's own split has been asked about
        return
    samples = split.samples
    if not split.repeats.by_chance:  # or any column would find a row's twin, and so its answer
        samples = replace(samples, twins=split.repeats.sets)
    if (samples.given != TRAIN).any():
        _refuse_giveaways(columns, samples, split.sides)
        return
    _refuse_flattering_split(columns, samples)
    # What only tells which customer a row is of gives nothing away.
    for named in columns.settings.independent:
        name = columns.found[named]
        if samples.group is None and columns.kinds[name] != "date":
            samples = replace(samples, group=group_hashes(columns, name))
    _refuse_giveaways(columns, samples)


def _in_yaml(name: str) -> str:
    is_plain = name.isidentifier() and name.lower() not in ("true", "false", "null")
    return name if is_plain else json.dumps(name, ensure_ascii=False)


# A split that flatters


def _refuse_flattering_split(columns: Columns, samples: Samples) -> None:
    """Try the split with each date and id that the user has said nothing of."""
    settings = columns.settings
    taken = {columns.found[name] for name in (settings.target, settings.time) if name}
    answered = {columns.found[name] for name in settings.independent}
    names = [name for name in columns.table.columns if name not in taken]
    dates = _date_columns(columns, names)
    ids, id_like = list[str](), list[str]()
    if samples.group is None:
        ids, id_like = _id_columns(columns, [name for name in names if name not in dates])

    def also_by(name: str, split: Samples) -> Samples:
        if name in dates:
            return replace(split, time=columns.values(name).to_numpy())
        return replace(split, group=group_hashes(columns, name))

    def clear_rises(suspects: list[str], least: float) -> dict[str, float]:
        factors = {
            name: _rise_of_error(columns, name, samples, also_by(name, samples))
            for name in suspects
            if name not in answered
        }
        return {name: factor for name, factor in factors.items() if factor > least}

    by_group = clear_rises(ids, BY_ID)
    if not by_group and answered <= set(dates):  # or an age would be asked about after its customer
        by_group = clear_rises(id_like, BY_ID_LIKE)
    by_time = clear_rises(dates, BY_DATE) if samples.time is None else {}
    if not by_group and not by_time:
        return

    # Beside a giveaway any error is a large factor, so that question comes first.
    strictest = samples
    for name in list(by_group)[:1] + list(by_time)[:1]:
        strictest = also_by(name, strictest)
    _refuse_giveaways(columns, strictest)
    raise _question_of_split(columns, by_group, by_time)


def _question_of_split(
    columns: Columns, by_group: dict[str, float], by_time: dict[str, float]
) -> Question:
    factors = by_group | by_time
    lines = {f"a new {name}": f"convert.group: {_in_yaml(name)}" for name in by_group}
    lines |= {f"a later {name}": f"convert.time: {_in_yaml(name)}" for name in by_time}
    independent = ", ".join(map(_in_yaml, [*columns.settings.independent, *factors]))
    lines[f"the same {' and '.join(factors)} as these"] = f"convert.independent: [{independent}]"
    sizes = listed(f"{factor:.1f} times as large by {name}" for name, factor in factors.items())
    return Question(
        f"{columns.table.path}: the score depends on how the rows are split, as a quick "
        f"rival's squared error is {sizes}. Answer in params.yaml:",
        {f"if the rows to predict will have {rows}": line for rows, line in lines.items()},
    )


def _rise_of_error(columns: Columns, name: str, current: Samples, stricter: Samples) -> float:
    """Give the factor by which the stricter split raises the same rows' error, or 1 if unclear."""
    rows = draw_rows(len(stricter.given), stricter.group)
    probe = Probe(columns, rows)
    adds_time = stricter.time is not current.time
    stricter_folds = folds_of(stricter[rows])

    # Each split is judged by the best of several ways to answer.
    mixed = [probe.residuals(folds_of(current[rows], dropped=LATE if adds_time else 0))]
    apart = [probe.residuals(stricter_folds), probe.residuals_of_mean(stricter_folds)]
    if adds_time:
        apart.append(probe.residuals(stricter_folds, with_trend=True))
    elif stricter.group is not None and name in columns.inputs:
        mixed.append(corrected_by_group(apart[0], stricter.group[rows]))
    before, after = least_errors(mixed), least_errors(apart)

    in_both = ~np.isnan(before + after)
    if in_both.sum() < FEWEST_ROWS:
        return 1
    rises = (after - before)[in_both]
    noise = STANDARD_ERRORS * rises.std() / len(rises) ** 0.5
    if rises.mean() <= max(OF_VARIANCE * probe.variance, noise):
        return 1
    return float(1 + rises.mean() / max(before[in_both].mean(), 1e-3 * probe.variance))


# The columns that may have to decide the split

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
EXPLAINED, EXPLAINED_BY_FEW = 0.05, 0.2  # of the target's variance, by a column like an id
MOST_TRIED = 3  # columns of each sort
LEAST_STAMP = 1e7  # as 20221210 and Unix times are larger


def _id_columns(columns: Columns, names: list[str]) -> tuple[list[str], list[str]]:
    """List the likeliest columns that are named or numbered like ids, and those that behave so."""
    target = columns.values(columns.target)
    fewest = FEWEST_VALUES if target.dtype == float else max(FEWEST_VALUES, target.nunique() + 1)
    ids, id_like = {}, {}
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
        has_codes = is_whole or filled.head(GLANCE).str.fullmatch(CODE).all()
        is_coded = has_codes and len(sizes) >= FEWEST_CODES and not COUNT_NAME.fullmatch(name)
        has_many = len(sizes) >= MANY_VALUES
        is_spread = sizes.max() < len(cells) / FEWEST_VALUES
        if not (is_named or (is_spread and (is_coded or has_many))):
            continue

        values = pd.to_numeric(filled, errors="coerce") if is_whole else filled
        share = _unordered_share(values, target)
        is_in_blocks = is_coded and (filled != filled.shift()).sum() == len(sizes)
        if is_named or (is_in_blocks and (not is_whole or values.min() <= 1)):
            ids[name] = share
        elif share > (EXPLAINED if has_many else EXPLAINED_BY_FEW):
            id_like[name] = share
    return _likeliest(ids), _likeliest(id_like)


def _likeliest(shares: dict[str, float]) -> list[str]:
    return nlargest(MOST_TRIED, shares, key=lambda name: shares[name])


def _unordered_share(values: pd.Series, target: pd.Series) -> float:
    """Estimate the share of the target's variance that goes with a value, and not with the next.

    It is near 0 for an age or a count, as neighbouring values then have like targets.
    """
    if target.dtype == float:
        answers = [target.rank(pct=True)]
    else:
        common = target.value_counts().index[:MOST_CLASSES]
        answers = [(target == name).astype(float) for name in common]
    codes = pd.Series(values.factorize(sort=True)[0], values.index).where(values.notna())
    explained = total = 0.0
    for answer in answers:
        by_value = answer.groupby(codes).agg(["mean", "var", "size"])
        within = np.average(by_value["var"].fillna(0), weights=by_value["size"] - 1 + 1e-9)
        noise = within * (1 / by_value["size"]).mean()
        explained += (by_value["mean"].diff() ** 2).mean() / 2 - noise
        total += answer.var()
    return explained / total if total else 0.0


def _date_columns(columns: Columns, names: list[str]) -> list[str]:
    """List the dates, and the numbers that are named like a time and run like one."""
    names = [name for name in names if not BIRTH.search(name)]
    dates = [name for name in names if columns.kinds[name] == "date"]
    numbers = [name for name in names if columns.kinds[name] == "number"]
    dates += [name for name in numbers if _counts_time(columns, name)]
    return dates[:MOST_TRIED]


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


# A column that gives the target away


def _refuse_giveaways(columns: Columns, samples: Samples, given_sides: Sides | None = None) -> None:
    """Answer each row by the nearest known rows in one input, for each input in turn."""
    rows = draw_rows(len(samples.given), samples.group)
    if given_sides is None:
        folds = folds_of(samples[rows])
    else:
        folds = [(given_sides[rows] == TRAIN, np.isin(given_sides[rows], (VALID, TEST)))]
    folds = [(known, asked) for known, asked in folds if known.any()]
    if sum(asked.sum() for _, asked in folds) < FEWEST_ROWS:
        return

    target = columns.values(columns.target).iloc[rows]
    is_number = target.dtype == float
    # A number counts by its rank, so that a few large values do not decide.
    answers = target.rank(pct=True).to_numpy() if is_number else target.factorize()[0]
    true = np.concatenate([answers[asked] for _, asked in folds])
    if is_number:
        most_error = (1 - GIVES_NUMBER) * 2 * len(true) * true.var()
    else:  # less half an error, so that a few rows cannot be right by luck
        guessed_wrong = len(true) - np.square(np.bincount(true)).sum() / len(true)
        most_error = (1 - GIVES_CLASS) * guessed_wrong - 0.5

    def error(values: Array) -> float:
        total = 0.0
        for known, asked in folds:
            wrong_by = _nearest(values[known], answers[known], values[asked]) - answers[asked]
            total += np.sum(wrong_by**2 if is_number else wrong_by != 0)
        return total

    settings = columns.settings
    answered = {columns.found[name] for name in (*settings.types, *settings.independent)}
    giveaways = [
        name
        for name, values in read_inputs(columns, rows).items()
        if name not in answered and error(values.to_numpy()) < most_error
    ]
    for name in columns.texts:
        if name not in answered and [name] != [*columns.inputs, *columns.texts]:
            texts = columns.values(name).iloc[rows].tolist()
            if _error_by_text(texts, answers, is_number, folds) < most_error:
                giveaways.append(name)
    if giveaways:
        raise _question_of_giveaways(columns, giveaways)


def _error_by_text(texts: list[str], answers: Array, is_number: bool, folds: list[Fold]) -> float:
    """Sum the squared errors of ranks, or count wrong classes. The rarer of many count as one."""
    if is_number:
        targets = answers[:, None]
    else:
        commonest = np.argsort(-np.bincount(answers), kind="stable")[:MOST_CLASSES]
        targets = answers[:, None] == commonest
        targets = np.column_stack([targets, ~targets.any(axis=1)]).astype(float)
    _, scores = fit_text(texts, targets, folds)
    total = 0.0
    for known, asked in folds:
        said = scores[asked] + targets[known].mean(axis=0)
        if is_number:
            total += np.square(said - targets[asked]).sum()
        else:
            total += (said.argmax(axis=1) != targets[asked].argmax(axis=1)).sum()
    return total


def _question_of_giveaways(columns: Columns, names: list[str]) -> Question:
    def line(kinds: dict[str, str]) -> str:
        types = {**columns.settings.types, **kinds}
        entries = ", ".join(f"{_in_yaml(name)}: {kind}" for name, kind in types.items())
        return f"convert.types: {{{entries}}}"

    gives = "each gives" if len(names) > 1 else "gives"
    return Question(
        f"{columns.table.path}: {listed(names, 8)} alone {gives} {columns.target} away. Answer in "
        "params.yaml:",
        {
            "if that is known only once the answer is": line(dict.fromkeys(names, "ignored")),
            "if it is known beforehand": line({name: columns.kinds[name] for name in names}),
        },
    )


def _nearest(known: Array, answers: Array, asked: Array) -> Array:
    """Give the median answer of the nearest known value, which is the majority if there is one."""
    order = np.lexsort((answers, known))
    values, starts, sizes = np.unique(known[order], return_index=True, return_counts=True)
    medians = answers[order[starts + sizes // 2]]
    midpoints = (values[1:] + values[:-1]) / 2
    return medians[midpoints.searchsorted(asked)]

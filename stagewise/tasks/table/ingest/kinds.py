"""What a column holds: its kind, which cells are one category, and whether numbers are codes."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagewise.core.console import Question, counted, listed
from stagewise.io.terms import UNSPACED
from stagewise.tasks.table.cells import (
    DURATION,
    STYLES,
    Missing,
    label,
    labels,
    may_lack_years,
    parse,
    present,
    spelling,
)
from stagewise.tasks.table.ingest.options import line_for_column
from stagewise.tasks.table.ingest.readers import Stated, Table
from stagewise.tasks.table.rows import Kind

Guess = tuple[Kind, str]  # with the reason, where it is not plain

GLANCE = 2000  # cells, from all through the column
FEW = 20  # distinct values
FEW_MISTAKES = 3  # distinct texts among numbers
MOST_CLASSES = 1000
ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|uuid)$|^_*index(_level_\d+__)?$|^unnamed)|[a-z]I[dD]$")
SEVERAL_WORDS = rf"\s|[{UNSPACED}]"
PROSE_WORDS = 5  # in a text that is no name of a category, though it repeats
WHOLE_NUMBER = r"[-+]?\d+([.,]00?)?"
IN_SECONDS = "in seconds"  # the reason that marks a column of durations


def guess_kind(cells: pd.Series, stated: Stated | None, missing: Missing, is_target: bool) -> Guess:
    """Tell what a column holds, by what its file says and by its cells."""
    filled = present(cells, "number", missing)
    if filled.empty and present(cells, "category", missing).empty:
        marks = listed(map(repr, cells[cells != ""].unique()))
        return "ignored", f"only {marks}, which counts as missing" if marks else "empty"
    glance, distinct = glance_at(filled), filled.nunique()
    has_few = distinct <= min(FEW, len(filled) / 4)
    is_unique = distinct == len(filled) > 1
    is_named_id = bool(ID_NAME.search(str(cells.name)))

    if _are_mostly_numbers(glance, has_few):
        if glance.str.match(DURATION).mean() > 0.5:
            return ("category", "") if has_few else ("number", IN_SECONDS)
        if not glance.str.fullmatch(WHOLE_NUMBER).all():
            return ("category", "") if stated == "category" else ("number", "")
        if stated in ("text", "category") and distinct <= len(filled) / 2:
            return "category", "stored as text"
        has_leading_zeros = glance.str.match(r"0\d\d").any()
        if is_target:
            if has_few:
                return "category", "a few whole numbers"
            if has_leading_zeros and distinct <= len(filled) / 4:
                return "category", "codes with leading zeros"
            return "number", ""
        if is_unique and is_named_id:
            return "ignored", "an id"
        if is_unique and _counts_up(filled):
            return "ignored", "it numbers the rows"
        if not is_named_id and not has_leading_zeros:
            return "number", ""
    elif len(unread(glance, "date")) < len(glance) * 0.1 and not may_lack_years(glance):
        return "date", ""

    if not is_target and (is_unique or labels(filled).nunique() > max(FEW, len(filled) / 2)):
        if stated == "nested":
            return "ignored", "lists or objects"
        if is_named_id:
            return "ignored", "an id"
        if glance.str.contains(SEVERAL_WORDS).mean() > 0.5:
            return "text", ""
        return "ignored", f"{distinct:,} different texts, such as {filled.iloc[0][:30]!r}"
    is_prose = distinct > MOST_CLASSES and glance.str.count(" ").median() >= PROSE_WORDS - 1
    if is_prose and not is_target and stated != "nested":
        return "text", ""
    return "category", ""


def glance_at(cells: pd.Series) -> pd.Series:
    return cells.iloc[:: len(cells) // GLANCE + 1]


def unread(cells: pd.Series, kind: Kind) -> pd.Series:
    """Keep the cells that no style reads."""
    is_unread = np.ones(len(cells), bool)
    for style in STYLES[kind]:
        if is_unread.any():
            is_unread &= np.isnan(parse(cells, kind, style).to_numpy())
    return cells if is_unread.all() else cells[is_unread]


def are_all(cells: pd.Series, kind: Kind) -> bool:
    """Tell whether there are cells, and each is a number, or each a date."""
    return len(cells) > 0 and unread(cells, kind).empty


def _are_mostly_numbers(cells: pd.Series, has_few_values: bool) -> bool:
    """Tell whether any text among the numbers looks like mistakes, and not like categories."""
    texts = unread(cells, "number")
    if has_few_values:
        tolerated = 0.05
    elif texts.nunique() <= FEW_MISTAKES:
        tolerated = 0.5
    else:
        tolerated = 0.1
    return len(texts) < len(cells) * tolerated


def _counts_up(whole: pd.Series) -> bool:
    """Tell whether the values count from 0 or 1 as row numbers do, and not as years do."""
    values = parse(whole, "number", "point")
    return bool(len(values) > FEW and values.min() in (0, 1) and values.max() < 1.1 * len(values))


# Whether Aa is AA, and whether NA is a value

FEWEST_ROWS = 3  # of a spelling that is more than a slip
RARE_SPELLING = 0.05  # of the rows of the commonest one
RARE_MARK = 0.02  # of all rows
YES_OR_NO = {"yes", "no", "y", "n", "true", "false"}
# The marks of a missing value that are also names, or answers. No one's class is #N/A or NaN.
WORD_MARKS = r"(?i:na|n/a|n\.a\.|null)|Nan|Nat|NAT"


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
    by_label = defaultdict[str, list[str]](list)
    for text in counts.index:
        by_label[label(text)].append(text)
    varied = {word: texts for word, texts in by_label.items() if len(texts) > 1}
    if match_case:
        return [text for texts in varied.values() for text in texts]

    # Where several words come in several cases, that is just how the column was typed.
    casual = [word for word in varied if len(word) > 2 and all(map(_is_plain, varied[word]))]
    is_yes_and_no = len(by_label.keys() & YES_OR_NO) > 1
    cased = []
    for word, texts in varied.items():
        if (word in YES_OR_NO and is_yes_and_no) or (word in casual and len(casual) > 1):
            continue
        common = [text for text in texts if counts[text] >= FEWEST_ROWS]
        second_is_common = counts[texts[1]] >= RARE_SPELLING * counts[texts[0]]
        is_class_code = is_target and len(word) <= 2
        if len(common) > 1 and (second_is_common or is_class_code or len(by_label) == 1):
            cased += common

    if cased and is_target and len(by_label) > 1:
        sizes = listed((f"{text!r} in {counted(counts[text], 'row')}" for text in cased), 6)
        raise Question(
            f"{table.path}: {cells.name} has classes that differ only in case: {sizes}",
            {
                "if they are different classes": line_for_column("match_case", cells.name, "true"),
                "if they are spellings of one": line_for_column("match_case", cells.name, "false"),
            },
        )
    return cased


def _is_plain(word: str) -> bool:
    return word in (word.lower(), word.upper(), word.title(), word.capitalize())


def marks_that_are_values(
    table: Table,
    cells: pd.Series,
    missing: Missing,
    is_target: bool,
    marks_elsewhere: Callable[[], set[str]],
) -> list[str]:
    """List the marks such as NA that are a category of this column, and not a missing one.

    `marks_elsewhere` gives the table's `marks_among_numbers`, which takes a pass over all of it.
    """
    settled = set(map(label, [*missing.also, *missing.spared]))
    counts = cells[cells.str.fullmatch(WORD_MARKS)].value_counts()
    marks = [mark for mark in counts.index if label(mark) not in settled]
    if not marks:
        return []
    others = pd.Series(present(cells, "category", missing).unique())
    if are_all(others, "number"):
        return []

    values = []
    for mark in marks:
        is_like_others = _is_like(mark, others, any_length=not is_target)
        is_missing_elsewhere = mark in marks_elsewhere()
        is_common = counts[mark] >= max(FEWEST_ROWS, RARE_MARK * len(cells))
        may_be_value = is_like_others or (is_common and not is_missing_elsewhere)
        if is_like_others and not (is_target and is_missing_elsewhere):
            values.append(mark)
        elif may_be_value and is_target:
            raise Question(
                f"{table.path}: {cells.name} is {mark!r} in {counted(counts[mark], 'row')}, "
                "which may be a class or a missing value",
                {
                    "if it is a class": f"convert.not_missing: {json.dumps([mark])}",
                    "to leave those rows out": f"convert.missing: {json.dumps([mark])}",
                },
            )
        # Without empty cells, the missing value is already a category for this mark alone.
        elif may_be_value and (cells == "").any():
            values.append(mark)
    return values


def _is_like(mark: str, others: pd.Series, any_length: bool) -> bool:
    """Tell whether the other values are codes as the mark is: NA among EU and AS, Na among Cl."""
    if not mark.isalpha() or others.str.lower().isin(YES_OR_NO).all():
        return False
    if mark.istitle():  # as no program writes a missing value
        return True
    letter = "[A-Z]" if mark.isupper() else "[a-z]"
    length = "{2,5}" if any_length else "{2}"
    return bool(len(mark) == 2 and others.str.fullmatch(letter + length).mean() > 0.5)


def marks_among_numbers(table: Table) -> set[str]:
    """Find how the program that wrote the table spells a missing value, as R does with NA."""
    marks: set[str] = set()
    for name in table.columns:
        cells = table[name]
        found = set(cells[cells.str.fullmatch(WORD_MARKS)].unique()) - marks
        if found and are_all(glance_at(present(cells, "number", Missing())), "number"):
            marks |= found
    return marks


# Whether a target's whole numbers name classes, or count or measure something

ROWS_OF_A_CODE = 4  # the fewest, to know what its rows are like
FEWEST_CODES = 12
SHORT_LIST = 200  # codes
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
    if len(values) < FEWEST_CODES or len(common) < 0.8 * len(sampled) or not _may_be_codes(values):
        return False
    # A list of prices follows the article's name in no order either.
    is_price_list = np.isin(values % 10, (0, 5, 9)).mean() > 0.8 and np.ptp(np.diff(values)) > 0

    # The mean squared difference of neighbouring values, that of any two, and the first's variance.
    adjacent = overall = variance = 0.0
    for column in inputs:
        if is_price_list and column.dtype != float:
            continue
        for feature in _features(column[common.index]):
            means = np.bincount(codes, feature) / sizes
            within = np.square(feature - means[codes]).sum() / (len(codes) - len(values))
            between = (sizes * np.square(means - feature.mean())).sum() / (len(values) - 1)
            # Inputs that say nothing of the target would only add their noise.
            if between <= within * (1 + 3 * np.sqrt(2 / len(values))):
                continue
            noise = within / sizes  # the variance of each mean
            pair_noise = noise[1:] + noise[:-1]
            adjacent += np.mean(np.square(np.diff(means)) - pair_noise)
            overall += 2 * (means.var(ddof=1) - noise.mean())
            variance += 3 * np.square(pair_noise).mean() / len(pair_noise)
    return bool(adjacent > max(UNORDERED * overall, CLEARLY * np.sqrt(variance)))


def _may_be_codes(values: NDArray[np.float64]) -> bool:
    """Tell whether the values are counted off, or are a short list with one number of digits."""
    if len(values) > np.ptp(values) / 2:
        return True
    by_digits = np.bincount([len(f"{value:.0f}") for value in values])
    is_one_length = by_digits.max() >= 0.8 * len(values)
    return bool(values[0] > 0 and len(values) <= SHORT_LIST and is_one_length)


def _features(column: pd.Series) -> Iterator[NDArray[np.float64]]:
    """Yield a number's ranks, or a flag for each category. A column's variance is at most 1."""
    if column.dtype == float:
        yield (column.rank(pct=True).fillna(0.5) * np.sqrt(12)).to_numpy()
    else:
        for category in column.value_counts().index[:MOST_CATEGORIES]:
            yield (column == category).to_numpy(float)

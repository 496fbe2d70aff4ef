"""Which test samples changed between two sides. It shows the user's data, so it stays local."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stagewise.core.console import UserError, counted, listed
from stagewise.io.tables import unescaped
from stagewise.report.cache import cached_file
from stagewise.report.markup import code, table
from stagewise.report.results import Side
from stagewise.report.revision import Corrupt
from stagewise.report.staleness import read_pipeline

if TYPE_CHECKING:
    from pandas import DataFrame, Series

SHOWN = 5  # rows of a table, and tags in a cell
FEW = 5  # samples: a smaller class, tag or group is listed after all others
ROUNDING = 1e-6  # of a loss
PARSED_AT_ONCE = 500  # documents
NUMBERS = "loss", "confidence"
TEXTS = "id", "truth", "prediction", "kind", "group"


def changed_samples(base: Side, head: Side, paths: Sequence[Path]) -> str:
    """Say in Markdown which samples, and which classes, tags or groups of them, moved most.

    `paths` are files of `save_samples`. It says nothing if nothing changed, or a file is not here.
    """
    try:
        before, after = _files(base, paths), _files(head, paths)
        if not before or not after or before == after:
            return ""
        return "\n\n".join(_paragraphs(_read(before), _read(after), (base.name, head.name)))
    except (Corrupt, UserError, OSError, ValueError, LookupError, TypeError, ImportError):
        return ""


def _files(side: Side, paths: Sequence[Path]) -> list[Path]:
    """Find all of a side's files, or none. A side with fewer folds has no output for the rest."""
    if not side.results:  # then dvc.lock may be of another run than the metrics
        return []
    outs, files = read_pipeline(side.revision).outs, []
    for path in paths:
        if any(map(path.is_relative_to, outs)):
            if not (file := cached_file(side.revision, outs, path)):
                return []
            files.append(file)
    return files


def _read(files: Sequence[Path]) -> DataFrame:
    import pandas as pd  # which the workflow does not install

    types = dict.fromkeys(TEXTS, "str") | dict.fromkeys(NUMBERS, "float64")
    blanks = dict.fromkeys(NUMBERS, "")
    parts = [pd.read_csv(it, dtype=types, keep_default_na=False, na_values=blanks) for it in files]
    rows = pd.concat(parts, ignore_index=True).dropna(subset="loss")
    # Where an id repeats, as a position does in each fold, the first pairs with the first.
    return rows.assign(repeat=rows.groupby("id", sort=False).cumcount())


def _paragraphs(before: DataFrame, after: DataFrame, names: tuple[str, str]) -> Iterator[str]:
    shared = after.merge(before, on=["id", "repeat", "kind"], suffixes=("", "_before"))
    if shared.empty:
        return
    pairs = shared[_has_same_truth(shared)]
    is_same = np.isclose(pairs.loss, pairs.loss_before, rtol=ROUNDING, atol=0)
    pairs = pairs.assign(change=(pairs.loss - pairs.loss_before).mask(is_same, 0))
    worse, better = pairs[pairs.change > 0], pairs[pairs.change < 0]
    classified = pairs[pairs.kind == "class"]
    was_right = classified.prediction_before == classified.truth
    is_right = classified.prediction == classified.truth
    if is_same.all() and was_right.equals(is_right):
        return

    summary = f"Of {counted(len(pairs), 'test sample')}, the loss rose for {len(worse):,} and "
    summary += f"fell for {len(better):,}."
    if len(classified):
        lost, won = (was_right & ~is_right).sum(), (is_right & ~was_right).sum()
        summary += f" {lost:,} became wrong, and {won:,} became right."
        summary += " A percentage is the probability of the answer; with a threshold it can be low."
    if alone := len(before) + len(after) - 2 * len(shared):
        summary += f" Left out: {alone:,} that only one side has."
    if relabelled := len(shared) - len(pairs):
        summary += (
            f" Left out: {relabelled:,} with another truth on each side. If the ids are positions "
            "and the data have moved, the other pairs are wrong too."
        )
    yield summary

    if len(worse):
        yield _sample_table("most worse", worse.nlargest(SHOWN, "change"), names)
    if len(better):
        yield _sample_table("most better", better.nsmallest(SHOWN, "change"), names)
    for title, measure, moves in (
        ("class", "mean loss", _mean_losses(classified, "truth")),
        ("tag", "F1", _tag_scores(pairs[pairs.kind == "labels"])),
        ("group", "mean loss", _mean_losses(pairs[pairs.group != ""], "group")),
    ):
        if moves:
            yield _move_table(title, measure, moves, names)


def _has_same_truth(pairs: DataFrame) -> Series:
    """Compare the truths. A table's numbers are rounded by a scale that follows its train split."""
    is_same = pairs.truth == pairs.truth_before
    if is_same.all() or (pairs.kind != "number").any():
        return is_same
    now, then = pairs.truth.astype(float), pairs.truth_before.astype(float)
    return is_same | np.isclose(now, then, rtol=ROUNDING, atol=1e-4 * now.std(ddof=0))


# The samples


def _sample_table(title: str, pairs: DataFrame, names: tuple[str, str]) -> str:
    rows = [[title, "truth", *names, "loss"]]
    for pair in pairs.itertuples():
        if pair.kind == "labels":
            answers = _tag_cells(pair)
        else:
            answers = [
                _answer(pair.truth, pair.kind, math.nan),
                _answer(pair.prediction_before, pair.kind, pair.confidence_before),
                _answer(pair.prediction, pair.kind, pair.confidence),
            ]
        loss = f"{pair.loss_before:.4g} → {pair.loss:.4g}"
        rows.append([code(unescaped(pair.id)), *answers, loss])
    if not any(any(row[1:-1]) for row in rows[1:]):  # a task that gives only losses
        rows = [[row[0], row[-1]] for row in rows]
    return table(rows, right=[len(rows[0]) - 1])


def _answer(text: str, kind: str, confidence: float) -> str:
    if not text:
        return ""
    if kind == "number":
        return f"{float(text):.6g}"
    return code(unescaped(text)) + ("" if math.isnan(confidence) else f" {confidence:.0%}")


def _tag_cells(pair: Any) -> list[str]:
    """List the true tags and both sides' tags, starting with those that the sides disagree on."""
    true, before, after = map(json.loads, (pair.truth, pair.prediction_before, pair.prediction))
    cells = []
    for tags in (true, before, after):
        ordered = sorted(tags, key=lambda tag: ((tag in before) == (tag in after), tag))
        cells.append(listed(map(code, ordered), SHOWN) or "none")
    return cells


# The classes, tags and groups


class Move(NamedTuple):
    name: str
    size: int
    before: float
    after: float

    @property
    def rank(self) -> tuple[bool, float]:
        """Weigh the change by the root of the size, as the noise of a mean falls by that."""
        return self.size >= FEW, abs(self.after - self.before) * math.sqrt(self.size)


def _mean_losses(pairs: DataFrame, column: str) -> list[Move]:
    groups = pairs.groupby(column)
    means = groups[["loss_before", "loss"]].mean().assign(samples=groups.size())
    moved = means[(groups.change.sum() != 0) & (means.samples > 1)]
    return [
        Move(unescaped(name), size, before, after)
        for name, before, after, size in moved.itertuples()
    ]


def _tag_scores(pairs: DataFrame) -> list[Move]:
    """Compute each tag's F1 on both sides. Its size is the number of documents that have it."""
    sizes = Counter[str]()
    hits, named = (Counter[str](), Counter[str]()), (Counter[str](), Counter[str]())  # by side
    for start in range(0, len(pairs), PARSED_AT_ONCE):
        part = pairs.iloc[start : start + PARSED_AT_ONCE]
        true = _lists(part.truth)
        sizes.update(chain.from_iterable(true))
        for side, cells in enumerate((part.prediction_before, part.prediction)):
            predicted = _lists(cells)
            named[side].update(chain.from_iterable(predicted))
            hits[side].update(chain.from_iterable(map(set.intersection, map(set, true), predicted)))
    moves = []
    for tag, size in sorted(sizes.items()):
        before, after = (2 * hits[side][tag] / (named[side][tag] + size) for side in (0, 1))
        if before != after and size > 1:
            moves.append(Move(tag, size, before, after))
    return moves


def _lists(cells: Series) -> list[list[str]]:
    return json.loads(f"[{','.join(cells.tolist())}]")


def _move_table(title: str, measure: str, moves: Sequence[Move], names: tuple[str, str]) -> str:
    rows = [[title, "samples", *(f"{measure}, {name}" for name in names), "difference"]]
    for name, size, before, after in sorted(moves, key=lambda move: move.rank, reverse=True)[
        :SHOWN
    ]:
        numbers = f"{size:,}", f"{before:.4g}", f"{after:.4g}", f"{after - before:+.3g}"
        rows.append([code(name), *numbers])
    return table(rows, right=range(1, 5))

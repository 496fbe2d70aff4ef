"""The rival: a linear SVM for each label, on the TF-IDF of words, punctuation and their pairs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, islice
from typing import Any
from warnings import catch_warnings

import msgspec
import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import progress
from stagewise.core.parallel import ordered_map
from stagewise.core.scores import Counts, add_up
from stagewise.core.thresholds import best_threshold, count_reaching, f1_score
from stagewise.tasks.tags.corpus import split_path
from stagewise.tasks.tags.metrics import KEPT, METRICS, OtherTags, count_outcomes
from stagewise.tasks.tags.vocabulary import WORD_OR_MARK

MOST_BYTES, MOST_DOCUMENTS = 30_000_000, 100_000  # of a split, to fit or to choose on
MOST_LABELS = 1000  # the most frequent; it never names another
MOST_WEIGHTS = 100_000_000
TRIAL_LABELS = 100  # to choose the SVM's C on; with 20, chance chose a worse one
THRESHOLDS = np.arange(-90, 51, 2) / 100
BATCH = 500

Array = NDArray[np.float32]
Targets = NDArray[np.bool_]  # [document, label]
Document = dict[str, Any]


class TagsRival:
    name = "a linear SVM on TF-IDF"
    metrics: Sequence[str]
    settings: Mapping[str, Any]

    def __init__(
        self,
        labels: Sequence[str],
        others: OtherTags,
        units: Mapping[str, Sequence[int]],
        main: str | None,
    ) -> None:
        self.numbers = {name: number for number, name in enumerate(labels)}
        self.fitted_labels = min(len(labels), MOST_LABELS)
        self.others, self.units = others, units
        self.settings = {}
        scored = {"micro.f1", "macro.f1", f"{KEPT}micro.f1", f"{KEPT}macro.f1", main} - {"loss"}
        self.metrics = [name for name in METRICS if name in scored and "baseline" not in name]

    def fit(self) -> dict[str, Any]:
        # Imported here, because it takes a second, and the rival is mostly fitted already.
        from sklearn.feature_extraction.text import TfidfVectorizer

        train, train_size = _sample("train")
        valid, _ = _sample("valid")
        self.tfidf = TfidfVectorizer(
            token_pattern=WORD_OR_MARK.pattern,
            ngram_range=(1, 2),
            min_df=2 if len(train) > 100 else 1,
            max_features=MOST_WEIGHTS // self.fitted_labels,
            sublinear_tf=True,
        )
        train_inputs = self.tfidf.fit_transform(_texts(train))
        train_targets = self._targets(train, self.fitted_labels)
        valid_inputs = self.tfidf.transform(_texts(valid))
        valid_targets = self._targets(valid, self.fitted_labels)
        stride = math.ceil(self.fitted_labels / TRIAL_LABELS)

        def trial(cost: float) -> tuple[float, float, Array]:
            weights = _fit_svms(train_inputs, train_targets[:, ::stride], cost)
            f1 = _f1_by_threshold(_margins(valid_inputs, weights), valid_targets[:, ::stride])
            return f1.max(), cost, weights

        # Two values of C show the direction, and a third goes one step further that way.
        better = max(trial(0.3), trial(1.0))
        _, cost, self.weights = max(better, trial(0.1 if better[1] < 1 else 3.0))
        if stride > 1:
            self.weights = _fit_svms(train_inputs, train_targets, cost)

        kept_tags = sum(tag in self.numbers for document in valid for tag in document["labels"])
        unfitted = kept_tags - int(valid_targets.sum())
        f1 = _f1_by_threshold(_margins(valid_inputs, self.weights), valid_targets, unfitted)
        self.threshold = best_threshold(THRESHOLDS, f1)
        self.counts = self._count_test()
        fitted_on = (
            f"{len(train):,} of {train_size:,} documents, "
            f"{self.fitted_labels:,} of {len(self.numbers):,} labels"
        )
        return {"C": cost, "threshold": self.threshold, "fitted_on": fitted_on}

    def score(self, unit: str) -> Counts:
        return self.counts[unit]

    def _count_test(self) -> dict[str, Counts]:
        """Count for all units in one pass over the test documents."""
        unit_of = np.empty(sum(map(len, self.units.values())), object)
        for unit, members in self.units.items():
            unit_of[members] = unit
        totals: dict[str, Counts] = {}
        documents = map(msgspec.json.decode, _lines("test"))
        for start in range(0, len(unit_of), BATCH):
            batch = list(islice(documents, BATCH))
            true = self._targets(batch, len(self.numbers))
            margins = _margins(self.tfidf.transform(_texts(batch)), self.weights)
            predicted = np.zeros_like(true)
            predicted[:, : self.fitted_labels] = margins >= self.threshold
            units = unit_of[start : start + BATCH]
            for unit in np.unique(units):
                rows = np.flatnonzero(units == unit)
                outcomes = count_outcomes(predicted[rows], true[rows], self.others.of(start + rows))
                counts = {"loss_count": len(rows), **outcomes}
                totals[unit] = add_up([totals[unit], counts]) if unit in totals else counts
        return totals

    def _targets(self, documents: Sequence[Document], labels: int) -> Targets:
        """Mark the documents' tags among that many of the most frequent labels."""
        targets = np.zeros((len(documents), labels), bool)
        for row, document in enumerate(documents):
            for tag in document["labels"]:
                if self.numbers.get(tag, labels) < labels:
                    targets[row, self.numbers[tag]] = True
        return targets


def _lines(split: str) -> Iterator[bytes]:
    with split_path(split).open("rb") as stream:
        yield from stream


def _sample(split: str) -> tuple[list[Document], int]:
    """Take a split's documents or, if it is large, a random share of them; and count them all."""
    total = sum(1 for _ in _lines(split))
    most = min(MOST_DOCUMENTS, total * MOST_BYTES / split_path(split).stat().st_size)
    is_chosen = np.random.default_rng(0).permutation(total) < most
    return [msgspec.json.decode(line) for line in compress(_lines(split), is_chosen)], total


def _texts(documents: Sequence[Document]) -> list[str]:
    return [document["text"] for document in documents]


def _fit_svms(inputs: Any, targets: Targets, cost: float) -> Array:
    """Give the weights as [term, label], with the intercepts in a last row."""
    from sklearn.svm import LinearSVC

    terms, labels = inputs.shape[1], targets.shape[1]

    def fit(label: int) -> Array:
        true = targets[:, label]
        if true.all() or not true.any():
            return np.append(np.zeros(terms), 1 if true.any() else -1).astype(np.float32)
        with catch_warnings(action="ignore"):  # that it is not quite converged
            svm = LinearSVC(C=cost, dual=True, tol=0.01, random_state=0).fit(inputs, true)
        return np.append(svm.coef_, svm.intercept_).astype(np.float32)

    weights = np.empty((terms + 1, labels), np.float32)
    columns = progress(ordered_map(fit, range(labels)), "rival", labels, "label")
    for label, column in enumerate(columns):
        weights[:, label] = column
    return weights


def _margins(inputs: Any, weights: Array) -> Array:
    return inputs.astype(np.float32) @ weights[:-1] + weights[-1]


def _f1_by_threshold(margins: Array, true: Targets, unfitted: int = 0) -> NDArray[np.float64]:
    """Compute micro F1 at each of THRESHOLDS. `unfitted` more true tags have no margin."""
    hits = count_reaching(margins[true], THRESHOLDS)
    named = count_reaching(margins[margins >= THRESHOLDS[0]], THRESHOLDS)
    return f1_score(hits, named - hits, true.sum() + unfitted - hits)

"""The tagger's rival: a linear SVM for each label, on the TF-IDF of words and character n-grams.

scikit-learn is imported late, as that takes a second, and the scores are mostly in the cache.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import compress, islice
from typing import Any, NamedTuple
from warnings import catch_warnings

import msgspec
import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import progress
from stagewise.core.parallel import ordered_map
from stagewise.core.scores import Counts, add_up
from stagewise.core.thresholds import best_threshold, count_reaching, f1_score
from stagewise.io.terms import MARK, WORD_OR_SIGN
from stagewise.tasks.tags.corpus import lines_of, split_path
from stagewise.tasks.tags.metrics import OtherTags, Targets, count_outcomes

MOST_BYTES, MOST_DOCUMENTS = 30_000_000, 100_000  # of a split, to fit or to choose on
MOST_LABELS = 1000  # the most frequent; it never names another
MOST_WEIGHTS = 100_000_000
TRIAL_LABELS = 100  # to choose the SVM's C on; with 20, chance chose a worse one
THRESHOLDS = np.arange(-90, 51, 2) / 100
BATCH = 500
MOST_CHARACTERS = 500  # of a text, that give n-grams

Array = NDArray[np.float32]
Document = dict[str, Any]


class Trial(NamedTuple):
    quality: float  # on validation
    cost: float  # the SVM's C
    terms: str
    weights: Array


class TagsRival:
    name = "a linear SVM on TF-IDF"

    def __init__(
        self,
        labels: Sequence[str],
        one_label: bool,
        others: OtherTags,
        units: Mapping[str, Sequence[int]],
        metrics: Sequence[str],
    ) -> None:
        self.numbers = {name: number for number, name in enumerate(labels)}
        self.fitted_labels = min(len(labels), MOST_LABELS)
        self.one_label, self.others, self.units, self.metrics = one_label, others, units, metrics
        self.settings: Mapping[str, Any] = {"one_label": one_label}

    def fit(self) -> dict[str, Any]:
        train, train_size = _sample("train")
        valid, _ = _sample("valid")
        vectorizers = _vectorizers(len(train), MOST_WEIGHTS // self.fitted_labels)
        inputs = {
            terms: (tfidf.fit_transform(_texts(train)), tfidf.transform(_texts(valid)))
            for terms, tfidf in vectorizers.items()
        }
        train_targets = self._targets(train, self.fitted_labels)
        valid_targets = self._targets(valid, self.fitted_labels)
        stride = math.ceil(self.fitted_labels / TRIAL_LABELS)

        def trial(cost: float, terms: str) -> Trial:
            train_inputs, valid_inputs = inputs[terms]
            weights = _fit_svms(train_inputs, train_targets[:, ::stride], cost)
            margins, true = _margins(valid_inputs, weights), valid_targets[:, ::stride]
            if self.one_label:
                return Trial((_highest(margins) & true).sum(), cost, terms, weights)
            return Trial(_f1_by_threshold(margins, true).max(), cost, terms, weights)

        # Two values of C show the direction, and a third goes one step further that way.
        best = max(trial(0.3, terms) for terms in inputs)
        best = max(best, trial(1.0, best.terms))
        best = max(best, trial(0.1 if best.cost < 1 else 3.0, best.terms))
        train_inputs, valid_inputs = inputs[best.terms]
        self.tfidf, self.weights = vectorizers[best.terms], best.weights
        if stride > 1:
            self.weights = _fit_svms(train_inputs, train_targets, best.cost)

        chosen: dict[str, Any] = {"terms": best.terms, "C": best.cost}
        if not self.one_label:
            kept_tags = sum(tag in self.numbers for document in valid for tag in document["labels"])
            unfitted = kept_tags - int(valid_targets.sum())
            f1 = _f1_by_threshold(_margins(valid_inputs, self.weights), valid_targets, unfitted)
            chosen["threshold"] = self.threshold = best_threshold(THRESHOLDS, f1)
        self.counts = self._count_test()
        chosen["fitted_on"] = (
            f"{len(train):,} of {train_size:,} documents, "
            f"{self.fitted_labels:,} of {len(self.numbers):,} labels"
        )
        return chosen

    def score(self, unit: str) -> Counts:
        return self.counts[unit]

    def _count_test(self) -> dict[str, Counts]:
        """Count for all units in one pass over the test documents."""
        unit_of = np.empty(sum(map(len, self.units.values())), object)
        for unit, members in self.units.items():
            unit_of[members] = unit
        totals: dict[str, Counts] = {}
        documents = map(msgspec.json.decode, lines_of("test"))
        for start in range(0, len(unit_of), BATCH):
            batch = list(islice(documents, BATCH))
            true = self._targets(batch, len(self.numbers))
            margins = _margins(self.tfidf.transform(_texts(batch)), self.weights)
            predicted = np.zeros_like(true)
            named = _highest(margins) if self.one_label else margins >= self.threshold
            predicted[:, : self.fitted_labels] = named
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


def _sample(split: str) -> tuple[list[Document], int]:
    """Take a split's documents or, if it is large, a random share of them; and count them all."""
    total = sum(1 for _ in lines_of(split))
    most = min(MOST_DOCUMENTS, total * MOST_BYTES / split_path(split).stat().st_size)
    is_chosen = np.random.default_rng(0).permutation(total) < most
    return [msgspec.json.decode(line) for line in compress(lines_of(split), is_chosen)], total


def _texts(documents: Sequence[Document]) -> list[str]:
    return [document["text"] for document in documents]


def _vectorizers(documents: int, most_terms: int) -> dict[str, Any]:
    """Make the TF-IDF of words, marks and their pairs, and that with character n-grams too."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_union

    def tfidf(most: int, **terms: Any) -> Any:
        least = 2 if documents > 100 else 1
        return TfidfVectorizer(min_df=least, max_features=most, sublinear_tf=True, **terms)

    words = {"token_pattern": f"{WORD_OR_SIGN}|{MARK}", "ngram_range": (1, 2)}
    characters = {"analyzer": "char_wb", "ngram_range": (2, 5), "preprocessor": _opening}
    both = make_union(tfidf(most_terms // 2, **words), tfidf(most_terms // 2, **characters))
    return {"words": tfidf(most_terms, **words), "words and characters": both}


def _opening(text: str) -> str:
    return text[:MOST_CHARACTERS].lower()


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


def _highest(margins: Array) -> Targets:
    return np.arange(margins.shape[1]) == margins.argmax(axis=1)[:, None]


def _f1_by_threshold(margins: Array, true: Targets, unfitted: int = 0) -> NDArray[np.float64]:
    """Compute micro F1 at each of THRESHOLDS. `unfitted` more true tags have no margin."""
    hits = count_reaching(margins[true], THRESHOLDS)
    named = count_reaching(margins[margins >= THRESHOLDS[0]], THRESHOLDS)
    return f1_score(hits, named - hits, true.sum() + unfitted - hits)

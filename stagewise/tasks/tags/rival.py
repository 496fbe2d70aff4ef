"""The rival: a linear SVM for each label, on the TF-IDF of words, punctuation and their pairs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any
from warnings import catch_warnings

import msgspec
import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import progress
from stagewise.core.parallel import ordered_map
from stagewise.core.scores import Counts, add_up
from stagewise.tasks.tags.corpus import documents_of
from stagewise.tasks.tags.metrics import KEPT, METRICS, OtherTags, count
from stagewise.tasks.tags.vocabulary import WORD_OR_MARK

Array = NDArray[np.float32]
Marks = NDArray[np.bool_]  # [document, label]
MOST_BYTES, MOST_DOCUMENTS = 30_000_000, 100_000  # of a split, to fit or to choose on
MOST_LABELS = 1000  # the most frequent; it never names another
MOST_WEIGHTS = 100_000_000
TRIAL_LABELS = 100  # to choose the SVM's C on; with 20, chance chose a worse one
THRESHOLDS = np.arange(-90, 51, 2) / 100
BATCH = 500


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
        self.numbers, self.units = {name: n for n, name in enumerate(labels)}, units
        self.known, self.settings = min(len(labels), MOST_LABELS), {}
        self.others = others
        scored = {"micro.f1", "macro.f1", f"{KEPT}micro.f1", f"{KEPT}macro.f1", main} - {"loss"}
        self.metrics = [name for name in METRICS if name in scored and "baseline" not in name]

    def fit(self) -> dict[str, Any]:
        # Imported here, because it takes a second, and the rival is mostly fitted already.
        from sklearn.feature_extraction.text import TfidfVectorizer

        (train, in_train), (valid, _) = _sample("train"), _sample("valid")
        self.terms = TfidfVectorizer(
            token_pattern=WORD_OR_MARK.pattern,
            ngram_range=(1, 2),
            min_df=2 if len(train) > 100 else 1,
            max_features=MOST_WEIGHTS // self.known,
            sublinear_tf=True,
        )
        fitting = self.terms.fit_transform(_texts(train)), self._marks(train, self.known)
        inputs, true = self.terms.transform(_texts(valid)), self._marks(valid, self.known)
        few = slice(None, None, -(-self.known // TRIAL_LABELS))

        def trial(cost: float) -> tuple[float, float, Array]:
            weights = _fit_svms(fitting[0], fitting[1][:, few], cost)
            return _best_threshold(_margins(inputs, weights), true[:, few])[0], cost, weights

        better = max(trial(0.3), trial(1.0))
        _, cost, self.weights = max(better, trial(0.1 if better[1] < 1 else 3.0))
        if self.known > TRIAL_LABELS:
            self.weights = _fit_svms(*fitting, cost)
        others = sum(self.numbers.get(it, 0) >= self.known for one in valid for it in one["labels"])
        _, self.threshold = _best_threshold(_margins(inputs, self.weights), true, others)
        self.counts = self._test()
        sample = (
            f"{len(train):,} of {in_train:,} documents, {self.known:,} of {len(self.numbers):,}"
        )
        return {"C": cost, "threshold": self.threshold, "fitted_on": f"{sample} labels"}

    def score(self, unit: str) -> Counts:
        return self.counts[unit]

    def _test(self) -> dict[str, Counts]:
        """Count for all units in one pass over the test documents."""
        unit_of = np.empty(sum(map(len, self.units.values())), int)
        for number, members in enumerate(self.units.values()):
            unit_of[members] = number
        totals: list[list[Counts]] = [[] for _ in self.units]
        documents = map(msgspec.json.decode, _lines("test"))
        for start in range(0, len(unit_of), BATCH):
            some, units = list(islice(documents, BATCH)), unit_of[start : start + BATCH]
            true = self._marks(some, len(self.numbers))
            said, inputs = np.zeros_like(true), self.terms.transform(_texts(some))
            said[:, : self.known] = _margins(inputs, self.weights) >= self.threshold
            for number in np.unique(units):
                rows = np.flatnonzero(units == number)
                outcomes = count(said[rows], true[rows], self.others.of(start + rows))
                counts = {"loss_count": len(rows), **outcomes}
                totals[number] = [add_up([*totals[number], counts])]
        return {unit: its for unit, (its,) in zip(self.units, totals, strict=True)}

    def _marks(self, documents: Sequence[Any], labels: int) -> Marks:
        marks = np.zeros((len(documents), labels), bool)
        for row, document in zip(marks, documents, strict=True):
            row[
                [n for it in document["labels"] if (n := self.numbers.get(it, labels)) < labels]
            ] = True
        return marks


def _lines(split: str) -> Iterator[bytes]:
    with documents_of(split).open("rb") as stream:
        yield from stream


def _sample(split: str) -> tuple[list[Any], int]:
    """Take a split's documents or, if it is large, a random share of them; and count them all."""
    total, size = sum(1 for _ in _lines(split)), documents_of(split).stat().st_size
    chosen = np.random.default_rng(0).permutation(total) < min(
        MOST_DOCUMENTS, total * MOST_BYTES / size
    )
    return [
        msgspec.json.decode(it) for it, own in zip(_lines(split), chosen, strict=True) if own
    ], total


def _texts(documents: Sequence[Any]) -> list[str]:
    return [it["text"] for it in documents]


def _fit_svms(inputs: Any, marks: Marks, cost: float) -> Array:
    """Give the weights as [term, label], with the intercepts in a last row."""
    from sklearn.svm import LinearSVC

    def fit(label: int) -> Array:
        if (own := marks[:, label]).all() or not own.any():
            return np.append(np.zeros(inputs.shape[1]), 1 if own.any() else -1).astype(np.float32)
        with catch_warnings(action="ignore"):  # that it is not quite converged
            svm = LinearSVC(C=cost, dual=True, tol=0.01, random_state=0).fit(inputs, own)
        return np.append(svm.coef_, svm.intercept_).astype(np.float32)

    labels = marks.shape[1]
    weights = np.empty((inputs.shape[1] + 1, labels), np.float32)
    for label, own in enumerate(
        progress(ordered_map(fit, range(labels)), "rival", labels, "label")
    ):
        weights[:, label] = own
    return weights


def _margins(inputs: Any, weights: Array) -> Array:
    return inputs.astype(np.float32) @ weights[:-1] + weights[-1]


def _best_threshold(margins: Array, true: Marks, missed: int = 0) -> tuple[float, float]:
    """Find the best micro F1 and its threshold. `missed` tags are of labels that have no margin."""
    hits, said = (
        len(it) - np.sort(it).searchsorted(THRESHOLDS)
        for it in (margins[true], margins[margins >= THRESHOLDS[0]])
    )
    f1 = 2 * hits / np.maximum(said + true.sum() + missed, 1)
    return float(f1.max()), float(np.median(THRESHOLDS[f1 == f1.max()]).round(2))

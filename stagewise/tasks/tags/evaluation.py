"""The test: precision, recall and F1 of the model's tags, beside those of a baseline and a rival.

The plain metrics count every true tag. Those under `kept_labels` count only the tags of the labels
that tokenize kept, which are all that a model can name.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, Self
from warnings import catch_warnings

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import nn

from stagewise.core.console import progress
from stagewise.core.metric_files import RIVAL, RIVALS
from stagewise.core.parallel import ordered_map
from stagewise.core.scores import (
    LOSS,
    Counts,
    FoldCounts,
    Formula,
    Ratio,
    Rivalled,
    SampleRow,
    add_up,
    mean_of,
    tolerance_field,
)
from stagewise.core.splits import Twins, id_hash
from stagewise.core.task import Task
from stagewise.core.thresholds import best_threshold, count_reaching, f1_score
from stagewise.evaluation.samples import SampleEvaluation
from stagewise.io.figures import chart
from stagewise.io.tables import save_table
from stagewise.tasks.tags.corpus import split_path, text_hash
from stagewise.tasks.tags.inference import inference_batch_size, run_batch, squared_hinge, to_scores
from stagewise.tasks.tags.tokens import WORD_OR_MARK, Shards, Vocabulary

AVERAGES = ("micro", "macro", "weighted", "samples")
MEASURES = ("f1", "precision", "recall")
KEPT = "kept_labels."
TOLERANCE = 0.03  # as F1 is often near 0.5, where the usual share is no more than a seed moves it

# For the rival:
MOST_BYTES, MOST_DOCUMENTS = 30_000_000, 100_000  # of a split, to fit or to choose on
MOST_LABELS = 1000  # the most frequent; it never names another
MOST_WEIGHTS = 100_000_000
TRIAL_LABELS = 100  # to choose the SVM's C on; with 20, chance chose a worse one
THRESHOLDS = np.arange(-90, 51, 2) / 100
BATCH = 500

Integers = NDArray[np.int64]
Array = NDArray[np.float32]
Targets = NDArray[np.bool_]  # [document, label]
Document = dict[str, Any]


class Evaluate(Rivalled):
    tolerance: float = tolerance_field(TOLERANCE)


@dataclass(frozen=True)
class OtherTags:
    """The documents' true tags whose labels were not kept. Each is a miss, whatever is said."""

    by_document: list[list[int]]  # the labels' numbers
    names: Sequence[str]

    @classmethod
    def in_test(cls, kept_labels: Sequence[str]) -> Self:
        kept = set(kept_labels)
        numbers: dict[str, int] = {}
        by_document = []
        for document in map(msgspec.json.decode, _lines("test")):
            names = sorted(set(document["labels"]) - kept)
            by_document.append([numbers.setdefault(name, len(numbers)) for name in names])
        return cls(by_document, list(numbers))

    def of(self, documents: Sequence[int] | Integers) -> "OtherTags":
        return OtherTags([self.by_document[number] for number in documents], self.names)


def measures(hits: Integers, predicted: Integers, true: Integers) -> dict[str, NDArray[np.float64]]:
    """Compute precision, recall and F1. What would divide by zero is 0, as in scikit-learn."""
    return {
        "precision": hits / np.maximum(predicted, 1),
        "recall": hits / np.maximum(true, 1),
        "f1": f1_score(hits, predicted - hits, true - hits),
    }


def count_outcomes(
    predicted: Targets, true: Targets, others: OtherTags, prefix: str = ""
) -> Counts:
    """Count the outcomes of decisions against answers, each [document, kept label]."""
    documents, labels = true.shape
    by_document, by_label = [], []
    for marks in (predicted & true, predicted, true):
        rows, columns = np.divmod(np.flatnonzero(marks), labels)
        by_document.append(np.bincount(rows, minlength=documents))
        by_label.append(np.bincount(columns, minlength=labels))
    hits, named, kept_tags = by_document
    all_tags = kept_tags + np.array([len(tags) for tags in others.by_document], np.int64)
    other_tags = np.fromiter(chain.from_iterable(others.by_document), int)
    counts = {
        "hits": int(hits.sum()),
        "predicted": int(named.sum()),
        "by_label": np.array(by_label),
        "by_other_label": np.bincount(other_tags, minlength=len(others.names)),
    }
    for scope, tags in (("", all_tags), ("kept_", kept_tags)):
        counts[f"{scope}true"] = int(tags.sum())
        for name, values in measures(hits, named, tags).items():
            counts[f"{scope}{name}_sum"] = float(values.sum())
    return {prefix + name: value for name, value in counts.items()}


def _label_average(scope: str, prefix: str, measure: str, weighted: bool, counts: Counts) -> float:
    """Average over the kept labels and, outside their scope, the others that occur, at 0 each."""
    hits, predicted, true = counts[f"{prefix}by_label"]
    if not scope:  # pooled folds have the tags that one of them kept, and another did not
        true = true + counts.get(f"{prefix}unkept", 0)
    others = np.zeros(0) if scope else counts[f"{prefix}by_other_label"]
    weights, other_weights = (true, others) if weighted else (np.ones(len(true)), others > 0)
    total = max(weights.sum() + other_weights.sum(), 1)
    return float(measures(hits, predicted, true)[measure] @ weights / total)


def _averages(scope: str, prefix: str = "") -> dict[str, Ratio | Formula]:
    """Define the twelve averages.

    The `scope` is "" for all tags, or "kept_". The `prefix` is "" for the model, or "baseline_".
    """
    hits, predicted, true = f"{prefix}hits", f"{prefix}predicted", f"{scope}true"
    metrics: dict[str, Ratio | Formula] = {
        "micro.f1": Ratio({hits: 2}, {predicted: 1, true: 1}, "higher"),
        "micro.precision": Ratio({hits: 1}, {predicted: 1}, "higher"),
        "micro.recall": Ratio({hits: 1}, {true: 1}, "higher"),
    }
    for average in ("macro", "weighted"):
        for name in MEASURES:
            formula = partial(_label_average, scope, prefix, name, average == "weighted")
            metrics[f"{average}.{name}"] = Formula(formula, "higher")
    for name in MEASURES:
        metrics[f"samples.{name}"] = mean_of(f"{prefix}{scope}{name}_sum", "higher")
    return metrics


METRICS: dict[str, Ratio | Formula] = {
    **_averages(""),
    "loss": LOSS,
    "baseline.micro_f1": _averages("", "baseline_")["micro.f1"],
    "baseline.macro_f1": _averages("", "baseline_")["macro.f1"],
    **{KEPT + name: metric for name, metric in _averages("kept_").items()},
    f"baseline.{KEPT}micro.f1": _averages("kept_", "baseline_")["micro.f1"],
    f"baseline.{KEPT}macro.f1": _averages("kept_", "baseline_")["macro.f1"],
}


class TagsRival:
    """A linear SVM for each label, on the TF-IDF of words, punctuation and their pairs."""

    name = "a linear SVM on TF-IDF"
    metrics: Sequence[str]
    settings: Mapping[str, Any] = {}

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


# In metrics that have no `kept_labels`, the plain names count the kept labels alone.
FORMER_NAMES = {
    **{name: name.removeprefix(KEPT) for name in METRICS if name.startswith(KEPT)},
    **{RIVAL + name: RIVAL + name.removeprefix(KEPT) for name in METRICS if name.startswith(KEPT)},
    f"baseline.{KEPT}micro.f1": "baseline.micro_f1",
    f"baseline.{KEPT}macro.f1": "baseline.macro_f1",
}


def _as_list(tags: set[str]) -> str:
    return json.dumps(sorted(tags), ensure_ascii=False)


class TagsEvaluation(SampleEvaluation):
    tolerance = TOLERANCE

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        vocabulary: Vocabulary,
        test: Shards,
        manifest: dict[str, Any],
        settings: Evaluate,
    ) -> None:
        members = defaultdict(list)
        kept_tags = 0
        for index, document in enumerate(test):
            members[document.unit].append(index)
            kept_tags += len(document.labels)
        units = {f"bucket_{unit:02}": members[unit] for unit in sorted(members)}
        super().__init__(task, model, METRICS, units, inference_batch_size(vocabulary))

        self.vocabulary = vocabulary
        self._named: dict[int, Integers] = {}  # each document's predicted labels, until its row
        self.thresholds = np.array(task.facts["thresholds"], np.float32)
        self.baseline = np.arange(len(vocabulary.labels)) < task.facts["baseline_labels"]
        self.others = OtherTags.in_test(vocabulary.labels)
        self.headline = ["micro.f1", "macro.f1", "baseline.micro_f1", f"{KEPT}micro.f1"]
        self.fingerprint = manifest["test"]["fingerprint"]
        self.twins = Twins(**manifest["twins"]) if manifest.get("twins") else None
        if settings.rival:
            self.rival = TagsRival(vocabulary.labels, self.others, units, settings.main)

        all_tags = kept_tags + sum(map(len, self.others.by_document))
        if all_tags > kept_tags:
            self.former_names = FORMER_NAMES
        self.chosen = {
            "threshold": task.facts["threshold"],
            "labels": len(vocabulary.labels),
            "label_coverage": round(kept_tags / max(all_tags, 1), 5),
            "baseline.labels": task.facts["baseline_labels"],
            **{f"{average}.support": all_tags for average in AVERAGES},
            **{f"{KEPT}{average}.support": kept_tags for average in AVERAGES},
        }

    def _count(self, indices: list[int]) -> Counts:
        margins, targets = run_batch(self.model, self._batch(indices))
        true, others = targets.cpu().numpy(), self.others.of(indices)
        predicted = to_scores(margins).cpu().numpy() >= self.thresholds
        self._named.update(zip(indices, map(np.flatnonzero, predicted), strict=True))
        return {
            "loss_count": len(true),
            "loss_sum": squared_hinge(margins, targets).item(),
            **count_outcomes(predicted, true, others),
            **count_outcomes(np.broadcast_to(self.baseline, true.shape), true, others, "baseline_"),
        }

    def terms(self) -> dict[str, Any]:
        return {"kept": self.vocabulary.labels, "others": self.others.names}

    def pooled(self, folds: Sequence[FoldCounts]) -> list[Counts]:
        """Match the labels by name, as each fold has a vocabulary of its own."""
        kept = sorted({name for fold in folds for name in fold.terms["kept"]})
        others = sorted({name for fold in folds for name in fold.terms["others"]} - set(kept))
        numbers = {name: number for number, name in enumerate([*kept, *others])}
        units: list[Counts] = []
        for fold in folds:
            kept_places = [numbers[name] for name in fold.terms["kept"]]
            other_places = [numbers[name] for name in fold.terms["others"]]
            for counts in map(dict, fold.counts):
                for prefix in ("", "baseline_", RIVALS):
                    if f"{prefix}by_label" in counts:
                        by_label, missed = np.zeros((3, len(kept))), np.zeros(len(numbers))
                        by_label[:, kept_places] = counts[f"{prefix}by_label"]
                        missed[other_places] = counts[f"{prefix}by_other_label"]
                        counts[f"{prefix}by_label"] = by_label
                        counts[f"{prefix}unkept"] = missed[: len(kept)]
                        counts[f"{prefix}by_other_label"] = missed[len(kept) :]
                units.append(counts)
        return units

    def sample_rows(self, unit: str) -> Iterator[SampleRow]:
        """Yield each document's tags. Its loss is the number of its misses and false alarms."""
        starts, shares_id = self._index
        with split_path("test").open("rb") as stream:
            for index in self.members[unit]:
                stream.seek(starts[index])
                document = msgspec.json.decode(stream.readline())
                name, true = document["id"], set(document["labels"])
                if shares_id[index]:
                    name += f" #{text_hash(document['text']):016x}"
                predicted = {self.vocabulary.labels[label] for label in self._named.pop(index)}
                yield SampleRow(
                    name, _as_list(true), _as_list(predicted), len(true ^ predicted), "labels"
                )

    @cached_property
    def _index(self) -> tuple[Integers, NDArray[np.bool_]]:
        """Find where each test document starts in its file, and whether another has its id."""
        lengths, ids = np.empty(self.samples, np.int64), np.empty(self.samples, np.uint64)
        for index, line in enumerate(_lines("test")):
            lengths[index], ids[index] = len(line), id_hash(msgspec.json.decode(line)["id"])
        _, codes, uses = np.unique(ids, return_inverse=True, return_counts=True)
        return lengths.cumsum() - lengths, uses[codes] > 1

    def draw_charts(self, totals: Counts, folder: Path) -> None:
        """Save each label's scores, and plot its F1 against its number of training documents."""
        hits, predicted, true = totals["by_label"]
        measured = measures(hits, predicted, true)
        examples = self.vocabulary.label_counts
        columns = {
            "label": self.vocabulary.labels,
            "train_examples": examples,
            "threshold": [round(value, 2) for value in self.thresholds.tolist()],
            **{name: values.round(5).tolist() for name, values in measured.items()},
            "support": true.tolist(),
        }
        save_table(folder / "labels.csv", list(columns), zip(*columns.values(), strict=True))

        tested = true > 0
        title = f"Each of the {tested.sum():,} kept labels that occur in test"
        with chart(folder / "labels.png", (6.5, 4.5), title) as axes:
            size = 18 if tested.sum() < 500 else 5
            axes.scatter(np.array(examples)[tested], measured["f1"][tested], size, alpha=0.5, lw=0)
            axes.set(xscale="log", xlabel="training documents", ylabel="F1", ylim=(-0.03, 1.03))

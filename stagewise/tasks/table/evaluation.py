"""The model on the test rows, beside the constant baseline and the rival, with its pictures."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import numpy as np
import torch
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray
from torch import Tensor, nn

from stagewise.core.console import UserError
from stagewise.core.fold_paths import FOLD
from stagewise.core.metric_files import RIVALS
from stagewise.core.scores import (
    LOSS,
    Counts,
    Evaluation,
    FoldCounts,
    Formula,
    Ratio,
    Rivalled,
    SampleRow,
    add_up,
)
from stagewise.core.splits import SPLITS, Twins
from stagewise.io.figures import chart
from stagewise.tasks.table.objectives import (
    Batch,
    Batches,
    Classes,
    Objective,
    Rule,
    choose_threshold,
    counts_of,
    objective_of,
    outputs_of,
)
from stagewise.tasks.table.pooling import pooled_errors, pooled_ranks
from stagewise.tasks.table.rows import (
    FORMAT,
    MANIFEST,
    ROWS,
    UNIT,
    Facts,
    input_places,
    places_in_test,
    row_name,
)

Array = NDArray[np.float64]
Ranks = NDArray[np.int64]
Forward = Callable[[Tensor], Tensor]  # from [row, input] to [row, output]
BATCH = 4096  # rows
MOST_MARKS = 10_000  # with more positive rows, only so many of their scores get a place


class Scorer:
    """Counts what the metrics need, for the model, the baseline or the rival alike."""

    def __init__(self, forward: Forward, objective: Objective, test: Batches) -> None:
        self.forward, self.objective, self.test = forward, objective, test

    def score(self, rows: Sequence[int]) -> Counts:
        if self.objective.positive is not None:
            return self._score_two_classes(rows, self.objective.positive)
        totals: Counts = {}
        for batch in in_batches(rows):
            counts = counts_of(self.objective, *self._run(batch))
            totals = add_up([totals, counts] if totals else [counts])
        return totals

    def outputs_and_answers(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Give a batch's outputs as `score` counted them, and its answers."""
        if self.objective.positive is None:
            return self._run(rows)
        outputs, answers = self._whole_test
        return outputs[rows], answers[rows]

    def _score_two_classes(self, rows: Sequence[int], positive: int) -> Counts:
        outputs, answers = self.outputs_and_answers(rows)
        counts = counts_of(self.objective, outputs, answers)
        confusion, negative = counts["confusion"], 1 - positive
        return {
            **counts,
            "true_positives": confusion[positive, positive],
            "false_negatives": confusion[positive, negative],
            "false_positives": confusion[negative, positive],
            "true_negatives": confusion[negative, negative],
            "ranks": count_ranks(self._logits(outputs), answers.numpy() == positive, self._marks),
            **({"marks": self._marks} if FOLD else {}),
        }

    @cached_property
    def _whole_test(self) -> tuple[Tensor, Tensor]:
        """Answer all rows once, as in another batch a score could round to beside its mark."""
        batches = map(self._run, in_batches(range(len(self.test))))
        outputs, answers = zip(*batches, strict=True)
        return torch.cat(outputs), torch.cat(answers)

    @cached_property
    def _marks(self) -> Array:
        """Mark the positive rows or, to be ranked among other folds' rows later, all of them."""
        outputs, answers = self._whole_test
        is_marked = (answers == self.objective.positive) | bool(FOLD)
        return marks_of(self._logits(outputs[is_marked]))

    def _logits(self, outputs: Tensor) -> Array:
        """Give the logit of the positive class against the other."""
        difference = (outputs[:, 1] - outputs[:, 0]).numpy()
        return difference if self.objective.positive else -difference

    def _run(self, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        inputs, answers = self.test.batch(rows)
        outputs = self.forward(inputs)
        is_finite = (outputs.isfinite().all(dim=1) & answers.isfinite()).numpy()
        if not is_finite.all():
            place = next(islice(places_in_test(ROWS), rows[int(is_finite.argmin())], None))
            row = f"the row {place['id']!r}" if "id" in place else row_name(place)
            raise UserError(
                f"{row} of the table (convert.source): its loss is not finite; look for an "
                "extreme value in it, or for a training that diverged"
            )
        return outputs, answers


def in_batches(indices: Sequence[int]) -> Iterator[Sequence[int]]:
    return (indices[start : start + BATCH] for start in range(0, len(indices), BATCH))


def metrics_of(objective: Objective, prefix: str = "") -> dict[str, Ratio | Formula]:
    metrics = objective.metrics(prefix)
    if objective.positive is not None:
        key = f"{prefix}ranks"
        metrics["roc_auc"] = Formula(lambda counts: roc_auc(counts[key]), "higher")
        metrics["average_precision"] = Formula(
            lambda counts: average_precision(counts[key]), "higher"
        )
    return metrics


def class_metrics() -> dict[str, Ratio]:
    metrics = {}
    for side, other in (("positive", "negative"), ("negative", "positive")):
        hits = {f"true_{side}s": 1}
        metrics[f"{side}.precision"] = Ratio(hits, {**hits, f"false_{side}s": 1}, "higher")
        metrics[f"{side}.recall"] = Ratio(hits, {**hits, f"false_{other}s": 1}, "higher")
    return metrics


# The scores of two classes are counted as *ranks*, [(negative, positive), place], with a place at
# each positive row's score and one between each two. Such counts add up over the test's units, and
# they are all that ROC and precision-recall curves depend on, so those are exact.


def marks_of(positive_scores: Array) -> Array:
    """Choose the scores that get a place: all of them, or some that are evenly spaced by rank."""
    chosen = np.linspace(0, len(positive_scores) - 1, min(len(positive_scores), MOST_MARKS))
    return np.sort(positive_scores)[chosen.round().astype(int)]


def count_ranks(scores: Array, is_positive: NDArray[np.bool_], marks: Array) -> Ranks:
    places = marks.searchsorted(scores) + marks.searchsorted(scores, "right")
    size = 2 * len(marks) + 1
    return np.bincount(is_positive * size + places, minlength=2 * size).reshape(2, size)


def curves(ranks: Ranks) -> tuple[Array, Array, Array]:
    """Give the false positive rate, recall and precision at each threshold, highest first."""
    from_the_top = ranks[:, ranks.any(axis=0)][:, ::-1]
    false_alarms, hits = from_the_top.cumsum(axis=1)
    negatives, positives = np.maximum(ranks.sum(axis=1), 1)
    return false_alarms / negatives, hits / positives, hits / (hits + false_alarms)


def roc_auc(ranks: Ranks) -> float:
    """Compute the area under the ROC curve. With one class absent, it is that of guessing."""
    if not ranks.any(axis=1).all():
        return 0.5
    rate, recall, _ = curves(ranks)
    return float(np.trapezoid(np.append(0, recall), np.append(0, rate)))


def average_precision(ranks: Ranks) -> float:
    _, recall, precision = curves(ranks)
    return float(np.diff(recall, prepend=0) @ precision)


# The rival

Estimators = dict[str, Any]  # fitted ones of scikit-learn, by their descriptions
FEWEST_FITTED, MOST_FITTED = 5000, 200_000  # rows
WORK = 20_000_000  # rows times inputs, times the classes if there are over two
MOST_ROUNDS, MOST_TREES = 1000, 10_000
MOST_CODE = 254  # that boosting takes; rarer categories count as unseen
PENALTIES = (100, 10, 1, 0.1, 0.01)  # of the linear model
LEAST_PROBABILITY = 1e-7


class TableRival:
    """The simple method with the lowest validation loss, on the model's own inputs.

    scikit-learn is imported late, as that takes a second, and the scores are mostly in the cache.
    """

    name = "the better of gradient boosting and a linear model"

    def __init__(
        self,
        facts: Facts,
        threshold: Rule | float,
        units: Mapping[str, Sequence[int]],
        metrics: Sequence[str],
    ) -> None:
        self.units, self.metrics = units, metrics
        self.settings: Mapping[str, Any] = {"threshold": threshold}
        self.target = facts["target"]
        self.classifies = "classes" in self.target
        self.objective = objective_of(self.target)
        self.trees_per_round = self.objective.outputs if self.objective.outputs > 2 else 1
        self.numbers = facts["numbers"]
        self.code_places = [self.numbers + place for place in range(len(facts["categories"]))]

    def fit(self) -> dict[str, Any]:
        train, valid, test = (Batches(ROWS, split) for split in SPLITS)
        affordable = WORK // (train.width * self.trees_per_round)
        most = int(np.clip(affordable, FEWEST_FITTED, MOST_FITTED))
        train_rows, valid_rows = train.sampled(most), valid.sampled(most)
        estimators = self._fit_boosting(train_rows, valid_rows) | self._fit_linear(train_rows)

        inputs, answers = valid_rows
        outputs = {name: self._outputs(estimator, inputs) for name, estimator in estimators.items()}
        best = min(outputs, key=lambda name: self.objective.loss(outputs[name], answers).item())
        fitted_on = f"{len(train_rows[0]):,} of {len(train):,} rows"
        chosen: dict[str, Any] = {"method": best, "fitted_on": fitted_on}
        if self.objective.positive is not None:
            rule = self.settings["threshold"]
            chosen["threshold"] = choose_threshold(rule, self.target, outputs[best], answers)
        objective = objective_of(self.target, chosen.get("threshold", 0.5))
        self.scorer = Scorer(partial(self._outputs, estimators[best]), objective, test)
        return chosen

    def score(self, unit: str) -> Counts:
        return self.scorer.score(self.units[unit])

    def _fit_boosting(self, train: Batch, valid: Batch) -> Estimators:
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import FunctionTransformer

        kind = HistGradientBoostingClassifier if self.classifies else HistGradientBoostingRegressor
        boosting = kind(
            max_iter=min(MOST_ROUNDS, max(MOST_TREES // self.trees_per_round, 30)),
            early_stopping=True,
            categorical_features=self.code_places or None,
            random_state=0,
        )
        x, y = (tensor.numpy() for tensor in train)
        valid_x, valid_y = (tensor.numpy() for tensor in valid)
        if self.classifies:  # boosting cannot stop early on a class that it has not seen
            seen = np.isin(valid_y, y)
            valid_x, valid_y = (valid_x[seen], valid_y[seen]) if seen.any() else (x, y)
        boosting.fit(self._capped(x), y, X_val=self._capped(valid_x), y_val=valid_y)
        estimator = make_pipeline(FunctionTransformer(self._capped), boosting)
        return {f"boosting of {boosting.n_iter_} rounds": estimator}

    def _fit_linear(self, train: Batch) -> Estimators:
        from sklearn.compose import make_column_transformer
        from sklearn.linear_model import LogisticRegression, Ridge
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import OneHotEncoder

        x, y = (tensor.numpy() for tensor in train)
        one_hot = OneHotEncoder(handle_unknown="ignore")
        encoder = make_column_transformer((one_hot, self.code_places), remainder="passthrough")
        encoded = encoder.fit_transform(x).astype(float)
        estimators = {}
        for penalty in PENALTIES:
            if self.classifies:
                linear = LogisticRegression(C=1 / penalty, max_iter=300)
            else:
                linear = Ridge(penalty)
            with catch_warnings(action="ignore"):  # one that has not converged just loses
                linear.fit(encoded, y)
            estimators[f"linear with penalty {penalty}"] = make_pipeline(encoder, linear)
        return estimators

    def _capped(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        is_code = np.arange(inputs.shape[1]) >= self.numbers
        return np.where(is_code & (inputs > MOST_CODE), 0, inputs)

    def _outputs(self, estimator: Any, inputs: Tensor) -> Tensor:
        """Give an estimator's answers as a network would: [row, output]."""
        if not self.classifies:
            return torch.from_numpy(estimator.predict(inputs.numpy())).double()[:, None]
        probabilities = np.zeros((len(inputs), self.objective.outputs))
        probabilities[:, estimator.classes_.astype(int)] = estimator.predict_proba(inputs.numpy())
        return torch.from_numpy(probabilities).clamp(min=LEAST_PROBABILITY).log()


# The test

# How much of valid is shuffled to measure the columns' importance.
MOST_CELLS, FEWEST_ROWS, MOST_ROWS = 100_000, 100, 2000
MOST_COLUMNS = 64  # that are measured one by one
SHUFFLES = 3


class TableEvaluation(Evaluation):
    def __init__(
        self, model: nn.Module, facts: Facts, threshold_rule: Rule | float, options: Rivalled
    ) -> None:
        self.facts, self.target = facts, facts["target"]
        self.test = Batches(ROWS, "test")
        self.rows_of_unit = _rows_by_unit(self.test)
        self.units, self.samples = list(self.rows_of_unit), len(self.test)
        manifest = FORMAT.read_json(ROWS / MANIFEST)
        self.fingerprint = manifest["fingerprint"]
        self.twins = Twins(**manifest["twins"]) if "twins" in manifest else None
        self.consecutive = manifest.get("consecutive", False)

        self.threshold = facts.get("threshold", 0.5)
        self.objective = objective_of(self.target, self.threshold)
        self.forward = partial(outputs_of, model)
        self.scorer = Scorer(self.forward, self.objective, self.test)
        self.baseline = Scorer(self._constant, objective_of(self.target), self.test)

        overall = metrics_of(self.objective)
        per_class, self.chosen = {}, {}
        if self.objective.positive is not None:
            per_class = class_metrics()
            positive = self.target["classes"][self.objective.positive]
            self.chosen = {"positive.class": positive, "threshold": self.threshold}
        prefixed = metrics_of(self.objective, "baseline_")
        of_baseline = {f"baseline.{name}": metric for name, metric in prefixed.items()}
        self.metrics = {**overall, **per_class, **of_baseline, "loss": LOSS}
        main = options.main if options.main in overall else next(iter(overall))
        self.headline = [*overall, f"baseline.{main}"]

        if options.rival:
            compared = list(overall)
            if options.main in per_class or options.main == "loss":
                compared.append(options.main)
            self.rival = TableRival(facts, threshold_rule, self.rows_of_unit, compared)

    def _constant(self, inputs: Tensor) -> Tensor:
        return self.objective.constant.expand(len(inputs), -1)

    def score(self, unit: str) -> Counts:
        rows = self.rows_of_unit[unit]
        counts, constant = self.scorer.score(rows), self.baseline.score(rows)
        return {**counts, **{f"baseline_{name}": count for name, count in constant.items()}}

    def terms(self) -> dict[str, Any]:
        return {key: self.target[key] for key in ("mean", "scale") if key in self.target}

    def pooled(self, folds: Sequence[FoldCounts]) -> list[Counts]:
        return (
            pooled_ranks(folds) if "classes" in self.target else pooled_errors(folds, self.target)
        )

    def sample_rows(self, unit: str) -> Iterator[SampleRow]:
        for rows in in_batches(self.rows_of_unit[unit]):
            outputs, answers = self.scorer.outputs_and_answers(rows)
            if isinstance(self.objective, Classes):
                outcomes = _class_outcomes(self.objective, self.target["classes"], outputs, answers)
            else:
                outcomes = _number_outcomes(self.target, outputs, answers)
            for (name, group), outcome in zip(self._names[rows].tolist(), outcomes, strict=True):
                yield SampleRow(name, *outcome, group)

    @cached_property
    def _names(self) -> NDArray[Any]:
        """Read each test row's name and group, as [row, 2]."""
        names = np.empty((self.samples, 2), np.dtypes.StringDType())
        for row, place in enumerate(places_in_test(ROWS)):
            names[row] = row_name(place), place.get("group", "")
        return names

    def draw_charts(self, totals: Counts, folder: Path) -> None:
        name = _shortened(self.target["name"])
        if classes := self.target.get("classes"):
            save_confusion(folder, f"{name} in the test rows", totals["confusion"], classes)
            if self.objective.positive is not None:
                positive = _shortened(classes[self.objective.positive])
                finding = f"Finding {name} = {positive} in the test rows"
                save_curves(folder, finding, totals, self.threshold)
        places = input_places(self.facts)
        rises = importances(self.forward, self.objective, Batches(ROWS, "valid"), places)
        save_importances(folder, rises, len(places))

    def draw(self, totals: Counts, folder: Path) -> None:
        """Draw each row's true number against its prediction. Classes have only charts."""
        if "classes" not in self.target:
            inputs, answers = self.test.sampled(BATCH)
            scale, mean = self.target["scale"], self.target["mean"]
            true = answers.double().numpy() * scale + mean
            predicted = self.forward(inputs)[:, 0].numpy() * scale + mean
            title = f"{_shortened(self.target['name'])} in the test rows"
            save_predictions(folder, title, true, predicted)


Outcome = tuple[object, object, float, str, float | None]  # a `SampleRow` without id and group


def _class_outcomes(
    objective: Classes, classes: Sequence[str], outputs: Tensor, answers: Tensor
) -> Iterator[Outcome]:
    """Yield each row's classes, with the cross-entropy as its loss."""
    codes = torch.stack([answers.long(), objective.decide(outputs)], dim=1)
    surprises = outputs.log_softmax(dim=1).gather(1, codes).abs()
    for (true, said), (loss, doubt) in zip(codes.tolist(), surprises.tolist(), strict=True):
        yield classes[true], classes[said], loss, "class", math.exp(-doubt)


def _number_outcomes(
    target: Mapping[str, Any], outputs: Tensor, answers: Tensor
) -> Iterator[Outcome]:
    """Yield each row's numbers in the target's own units, with the squared error as its loss."""
    scale, mean = target["scale"], target["mean"]
    decimals = 5 - math.floor(math.log10(scale))  # further ones are the rounding of float32
    for answer, output in zip(answers.tolist(), outputs[:, 0].tolist(), strict=True):
        true, error = round(answer * scale + mean, decimals) or 0, (output - answer) * scale
        yield true, output * scale + mean, error * error, "number", None


def _rows_by_unit(test: Batches) -> dict[str, list[int]]:
    batches = in_batches(range(len(test)))
    units = np.concatenate([test.read(batch)[:, UNIT].astype(int) for batch in batches])
    return {f"part_{unit:02}": np.flatnonzero(units == unit).tolist() for unit in np.unique(units)}


def importances(
    forward: Forward, objective: Objective, valid: Batches, places: Mapping[str, range]
) -> dict[str, list[float]]:
    """Measure permutation importance: by what share each shuffle of a column raises the loss.

    The most important column comes first. A wide table is first shuffled in groups of columns, of
    which the strongest quarter stay.
    """
    inputs, answers = valid.sampled(int(np.clip(MOST_CELLS // valid.width, FEWEST_ROWS, MOST_ROWS)))
    loss = objective.loss(forward(inputs), answers).item()
    rng = np.random.default_rng(0)

    def rise(names: Sequence[str]) -> float:
        moved = [place for name in names for place in places[name]]
        order = torch.from_numpy(rng.permutation(len(inputs)))
        shuffled = inputs.clone()
        shuffled[:, moved] = inputs[:, moved][order]
        return objective.loss(forward(shuffled), answers).item() / (loss or 1) - 1

    names = list(places)
    while len(names) > MOST_COLUMNS:
        groups = [names[start::MOST_COLUMNS] for start in range(MOST_COLUMNS)]
        strongest = sorted(groups, key=rise)[-MOST_COLUMNS // 4 :]
        names = [name for group in strongest for name in group]
    rises = {name: [rise([name]) for _ in range(SHUFFLES)] for name in names}
    return {name: rises[name] for name in sorted(rises, key=lambda name: -sum(rises[name]))}


# The pictures

MOST_CLASSES = MOST_BARS = 20
LIMITS = -0.02, 1.02  # of an axis that shows a rate


def save_confusion(folder: Path, title: str, counts: NDArray[Any], classes: Sequence[str]) -> None:
    """Draw the counts [true, predicted] of the commonest classes, coloured by their row's share."""
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:MOST_CLASSES])
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    counts, shares = counts[np.ix_(shown, shown)], shares[np.ix_(shown, shown)]
    names = [_shortened(classes[code]) for code in shown]
    size = min(12, 120 / len(names))
    slant = 90 if max(map(len, names)) * len(names) > 50 else 0
    true = "true"
    if len(names) < len(classes):
        true += f" (the {len(names)} most frequent of {len(classes)})"

    with chart(folder / "confusion.png", (6, 5.5), title) as axes:
        axes.grid(False)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, f"{count or ''}", ha="center", va="center", c=colour, size=size)
        axes.set_xticks(range(len(names)), names, rotation=slant, parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.set(xlabel="predicted", ylabel=true)


def save_predictions(folder: Path, title: str, true: Array, predicted: Array) -> None:
    with chart(folder / "predictions.png", (6, 5.5), title) as axes:
        axes.scatter(true, predicted, 18 if len(true) < 500 else 5, alpha=0.5, lw=0)
        axes.axline((true.mean(), true.mean()), slope=1, color="0.5", lw=1)
        axes.set(xlabel="true", ylabel="predicted")


def save_curves(folder: Path, title: str, totals: Counts, threshold: float) -> None:
    """Draw the ROC and the precision-recall curve of the model, and of any rival."""
    ranks_of = {"model": totals["ranks"]}
    if f"{RIVALS}ranks" in totals:
        ranks_of["rival"] = totals[f"{RIVALS}ranks"]
    negatives, positives = np.maximum(totals["ranks"].sum(axis=1), 1)
    hits, false_alarms = totals["true_positives"], totals["false_positives"]
    chosen = f"threshold {threshold:.3g}"

    with chart(folder / "roc.png", (5.5, 5), title) as axes:
        for method, ranks in ranks_of.items():
            rate, recall, _ = curves(ranks)
            label = f"{method}, area {roc_auc(ranks):.3f}"
            axes.plot(np.append(0, rate), np.append(0, recall), label=label)
        axes.plot([0, 1], [0, 1], ":", color="0.5", label="guessing")
        axes.plot(false_alarms / negatives, hits / positives, "ko", label=chosen)
        axes.set(xlabel="false positive rate", ylabel="recall", xlim=LIMITS, ylim=LIMITS)
        axes.legend(loc="lower right")

    with chart(folder / "precision_recall.png", (5.5, 5), title) as axes:
        for method, ranks in ranks_of.items():
            _, recall, precision = curves(ranks)
            label = f"{method}, average precision {average_precision(ranks):.3f}"
            axes.step(np.append(0, recall), np.append(precision[0], precision), label=label)
        axes.axhline(positives / (positives + negatives), ls=":", color="0.5", label="guessing")
        axes.plot(hits / positives, hits / max(hits + false_alarms, 1), "ko", label=chosen)
        axes.set(xlabel="recall", ylabel="precision", xlim=LIMITS, ylim=LIMITS)
        axes.legend(loc="best")


def save_importances(folder: Path, rises: Mapping[str, Sequence[float]], columns: int) -> None:
    """Draw a bar for each of the first columns, with the range of its shuffles."""
    names = list(rises)[:MOST_BARS]
    values = np.array([rises[name] for name in names])
    places = np.arange(len(names))
    which = f"The {len(names)} most important of {columns:,}"
    title = f"{which} columns" if len(names) < columns else "Importance of the columns"
    inches = 6.5, 1.4 + 0.25 * len(names)
    with chart(folder / "importance.png", inches, title) as axes:
        axes.barh(places, values.mean(axis=1), zorder=2)
        axes.hlines(places, values.min(axis=1), values.max(axis=1), color="black", zorder=3)
        axes.set_yticks(places, list(map(_shortened, names)), parse_math=False)
        axes.invert_yaxis()
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel("rise of the validation loss when the column is shuffled")


def _shortened(name: str) -> str:
    return name if len(name) <= 28 else f"{name[:10]}…{name[-17:]}"

"""Metrics as ratios of counts, so that units add up and are never averaged as averages."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import Field

from stagewise.core.params import Section
from stagewise.core.splits import Twins

Counts = Mapping[str, Any]  # numbers, which go to units.csv, and arrays, which are only summed


@dataclass(frozen=True)
class Ratio:
    """A weighted sum of counts over another."""

    numerator: Mapping[str, float]
    denominator: Mapping[str, float]
    better: Literal["higher", "lower"]

    def of(self, counts: Counts) -> float | None:
        """Compute the ratio, or return None where there was nothing to count."""
        above, below = weighted_sum(self.numerator, counts), weighted_sum(self.denominator, counts)
        return float(above / below) if below else None


@dataclass(frozen=True)
class Formula:
    """A metric of counts too many for units.csv, such as macro F1 of those per label."""

    of: Callable[[Counts], float]
    better: Literal["higher", "lower"]


def weighted_sum(weights: Mapping[str, float], counts: Counts) -> Any:
    return sum(weight * counts[name] for name, weight in weights.items())


def mean_of(count: str, better: Literal["higher", "lower"]) -> Ratio:
    """Make the metric that divides a sum by the number of things that the loss counts."""
    return Ratio({count: 1}, {"loss_count": 1}, better)


LOSS = mean_of("loss_sum", "lower")
TOLERANCE = 0.02


def tolerance_field(default: float) -> Any:
    meaning = "The share of the main metric's value that may be lost and count as no loss."
    return Field(default, ge=0, lt=1, description=meaning)


class Judging(Section):
    """The start of a task's `evaluate` section."""

    main: str | None = Field(None, description="The metric that `report --check` judges.")
    tolerance: float = tolerance_field(TOLERANCE)
    examples: bool | Literal["auto"] = Field(
        "auto",
        description="Whether git and reports get test samples and their names; auto allows only "
        "synthetic ones. Otherwise they go to metrics/private.",
    )


class Rivalled(Judging):
    """The `evaluate` section of a task that has a rival, and no other choices."""

    main: str | None = Field(
        None, description="The metric that `report --check` judges; null is the task's first."
    )
    rival: bool = Field(True, description="Also fit and score the best simple method.")


class Rival(Protocol):
    """What a capable person would try first, without a network, on the same test units."""

    name: str
    metrics: Sequence[str]
    """Those of the evaluation's metrics that `score` has the counts for."""

    settings: Mapping[str, Any]
    """The parameters that it depends on. A change in them, the data or the code refits it."""

    def fit(self) -> dict[str, Any]:
        """Fit on train and choose on validation. Returns the choices, as plain values."""

    def score(self, unit: str) -> Counts: ...


@dataclass(frozen=True)
class FoldCounts:
    terms: Mapping[str, Any]
    counts: Sequence[Counts]  # of each unit


class SampleRow(NamedTuple):
    """How the model did on one test sample. A report pairs two runs' rows by their ids."""

    id: str
    truth: object
    prediction: object
    loss: float
    kind: str = ""  # of truth and prediction: class, labels (JSON lists), number, or any other text
    confidence: float | None = None  # the probability of the predicted class
    group: str = ""


class Evaluation(Protocol):
    """A model's test, on units that are independent of one another."""

    metrics: Mapping[str, Ratio | Formula]
    headline: Sequence[str]
    """The metrics for a one-line summary, the main one first."""

    units: Sequence[str]
    samples: int
    fingerprint: str
    """A hash of the test data."""

    checksums: Sequence[str] = ()
    """For data that rounding can change: positive counts that depend on a unit's data alone.

    Two tests whose checksums agree to five digits are the same, whatever their fingerprints.
    """

    chosen: Mapping[str, Any]
    """Settings picked on validation data, to be shown beside the metrics.

    The rival's are added under `rival.` before anything is drawn.
    """

    consecutive: bool = False
    """Whether the units are, in their order, neighbours in time or space, and so are alike."""

    tolerance: float = TOLERANCE
    """The default of `evaluate.tolerance`."""

    rival: Rival | None = None
    twins: Twins | None = None

    baselines: Mapping[str, str] = {}
    """The baseline of each metric whose baseline is not named `baseline.METRIC`."""

    former_names: Mapping[str, str] = {}
    """For a metric whose old name now means something else, that name. A report follows it."""

    def score(self, unit: str) -> Counts: ...

    def terms(self) -> dict[str, Any]:
        """Say in plain values what the counts mean, where that differs from fold to fold."""
        return {}

    def pooled(self, folds: Sequence[FoldCounts]) -> list[Counts]:
        """Put the counts of every fold's units into the terms of this evaluation's metrics."""
        return [counts for fold in folds for counts in fold.counts]

    def sample_rows(self, unit: str) -> Iterable[SampleRow]:
        """Give a row for each of a unit's samples. It follows `score(unit)`, on the same rank."""
        return ()

    def draw(self, totals: Counts, folder: Path) -> None:
        """Save pictures and tables that may show samples. By default git does not track them."""
        return

    def draw_charts(self, totals: Counts, folder: Path) -> None:
        """Save those that show no sample and no sample's name, for git and the report."""
        return


def add_up(counts: Sequence[Counts]) -> Counts:
    return {name: np.sum([each[name] for each in counts], axis=0) for name in counts[0]}


def not_finite(values: Mapping[str, Any]) -> str | None:
    """Name the first number that is infinite or NaN."""
    for name, value in values.items():
        if value is not None and np.ndim(value) == 0 and not np.isfinite(value):
            return name
    return None


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `{"noisy.f1": 1}` into `{"noisy": {"f1": 1}}`, which DVC shows by the first name."""
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *groups, leaf = name.split(".")
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[leaf] = value
    return tree

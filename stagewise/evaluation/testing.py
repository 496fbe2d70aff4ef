"""Testing a model: the counts of each test unit, and the metric files that follow from them."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stagewise.core import params
from stagewise.core.console import UserError, counted, progress, say
from stagewise.core.files import write_text
from stagewise.core.metric_files import (
    METRICS,
    POSITION,
    RIVAL,
    SCHEMA,
    SCHEMA_FORMAT,
    TWINS,
    UNITS,
    Disclosure,
    names_digest,
)
from stagewise.core.scores import (
    TOLERANCE,
    Counts,
    Evaluation,
    Formula,
    Judging,
    Ratio,
    add_up,
    nested,
    not_finite,
)
from stagewise.core.splits import percent
from stagewise.evaluation.privacy import public_names
from stagewise.evaluation.rivals import rival_metrics, rival_results
from stagewise.evaluation.samples import PackedRows
from stagewise.evaluation.standing import Standing
from stagewise.io.tables import save_table
from stagewise.training.devices import load_runtime
from stagewise.training.ranks import World

Metrics = Mapping[str, Ratio | Formula]


def _given(key: str) -> Any:
    """Read one of stagewise's keys of the `evaluate` section, whose others are the task's."""
    section = params.read().get("evaluate")
    if not isinstance(section, dict) or key not in section:
        return None
    return getattr(params.check(Judging, {key: section[key]}, "params.yaml: ", "evaluate"), key)


def main_metric(evaluation: Evaluation) -> str:
    """Name the metric that is judged: `evaluate.main`, or else the task's first."""
    name = _given("main") or evaluation.headline[0]
    if name not in evaluation.metrics:
        choices = ", ".join(evaluation.metrics)
        raise UserError(f"params.yaml: evaluate.main cannot be {name!r}: choose from {choices}")
    return name


@dataclass(frozen=True)
class Scores:
    """What a test counted, and the metrics that follow from it."""

    main: str
    metrics: Metrics
    counts: list[Counts]  # of each unit, in the evaluation's order
    seconds: float
    samples: Sequence[PackedRows] = ()  # of each unit, for `save_samples`

    @cached_property
    def totals(self) -> Counts:
        return add_up(self.counts)

    @cached_property
    def values(self) -> dict[str, float | None]:
        return {name: metric.of(self.totals) for name, metric in self.metrics.items()}


def score_units(evaluation: Evaluation, world: World) -> Scores:
    """Score each test unit on one of the ranks, and give every rank all the counts."""
    main, units, started = main_metric(evaluation), evaluation.units, time.perf_counter()
    share = units[world.rank :: world.size]
    shown = progress(share, "evaluate", len(share), "unit") if load_runtime().progress else share
    scored = {unit: (evaluation.score(unit), PackedRows(evaluation, unit)) for unit in shown}
    started += sum(rows.seconds for _, rows in scored.values())  # which are not the model's
    by_rank = world.gather(scored)
    # In the units' own order, so that the sums round alike on any number of ranks.
    ordered = [by_rank[place % world.size][unit] for place, unit in enumerate(units)]
    counts, samples = zip(*ordered, strict=True)
    return Scores(main, evaluation.metrics, list(counts), time.perf_counter() - started, samples)


def with_rival(evaluation: Evaluation, scores: Scores) -> Scores:
    """Add the rival's metrics, counts and choices, if there is a rival, and check the numbers."""
    for unit, counts in zip(evaluation.units, scores.counts, strict=True):
        require_finite(counts, f"the test unit {unit}")
    if rival := getattr(evaluation, "rival", None):
        chosen, rival_counts = rival_results(rival, evaluation.units)
        choices = "; ".join(f"{name} {value}" for name, value in chosen.items())
        say(f"evaluate: the rival's choices: {choices}")
        evaluation.chosen = {**evaluation.chosen, **{RIVAL + key: chosen[key] for key in chosen}}
        pairs = zip(scores.counts, rival_counts, strict=True)
        both: list[Counts] = [{**model, **rivals} for model, rivals in pairs]
        scores = replace(scores, metrics=all_metrics(evaluation), counts=both)
    require_finite(scores.values, "the test units together")
    return scores


def all_metrics(evaluation: Evaluation) -> Metrics:
    """Gather the evaluation's metrics and those of its rival."""
    rival = getattr(evaluation, "rival", None)
    shared = {name: evaluation.metrics[name] for name in rival.metrics} if rival else {}
    return {**evaluation.metrics, **rival_metrics(shared)}


def metric_entries(evaluation: Evaluation, scores: Scores) -> list[dict[str, Any]]:
    """Describe how the columns of units.csv give the metrics.

    That is a list, because DVC would show every number in a mapping as a metric.
    """
    entries = []
    for name, metric in scores.metrics.items():
        entry: dict[str, Any] = {"name": name}
        if isinstance(metric, Ratio):
            entry |= {"reducer": "ratio", **asdict(metric)}
        else:
            entry |= {"reducer": "left_out", "column": _left_out(name)}
            entry |= {"value": scores.values[name], "better": metric.better}
        if baseline := getattr(evaluation, "baselines", {}).get(name):
            entry["baseline"] = baseline
        if former := getattr(evaluation, "former_names", {}).get(name):
            entry["formerly"] = former
        if name == scores.main:
            default, given = getattr(evaluation, "tolerance", TOLERANCE), _given("tolerance")
            entry["tolerance"] = default if given is None else given
        entries.append(entry)
    return entries


def schema(evaluation: Evaluation, scores: Scores, disclosure: Disclosure) -> dict[str, Any]:
    return {
        "main": scores.main,
        "fingerprint": evaluation.fingerprint,
        "checksums": list(evaluation.checksums),
        "samples": [{"disclosure": disclosure, "names": names_digest(evaluation.units)}],
        "metrics": metric_entries(evaluation, scores),
    }


def beside_metrics(evaluation: Evaluation) -> dict[str, Any]:
    """Gather the choices and the twins. The rival's choices go in a list, which DVC hides."""
    values: dict[str, Any] = {}
    rivals = {}
    for name, choice in evaluation.chosen.items():
        if name.startswith(RIVAL):
            rivals[name.removeprefix(RIVAL)] = choice
        else:
            values[name] = choice
    if rivals:
        values[f"{RIVAL}chosen"] = [rivals]
    if twins := getattr(evaluation, "twins", None):
        values |= {f"{TWINS}valid": _rounded(twins.valid), f"{TWINS}test": _rounded(twins.test)}
        if twins.by_chance:
            values[f"{TWINS}by_chance"] = True
        elif twins.test:
            say(f"evaluate: {percent(twins.test)} of the test samples have a twin in train")
    return values


def require_finite(values: Mapping[str, Any], where: str) -> None:
    if name := not_finite(values):
        raise UserError(
            f"{where}: {name} is {values[name]}; look for an extreme value in the data, or for a "
            "training that diverged"
        )


def unit_rows(evaluation: Evaluation, scores: Scores) -> list[dict[str, Any]]:
    """Gather each unit's plain counts, and what each formula would give without the unit."""
    rows, totals = [], scores.totals
    for position, counts in enumerate(scores.counts):
        row = {name: counts[name] for name, total in totals.items() if np.ndim(total) == 0}
        rest = {name: total - counts[name] for name, total in totals.items()}
        for name, metric in scores.metrics.items():
            if isinstance(metric, Formula):
                row[_left_out(name)] = metric.of(rest)
        if getattr(evaluation, "consecutive", False):
            row[POSITION] = position
        rows.append(row)
    return rows


def rounded_values(scores: Scores) -> dict[str, float | None]:
    return {name: value and _rounded(value) for name, value in scores.values.items()}


def _left_out(name: str) -> str:
    return f"{name.replace('.', '_')}_without"


def _rounded(value: float) -> float:
    return round(value, 5) if abs(value) >= 0.1 else float(f"{value:.5g}")


def save_scores(
    evaluation: Evaluation, scores: Scores, debug: str | None, disclosure: Disclosure
) -> None:
    """Write units.csv, schema.json and eval.json, and say how the model stands."""
    rows = unit_rows(evaluation, scores)
    row_of_unit = dict(zip(evaluation.units, rows, strict=True))
    public = public_names(evaluation.units, disclosure)
    table = ([name, *row_of_unit[unit].values()] for unit, name in public.items())
    save_table(UNITS, ["unit", *rows[0]], table)
    described = schema(evaluation, scores, disclosure)
    SCHEMA_FORMAT.write_json(SCHEMA, described, indent=2)

    reported = {
        **rounded_values(scores),
        **beside_metrics(evaluation),
        "seconds": round(scores.seconds, 1),
        "samples_per_second": round(evaluation.samples / scores.seconds, 1),
        **({"debug": debug} if debug else {}),
    }
    write_text(METRICS, json.dumps(nested(reported), indent=2) + "\n")

    say(f"evaluate: {headline(evaluation, scores)} → {METRICS}")
    say_standing("evaluate", described, rows)


def headline(evaluation: Evaluation, scores: Scores) -> str:
    values, names = rounded_values(scores), dict.fromkeys([scores.main, *evaluation.headline])
    figures = ", ".join(f"{name} {json.dumps(values[name])}" for name in names)
    return f"{figures} on {counted(len(scores.counts), 'test unit')}"


def say_standing(stage: str, described: Mapping[str, Any], rows: list[dict[str, Any]]) -> None:
    """Say how the model stands to its rival and, if it does not beat it, to its baseline."""
    columns = {name: np.array([row[name] for row in rows], dtype=float) for name in rows[0]}
    standing = Standing.read(described, columns)
    for verdict in (standing.against_rival(), standing.short_of_baseline()):
        if verdict:
            say(f"{stage}: {verdict}")

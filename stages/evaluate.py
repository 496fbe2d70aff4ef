"""Score the model on the test split, beside the task's baseline and rival."""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from stages import params
from stages.console import UserError, counted, progress, run, say
from stages.engine.distributed.launch import on_every_rank
from stages.engine.distributed.precision import precision_name
from stages.engine.distributed.runtime import Runtime, load_runtime
from stages.engine.distributed.world import World
from stages.engine.outputs.metric_files import (
    METRICS,
    PLOTS,
    RIVAL,
    SCHEMA,
    SCHEMA_FORMAT,
    TWINS,
    UNITS,
)
from stages.engine.outputs.model_file import MODEL, load_model
from stages.engine.outputs.reducers import read_reducer
from stages.engine.outputs.rivalry import rival_metrics, rival_results
from stages.engine.outputs.standing import standing
from stages.engine.scores import Counts, Evaluation, Formula, Ratio, add_up, nested, not_finite
from stages.engine.splits import percent
from stages.formats.files.atomic import atomic_folder, together, write_text
from stages.formats.files.tables import save_table

Metrics = Mapping[str, Ratio | Formula]


def main_metric(evaluation: Evaluation) -> str:
    """Name the metric that is judged: `evaluate.main`, or else the task's first."""
    section = params.read().get("evaluate")
    name = (isinstance(section, dict) and section.get("main")) or evaluation.headline[0]
    if str(name) not in evaluation.metrics:
        choices = ", ".join(evaluation.metrics)
        raise UserError(f"params.yaml: evaluate.main cannot be {name!r}: choose from {choices}")
    return name


def with_rival(evaluation: Evaluation, counts: list[Counts]) -> tuple[Metrics, list[Counts]]:
    """Add the rival's metrics, counts and choices to the model's, if there is a rival."""
    if not (rival := getattr(evaluation, "rival", None)):
        return evaluation.metrics, counts
    chosen, theirs = rival_results(rival, evaluation.units)
    evaluation.chosen = {**evaluation.chosen, **{RIVAL + name: it for name, it in chosen.items()}}
    say(f"evaluate: the rival's choices: {'; '.join(f'{n} {it}' for n, it in chosen.items())}")
    shared = {name: evaluation.metrics[name] for name in rival.metrics}
    both: list[Counts] = [{**own, **its} for own, its in zip(counts, theirs, strict=True)]
    return {**evaluation.metrics, **rival_metrics(shared)}, both


def schema(evaluation: Evaluation, main: str, metrics: Metrics, totals: Counts) -> dict[str, Any]:
    """Describe how the columns of units.csv give the metrics."""

    def reducer(name: str, metric: Ratio | Formula) -> dict[str, object]:
        if isinstance(metric, Ratio):
            return {"reducer": "ratio", **asdict(metric)}
        column, value = _left_out(name), metric.of(totals)
        return {"reducer": "left_out", "column": column, "value": value, "better": metric.better}

    baselines = {n: {"baseline": it} for n, it in getattr(evaluation, "baselines", {}).items()}
    former = {n: {"formerly": it} for n, it in getattr(evaluation, "former_names", {}).items()}
    return {
        "main": main,
        "fingerprint": evaluation.fingerprint,
        "checksums": list(evaluation.checksums),
        # A list, because DVC would show every number in a mapping as a metric.
        "metrics": [
            {"name": name, **reducer(name, it), **baselines.get(name, {}), **former.get(name, {})}
            for name, it in metrics.items()
        ],
    }


def beside_metrics(evaluation: Evaluation) -> dict[str, Any]:
    """Gather the choices and the twins. The rival's choices go in a list, which DVC hides."""
    chosen = evaluation.chosen.items()
    values = {name: it for name, it in chosen if not name.startswith(RIVAL)}
    if rivals := {name.removeprefix(RIVAL): it for name, it in chosen if name not in values}:
        values[f"{RIVAL}chosen"] = [rivals]
    if twins := getattr(evaluation, "twins", None):
        if twins.test and not twins.by_chance:
            say(f"evaluate: {percent(twins.test)} of the test samples have a twin in train")
        values |= {f"{TWINS}valid": _rounded(twins.valid), f"{TWINS}test": _rounded(twins.test)}
        values |= {f"{TWINS}by_chance": True} if twins.by_chance else {}
    return values


def require_finite(values: Mapping[str, Any], where: str) -> None:
    if name := not_finite(values):
        raise UserError(
            f"{where}: {name} is {values[name]}; look for an extreme value in the data, or for a "
            "training that diverged"
        )


def unit_row(metrics: Metrics, own: Counts, totals: Counts) -> dict[str, Any]:
    """Gather a unit's plain counts, and what each formula would give without the unit."""
    rest = {name: total - own[name] for name, total in totals.items()}
    formulas = {name: it for name, it in metrics.items() if isinstance(it, Formula)}
    return {
        **{name: own[name] for name, total in totals.items() if np.ndim(total) == 0},
        **{_left_out(name): formula.of(rest) for name, formula in formulas.items()},
    }


def _left_out(name: str) -> str:
    return f"{name.replace('.', '_')}_without"


def _rounded(value: float) -> float:
    return round(value, 5) if abs(value) >= 0.1 else float(f"{value:.5g}")


@together()
def evaluate(runtime: Runtime, world: World) -> None:
    trained = load_model(MODEL)
    precision = precision_name(trained.dtype, world.device, trained.kernels.tf32)
    say(f"evaluate: on {world}, in {precision}")
    with trained.ready(world.device):
        evaluation = trained.task.evaluation(trained.model)
        main, units, started = main_metric(evaluation), evaluation.units, time.perf_counter()
        own = units[world.rank :: world.size]
        shown = progress(own, "evaluate", len(own), "unit") if runtime.progress else own
        shares = world.gather({unit: evaluation.score(unit) for unit in shown})
        seconds = time.perf_counter() - started
        if world.rank > 0:
            return
        # In the units' own order, so that the sums round alike on any number of ranks.
        counts = [shares[place % world.size][unit] for place, unit in enumerate(units)]
        for unit, its in zip(units, counts, strict=True):
            require_finite(its, f"the test unit {unit}")
        metrics, counts = with_rival(evaluation, counts)
        totals = add_up(counts)
        values = {name: metric.of(totals) for name, metric in metrics.items()}
        require_finite(values, "the test units together")
        with atomic_folder(PLOTS) as folder:
            evaluation.draw(totals, folder)

    values = {name: value and _rounded(value) for name, value in values.items()}
    rate = evaluation.samples / seconds
    timing = {"seconds": round(seconds, 1), "samples_per_second": round(rate, 1)}
    debug = {"debug": trained.debug} if trained.debug else {}
    rows = [unit_row(metrics, its, totals) for its in counts]
    table = ([unit, *row.values()] for unit, row in zip(units, rows, strict=True))
    save_table(UNITS, ["unit", *rows[0]], table)
    described = schema(evaluation, main, metrics, totals)
    SCHEMA_FORMAT.write_json(SCHEMA, described, indent=2)
    reported = nested({**values, **beside_metrics(evaluation), **timing, **debug})
    write_text(METRICS, json.dumps(reported, indent=2) + "\n")

    names = dict.fromkeys([main, *evaluation.headline])
    headline = ", ".join(f"{name} {json.dumps(values[name])}" for name in names)
    say(f"evaluate: {headline} on {counted(len(units), 'test unit')} → {METRICS}")
    reducers = {entry["name"]: read_reducer(entry) for entry in described["metrics"]}
    columns = {name: np.array([row[name] for row in rows], dtype=float) for name in rows[0]}
    if verdict := standing(main, reducers, columns):
        say(f"evaluate: {verdict}")


def main() -> None:
    runtime = load_runtime()
    on_every_rank("stages.evaluate", runtime, partial(evaluate, runtime))


if __name__ == "__main__":
    run(main)

"""Score the model on the test split, beside the task's baseline."""

import json
import time
from dataclasses import asdict
from functools import partial

import numpy as np

from stages import params
from stages.console import counted, progress, run, say
from stages.engine.distributed.launch import on_every_rank
from stages.engine.distributed.precision import inferring, precision_name
from stages.engine.distributed.runtime import Runtime
from stages.engine.distributed.world import World
from stages.engine.outputs.metric_files import METRICS, PLOTS, SCHEMA, SCHEMA_FORMAT, UNITS
from stages.engine.outputs.model_file import MODEL, load_model
from stages.engine.scores import Counts, Evaluation, Formula, Ratio, add_up, nested
from stages.formats.files.atomic import atomic_folder, write_text
from stages.formats.files.tables import save_table


def schema(evaluation: Evaluation, totals: Counts) -> dict[str, object]:
    """Describe how the columns of units.csv give the metrics."""

    def reducer(name: str, metric: Ratio | Formula) -> dict[str, object]:
        if isinstance(metric, Ratio):
            return {"reducer": "ratio", **asdict(metric)}
        column, value = _left_out(name), metric.of(totals)
        return {"reducer": "left_out", "column": column, "value": value, "better": metric.better}

    return {
        "main": evaluation.headline[0],
        "fingerprint": evaluation.fingerprint,
        "checksums": list(evaluation.checksums),
        # A list, because DVC would show every number in a mapping as a metric.
        "metrics": [{"name": name, **reducer(name, it)} for name, it in evaluation.metrics.items()],
    }


def unit_row(evaluation: Evaluation, own: Counts, totals: Counts) -> dict[str, object]:
    """Gather a unit's plain counts, and what each formula would give without the unit."""
    rest = {name: total - own[name] for name, total in totals.items()}
    formulas = {name: it for name, it in evaluation.metrics.items() if isinstance(it, Formula)}
    return {
        **{name: own[name] for name, total in totals.items() if np.ndim(total) == 0},
        **{_left_out(name): formula.of(rest) for name, formula in formulas.items()},
    }


def _left_out(name: str) -> str:
    return f"{name.replace('.', '_')}_without"


def _rounded(value: float) -> float:
    return round(value, 5) if abs(value) >= 0.1 else float(f"{value:.5g}")


def evaluate(runtime: Runtime, world: World) -> None:
    trained = load_model(MODEL)
    say(f"evaluate: on {world}, in {precision_name(trained.dtype, world.device)}")
    with inferring(trained.model, trained.dtype, world.device):
        evaluation = trained.task.evaluation(trained.model)
        units, started = evaluation.units, time.perf_counter()
        own = units[world.rank :: world.size]
        shown = progress(own, "evaluate", len(own), "unit") if runtime.progress else own
        shares = world.gather({unit: evaluation.score(unit) for unit in shown})
        seconds = time.perf_counter() - started
        if world.rank > 0:
            return
        # In the units' own order, so that the sums round alike on any number of ranks.
        counts = [shares[place % world.size][unit] for place, unit in enumerate(units)]
        totals = add_up(counts)
        with atomic_folder(PLOTS) as folder:
            evaluation.draw(totals, folder)

    values = {name: metric.of(totals) for name, metric in evaluation.metrics.items()}
    metrics = {name: value and _rounded(value) for name, value in values.items()}
    rate = evaluation.samples / seconds
    timing = {"seconds": round(seconds, 1), "samples_per_second": round(rate, 1)}
    debug = {"debug": trained.debug} if trained.debug else {}
    rows = [
        {"unit": unit, **unit_row(evaluation, its, totals)}
        for unit, its in zip(units, counts, strict=True)
    ]
    save_table(UNITS, list(rows[0]), (list(row.values()) for row in rows))
    SCHEMA_FORMAT.write_json(SCHEMA, schema(evaluation, totals), indent=2)
    write_text(
        METRICS,
        json.dumps(nested({**metrics, **evaluation.chosen, **timing, **debug}), indent=2) + "\n",
    )

    headline = ", ".join(f"{name} {json.dumps(metrics[name])}" for name in evaluation.headline)
    say(f"evaluate: {headline} on {counted(len(units), 'test unit')} → {METRICS}")


def main() -> None:
    runtime = params.load("runtime", Runtime)
    on_every_rank("stages.evaluate", runtime, partial(evaluate, runtime))


if __name__ == "__main__":
    run(main)

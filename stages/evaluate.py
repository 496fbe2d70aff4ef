"""Score the model on the test split, beside the task's baseline."""

import json
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from stages import params
from stages.console import counted, progress, run, say
from stages.engine.model_file import MODEL, load_model
from stages.engine.precision import choose_device, inferring
from stages.engine.runtime import Runtime
from stages.engine.scores import Evaluation, add_up, nested
from stages.formats.atomic import atomic_folder, write_text
from stages.formats.tables import save_table
from stages.formats.versions import Format

METRICS = Path("metrics/eval.json")
UNITS = Path("metrics/units.csv")
SCHEMA = Path("metrics/schema.json")
PLOTS = Path("metrics/plots")
SCHEMA_FORMAT = Format("stagewise.schema", 1)


def schema(evaluation: Evaluation) -> dict[str, object]:
    """How the columns of units.csv add up to the metrics."""
    return {
        **SCHEMA_FORMAT.stamp,
        "main": evaluation.headline[0],
        "fingerprint": evaluation.fingerprint,
        # A list, because DVC would show every number in a mapping as a metric.
        "metrics": [
            {"name": name, "reducer": "ratio", **asdict(ratio)}
            for name, ratio in evaluation.metrics.items()
        ],
    }


def main() -> None:
    runtime = params.load("runtime", Runtime)
    trained = load_model(MODEL)
    with inferring(trained.model, trained.dtype, choose_device(runtime.accelerator)):
        evaluation = trained.task.evaluation(trained.model)
        units, started = evaluation.units, time.perf_counter()
        shown = progress(units, "evaluate", len(units), "unit") if runtime.progress else units
        counts = [evaluation.score(unit) for unit in shown]
        seconds = time.perf_counter() - started
        totals = add_up(counts)
        with atomic_folder(PLOTS) as folder:
            evaluation.draw(totals, folder)

    values = {name: ratio.of(totals) for name, ratio in evaluation.metrics.items()}
    metrics = {name: value and round(value, 5) for name, value in values.items()}
    timing = {
        "seconds": round(seconds, 1),
        "samples_per_second": round(evaluation.samples / seconds, 1),
    }
    columns = [name for name, value in totals.items() if np.ndim(value) == 0]
    rows = (
        [unit, *(own[name] for name in columns)] for unit, own in zip(units, counts, strict=True)
    )
    save_table(UNITS, ["unit", *columns], rows)
    write_text(SCHEMA, json.dumps(schema(evaluation), indent=2) + "\n")
    write_text(
        METRICS, json.dumps(nested({**metrics, **evaluation.chosen, **timing}), indent=2) + "\n"
    )

    headline = ", ".join(f"{name} {json.dumps(metrics[name])}" for name in evaluation.headline)
    say(f"evaluate: {headline} on {counted(len(units), 'test unit')} → {METRICS}")


if __name__ == "__main__":
    run(main)

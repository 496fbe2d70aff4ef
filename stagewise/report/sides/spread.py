"""The record of how far the metrics move with the training seed alone."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stagewise.core.files import Format
from stagewise.core.metric_files import FOLDER
from stagewise.evaluation.intervals import Variance
from stagewise.report.sides.revision import Revision, understanding

SEEDS = FOLDER / "seeds.json"
FORMAT = Format("stagewise.seeds", 1)


@dataclass(frozen=True)
class Spread:
    seeds: Sequence[int]
    values: Mapping[str, Sequence[float]]  # by metric, for the seeds that gave it a value
    params: Mapping[str, Any]  # that it was measured with

    def deviation(self, name: str) -> float:
        return statistics.stdev(self.values[name])


def seed_variances(name: str, spreads: Sequence[Spread]) -> list[Variance]:
    """Return what two trainings add to a difference. A single record stands for both sides."""
    usable = [spread for spread in spreads if name in spread.values]
    variances = [(it.deviation(name) ** 2, len(it.values[name]) - 1) for it in usable]
    return [Variance(2 / len(usable) * variance, freedom) for variance, freedom in variances]


def save_spread(spread: Spread) -> None:
    metrics = {
        name: {"standard_deviation": float(f"{spread.deviation(name):.3g}"), "values": values}
        for name, values in spread.values.items()
    }
    record = {"seeds": spread.seeds, "metrics": metrics, "params": spread.params}
    FORMAT.write_json(SEEDS, record, indent=2)


def read_spread(revision: Revision) -> Spread | None:
    if SEEDS not in revision.files:
        return None
    record = revision.mapping(SEEDS)
    with understanding(SEEDS):
        values = {name: list(entry["values"]) for name, entry in record["metrics"].items()}
        sound = all(len(its) > 1 and all(map(math.isfinite, its)) for its in values.values())
        if not sound or not FORMAT.matches(record):
            raise ValueError
        FORMAT.require(record, SEEDS)
        return Spread(list(record["seeds"]), values, dict(record["params"]))

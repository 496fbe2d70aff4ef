"""One side's metrics, made anew from the counts in units.csv and checked against eval.json."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stagewise.core.dvc_yaml import flat
from stagewise.core.metric_files import (
    BASELINE,
    METRICS,
    RIVAL,
    SCHEMA,
    SCHEMA_FORMAT,
    TRAINING,
    UNITS,
)
from stagewise.evaluation.intervals import Columns, Measured, Reducer, columns_of, read_reducer
from stagewise.io.tables import saved_rows
from stagewise.report.markup import code
from stagewise.report.sides.revision import Corrupt, Revision, understanding

CHECKSUM_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Results:
    main: str
    metrics: Mapping[str, Reducer]
    baselines: Mapping[str, str]  # by the metric that each is the baseline of
    units: Sequence[str]  # sorted
    counts: Columns  # [unit]
    fingerprint: str
    checksums: Sequence[str]
    others: Mapping[str, Any]  # the rest of eval.json: timings and chosen settings
    training: Mapping[str, Any]
    former_names: Mapping[str, str]  # of the metrics whose old names now mean something else

    def measured(self, name: str) -> Measured:
        return Measured(self.metrics[name], self.counts)

    def value(self, name: str) -> float | None:
        return self.measured(name).value if name in self.metrics else None

    def is_the_models(self, name: str) -> bool:
        """Tell the model's own metrics from those of a baseline or the rival."""
        return not name.startswith((BASELINE, RIVAL)) and name not in self.baselines.values()

    def named_as_in(self, later: "Results") -> "Results":
        """Give the metrics the names that they have in later results, so that like meets like."""
        new = {old: name for name, old in later.former_names.items() if name not in self.metrics}
        return replace(
            self,
            main=new.get(self.main, self.main),
            metrics={new.get(name, name): metric for name, metric in self.metrics.items()},
            baselines={new.get(n, n): new.get(it, it) for n, it in self.baselines.items()},
        )

    def same_test_data(self, other: "Results") -> bool:
        if self.units != other.units:
            return False
        if shared := set(self.checksums) & set(other.checksums):
            pairs = ((self.counts[name], other.counts[name]) for name in shared)
            return all(np.allclose(*pair, rtol=CHECKSUM_TOLERANCE, atol=0) for pair in pairs)
        return self.fingerprint == other.fingerprint


def read_results(revision: Revision) -> Results:
    schema, reported = revision.mapping(SCHEMA), flat(revision.mapping(METRICS))
    units, counts = _read_units(revision)
    with understanding(SCHEMA):
        if not SCHEMA_FORMAT.matches(schema):
            raise Corrupt(SCHEMA, "is not a schema")
        SCHEMA_FORMAT.require(schema, SCHEMA)
        metrics = {str(entry["name"]): read_reducer(entry) for entry in schema["metrics"]}
        metrics = {schema["main"]: metrics[schema["main"]], **metrics}
        checksums = list(schema.get("checksums", []))
        used = [name for it in metrics.values() for name in columns_of(it)]
        for column in {*used, *checksums} - counts.keys():
            raise Corrupt(UNITS, f"has no column {code(column)}")
        others = {name: value for name, value in reported.items() if name not in metrics}
        training = flat(revision.mapping(TRAINING)) if TRAINING in revision.files else {}
        main, fingerprint, baselines = schema["main"], schema["fingerprint"], _baselines(schema)
        former = {it["name"]: it["formerly"] for it in schema["metrics"] if "formerly" in it}
        results = Results(
            main,
            metrics,
            baselines,
            units,
            counts,
            fingerprint,
            checksums,
            others,
            training,
            former,
        )
    for name in metrics:
        if name not in reported or not _agree(reported[name], results.value(name)):
            raise Corrupt(METRICS, f"does not have the {code(name)} that the units add up to")
    return results


def _baselines(schema: Mapping[str, Any]) -> dict[str, str]:
    """Find each metric's baseline: the one it names, or for a.b, baseline.a.b or baseline.a_b."""
    entries = {str(entry["name"]): entry for entry in schema["metrics"]}
    return {
        name: baseline
        for name, entry in entries.items()
        for baseline in (BASELINE + name, BASELINE + name.replace(".", "_"), entry.get("baseline"))
        if baseline in entries
    }


def _read_units(revision: Revision) -> tuple[list[str], Columns]:
    try:
        stream = io.StringIO(revision.read(UNITS).decode("utf-8-sig"), newline="")
        rows = sorted(saved_rows(stream), key=lambda row: row["unit"])
        units = [row.pop("unit") for row in rows]
        counts = {name: np.array([float(row[name]) for row in rows]) for name in rows[0]}
    except (ValueError, LookupError, csv.Error):
        raise Corrupt(UNITS, "is not a row of numbers for each unit") from None
    if len(set(units)) < len(units):
        raise Corrupt(UNITS, "has a unit twice")
    if not all(np.isfinite(column).all() for column in counts.values()):
        raise Corrupt(UNITS, "has counts that are not finite")
    return units, counts


def _agree(reported: object, added_up: float | None) -> bool:
    """Compare with eval.json, which has five decimals, or of a small value, five digits."""
    if isinstance(reported, int | float) and added_up is not None:
        last_place = 1e-5 if reported == round(reported, 5) else 1e-4 * abs(reported)
        return math.isclose(reported, added_up, rel_tol=1e-5, abs_tol=last_place)
    return reported is None and added_up is None

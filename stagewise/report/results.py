"""All that one side of a comparison says of itself, and what is wrong with it.

Its metrics are made anew from the counts in units.csv, and checked against eval.json.
"""

import csv
import io
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from stagewise.core.console import listed
from stagewise.core.dvc_yaml import LOCK, PARAMS, PIPELINE, flat
from stagewise.core.files import Format
from stagewise.core.metric_files import (
    FOLD_COLUMN,
    FOLDER,
    METRICS,
    POOLED,
    POOLED_FORMAT,
    POOLED_FROM,
    SCHEMA,
    SCHEMA_FORMAT,
    TRAINING,
    UNITS,
    Disclosure,
    names_digest,
)
from stagewise.core.redaction import masked
from stagewise.evaluation.intervals import Columns, columns_of
from stagewise.evaluation.standing import Standing
from stagewise.io.tables import saved_rows
from stagewise.report.hashes import Files
from stagewise.report.markup import code
from stagewise.report.revision import Corrupt, Revision, understanding
from stagewise.report.staleness import (
    UNCOVERED,
    Pipeline,
    frozen_stages,
    read_pipeline,
    stale_pooling,
    stale_stages,
    uncovered_imports,
)

CHECKSUM_TOLERANCE = 1e-5
SEEDS = FOLDER / "seeds.json"
FORMAT = Format("stagewise.seeds", 1)
NO_SETTINGS = "seed", "folds", "evaluate.tolerance"  # parameters that make no other model of it
TIMED = (TRAINING, METRICS)  # they differ with every run
REMEDIES = dict.fromkeys((PARAMS, PIPELINE, UNCOVERED), "Mend it.")
REMEDIES[SEEDS] = "Restore it, or run `stagewise seeds 5`."


@dataclass(frozen=True)
class Results(Standing):
    names: str  # a hash of the units' real names, which units.csv may hide
    disclosure: Disclosure | None  # None if the schema does not say
    fingerprint: str
    checksums: Sequence[str]
    others: Mapping[str, Any]  # the rest of eval.json: timings and chosen settings
    training: Mapping[str, Any]
    weights: Sequence[str]  # the hash of each model that was tested, if known
    former_names: Mapping[str, str]  # of the metrics whose old names now mean something else

    def named_as_in(self, later: "Results") -> "Results":
        """Give the metrics the names that they have in later results, so that like meets like."""
        new = {old: name for name, old in later.former_names.items() if name not in self.metrics}
        return replace(
            self,
            main=new.get(self.main, self.main),
            metrics={new.get(name, name): metric for name, metric in self.metrics.items()},
            baselines={
                new.get(name, name): new.get(baseline, baseline)
                for name, baseline in self.baselines.items()
            },
            replicates=[run.named_as_in(later) for run in cast(list[Results], self.replicates)],
        )

    def same_test_data(self, other: "Results") -> bool:
        if (self.names, self.unit_count) != (other.names, other.unit_count):
            return False
        if shared := set(self.checksums) & set(other.checksums):
            pairs = ((self.counts[name], other.counts[name]) for name in shared)
            return all(np.allclose(*pair, rtol=CHECKSUM_TOLERANCE, atol=0) for pair in pairs)
        return self.fingerprint == other.fingerprint


def read_results(revision: Revision) -> Results:
    schema, reported = revision.mapping(SCHEMA), revision.mapping(METRICS)
    units, counts = _read_units(UNITS, revision.read(UNITS))
    if not SCHEMA_FORMAT.matches(schema):
        raise Corrupt(SCHEMA, "is not a schema")
    training = flat(revision.mapping(TRAINING)) if TRAINING in revision.files else {}
    weights = [training["weights_sha256"]] if "weights_sha256" in training else []
    with understanding(SCHEMA):
        SCHEMA_FORMAT.require(schema, SCHEMA)
        results = _results(schema, units, counts, UNITS, training=training, weights=weights)
    return _with_reported(results, reported, METRICS)


def read_pooled(revision: Revision) -> Results | None:
    """Read the metrics of all folds together, if there are folds."""
    if POOLED not in revision.files or not (reported := revision.mapping(POOLED)):
        return None
    with understanding(POOLED):
        (schema,) = reported[POOLED_FROM]
        if not POOLED_FORMAT.matches(schema):
            raise ValueError
        POOLED_FORMAT.require(schema, POOLED)
        units, counts = _read_units(POOLED, "\n".join(schema["units"]).encode())
        weights = [fold["weights_sha256"] for fold in schema["folds"]]
        results = _results(schema, units, counts, POOLED, training={}, weights=weights)
        if FOLD_COLUMN not in counts:
            raise ValueError
    return _with_reported(results, reported, POOLED)


def _results(
    schema: Mapping[str, Any], units: Sequence[str], counts: Columns, table: Path, **more: Any
) -> Results:
    (samples,) = schema.get("samples", [{}])
    renamed = [entry for entry in schema["metrics"] if "formerly" in entry]
    results = Results.read(
        schema,
        counts,
        names=samples.get("names") or names_digest(units),
        disclosure=samples.get("disclosure"),
        fingerprint=schema["fingerprint"],
        checksums=list(schema.get("checksums", [])),
        others={},
        former_names={entry["name"]: entry["formerly"] for entry in renamed},
        **more,
    )
    used = {column for metric in results.metrics.values() for column in columns_of(metric)}
    if absent := {*used, *results.checksums} - counts.keys():
        raise Corrupt(table, f"has no column {code(min(absent))}")
    return results


def _with_reported(results: Results, reported: Mapping[str, Any], path: Path) -> Results:
    """Check the stated metrics against the counts, and keep whatever else is stated."""
    values = flat(reported)
    for name in results.metrics:
        if name not in values or not _agree(values.pop(name), results.value(name)):
            raise Corrupt(path, f"does not have the {code(name)} that the units add up to")
    return replace(results, others=values)


def _read_units(path: Path, table: bytes) -> tuple[list[str], Columns]:
    try:
        stream = io.StringIO(table.decode("utf-8-sig"), newline="")
        rows = sorted(saved_rows(stream), key=lambda row: row["unit"])
        units = [row.pop("unit") for row in rows]
        counts = {name: np.array([float(row[name]) for row in rows]) for name in rows[0]}
    except (ValueError, LookupError, csv.Error):
        raise Corrupt(path, "is not a row of numbers for each unit") from None
    if len(set(units)) < len(units):
        raise Corrupt(path, "has a unit twice")
    if not all(np.isfinite(column).all() for column in counts.values()):
        raise Corrupt(path, "has counts that are not finite")
    return units, counts


def _agree(reported: object, added_up: float | None) -> bool:
    """Compare with eval.json, which has five decimals, or of a small value, five digits."""
    if isinstance(reported, int | float) and added_up is not None:
        last_place = 1e-5 if reported == round(reported, 5) else 1e-4 * abs(reported)
        return math.isclose(reported, added_up, rel_tol=1e-5, abs_tol=last_place)
    return reported is None and added_up is None


@dataclass(frozen=True)
class Spread:
    seeds: Sequence[int]
    values: Mapping[str, Sequence[float]]  # by metric, for the seeds that gave it a value
    params: Mapping[str, Any]  # that it was measured with

    def deviation(self, name: str) -> float:
        return statistics.stdev(self.values[name])


def save_spread(spread: Spread) -> None:
    metrics = {
        name: {"standard_deviation": float(f"{spread.deviation(name):.3g}"), "values": values}
        for name, values in spread.values.items()
    }
    record = {"seeds": spread.seeds, "metrics": metrics, "params": masked(spread.params)}
    FORMAT.write_json(SEEDS, record, indent=2)


def read_spread(revision: Revision) -> Spread | None:
    if SEEDS not in revision.files:
        return None
    record = revision.mapping(SEEDS)
    with understanding(SEEDS):
        values = {name: list(entry["values"]) for name, entry in record["metrics"].items()}
        sound = all(
            len(series) > 1 and all(map(math.isfinite, series)) for series in values.values()
        )
        if not sound or not FORMAT.matches(record):
            raise ValueError
        FORMAT.require(record, SEEDS)
        return Spread(list(record["seeds"]), values, dict(record["params"]))


@dataclass(frozen=True)
class Fault:
    kind: Literal["missing", "corrupt", "stale", "irreproducible"]
    cause: str  # Markdown


@dataclass(frozen=True)
class Side:
    revision: Revision
    fault: Fault | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    outputs: Mapping[str, Mapping[Path, str | None]] = field(default_factory=dict)  # by stage
    results: Results | None = None
    spread: Spread | None = None
    frozen: Mapping[str, str] = field(default_factory=dict)  # what has changed, by frozen stage
    pooled: Results | None = None  # of its folds
    inputs: Mapping[str, str | None] = field(default_factory=dict)  # hashes of its code and data

    @property
    def name(self) -> str:
        return code(self.revision.name)


def read_side(revision: Revision, with_data: bool = False) -> Side:
    """Read a side. `with_data` also holds a commit to the data on this machine, as suits a head."""
    if not {METRICS, UNITS, SCHEMA} & revision.files.keys():
        remedy = "Run `dvc repro`, and commit `dvc.lock` and `metrics/`."
        return Side(revision, Fault("missing", remedy))
    try:
        pipeline, files = read_pipeline(revision), Files(revision, with_data)
        results, spread = read_results(revision), read_spread(revision)
        pooled = read_pooled(revision) if POOLED in pipeline.outs else None
        for path in (METRICS, UNITS, SCHEMA, POOLED):
            if path in pipeline.outs and files.differ_in_git(path, pipeline.outs[path]):
                raise Corrupt(path, f"is not the file that `{LOCK}` records")
        fault, frozen = _staleness(files, pipeline), frozen_stages(files, pipeline)
    except Corrupt as error:
        remedy = REMEDIES.get(error.path, "Restore it, or delete it and run `dvc repro`.")
        return Side(revision, Fault("corrupt", f"{error}. {remedy}"))
    outputs = {
        name: {path: hashed.md5 for path, hashed in stage.outs.items() if path not in TIMED}
        for name, stage in pipeline.locked.items()
    }
    return Side(
        revision, fault, pipeline.params, outputs, results, spread, frozen, pooled, pipeline.inputs
    )


def _staleness(files: Files, pipeline: Pipeline) -> Fault | None:
    if LOCK not in files.revision.files:
        return Fault("stale", f"Git has no `{LOCK}`. Run `dvc repro`, and commit it.")
    sentences = [
        f"{code(name)} imports {listed(map(code, names))}, which its `deps` do not cover, so DVC "
        f"would miss an edit there. Add {code(f'- {names[0]}')} to them in `{PIPELINE}`."
        for name, names in uncovered_imports(files.revision, pipeline).items()
    ]
    if causes := stale_stages(files, pipeline) or stale_pooling(files.revision, pipeline):
        stages = listed((f"{code(name)} ({cause})" for name, cause in causes.items()), most=4)
        sentences.append(f"Rerun {stages} with `dvc repro`.")
    return Fault("stale", " ".join(sentences)) if sentences else None

"""All that one revision says of itself, and what is wrong with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from stagewise.core.console import listed
from stagewise.core.dvc_yaml import PARAMS, PIPELINE
from stagewise.core.metric_files import METRICS, SCHEMA, TRAINING, UNITS
from stagewise.pipeline.coverage import RECORD
from stagewise.report.markup import code
from stagewise.report.sides.locked import LOCK, Pipeline, read_pipeline
from stagewise.report.sides.results import Results, read_results
from stagewise.report.sides.revision import Corrupt, Revision
from stagewise.report.sides.spread import SEEDS, Spread, read_spread
from stagewise.report.sides.staleness import matches, stale_stages, uncovered_imports

TIMED = (TRAINING, METRICS)  # they differ with every run
REMEDIES = dict.fromkeys((PARAMS, PIPELINE, RECORD), "Mend it.")
REMEDIES[SEEDS] = "Restore it, or run `stagewise seeds 5`."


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

    @property
    def name(self) -> str:
        return code(self.revision.name)


def read_side(revision: Revision) -> Side:
    if not {METRICS, UNITS, SCHEMA} & revision.files.keys():
        remedy = "Run `dvc repro`, and commit `dvc.lock` and `metrics/`."
        return Side(revision, Fault("missing", remedy))
    try:
        pipeline = read_pipeline(revision)
        results, spread = read_results(revision), read_spread(revision)
        for path in (METRICS, UNITS, SCHEMA):
            if path in pipeline.outs and not matches(revision, path, pipeline.outs[path]):
                raise Corrupt(path, f"is not the file that `{LOCK}` records")
        fault = _staleness(revision, pipeline)
    except Corrupt as error:
        remedy = REMEDIES.get(error.path, "Restore it, or delete it and run `dvc repro`.")
        return Side(revision, Fault("corrupt", f"{error}. {remedy}"))
    outputs = {
        name: {path: hashed.md5 for path, hashed in stage.outs.items() if path not in TIMED}
        for name, stage in pipeline.locked.items()
    }
    return Side(revision, fault, pipeline.params, outputs, results, spread)


def _staleness(revision: Revision, pipeline: Pipeline) -> Fault | None:
    if LOCK not in revision.files:
        return Fault("stale", f"Git has no `{LOCK}`. Run `dvc repro`, and commit it.")
    sentences = [
        f"{code(name)} imports {listed(map(code, files))}, which its `deps` do not cover, so DVC "
        f"would miss an edit there. Add {code(f'- {files[0]}')} to them in `{PIPELINE}`."
        for name, files in uncovered_imports(revision, pipeline).items()
    ]
    if causes := stale_stages(revision, pipeline):
        stages = listed((f"{code(name)} ({cause})" for name, cause in causes.items()), most=4)
        sentences.append(f"Rerun {stages} with `dvc repro`.")
    return Fault("stale", " ".join(sentences)) if sentences else None

"""A revision's stages as dvc.yaml declares them, beside what dvc.lock says of their last run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from stagewise.core import dvc_yaml
from stagewise.core.dvc_yaml import PARAMS, PARAMS_SUFFIXES, PIPELINE, Stage, Tree, overlap
from stagewise.core.metric_files import METRICS
from stagewise.report.sides.revision import Corrupt, Revision, understanding

LOCK = Path("dvc.lock")


@dataclass(frozen=True)
class Hashed:
    """A file or folder as DVC last saw it."""

    md5: str | None = None
    size: int = 0
    nfiles: int = 0


@dataclass(frozen=True)
class Locked:
    command: object
    params: Tree  # by dotted name
    deps: Mapping[Path, Hashed]
    outs: Mapping[Path, Hashed]


@dataclass(frozen=True)
class Pipeline:
    """The stages that lead to the metrics: as they would run now, and as they last ran."""

    declared: Mapping[str, Stage]
    locked: Mapping[str, Locked]

    @property
    def params(self) -> dict[str, Any]:
        return {key: value for it in self.declared.values() for key, value in it.params.items()}

    @property
    def outs(self) -> dict[Path, Hashed]:
        return {path: hashed for it in self.locked.values() for path, hashed in it.outs.items()}


def read_pipeline(revision: Revision) -> Pipeline:
    @cache
    def load(path: Path) -> Tree:
        readable = path.suffix in PARAMS_SUFFIXES and path in revision.files
        return revision.mapping(path) if readable or path in (PIPELINE, PARAMS) else {}

    with understanding(PIPELINE):
        stages = dvc_yaml.read_stages(load)
    declared, locked = dict(stages), {}
    with understanding(LOCK):
        entries = revision.mapping(LOCK).get("stages", {}) if LOCK in revision.files else {}
        for name, entry in entries.items():
            if stage := stages.get(name) or stages.get(name.partition("@")[0]):
                locked[name] = it = _locked(entry, stage.folder)
                if not stage.is_resolved:  # a rare kind of variable: as DVC last resolved it
                    declared.pop(name.partition("@")[0], None)
                    declared[name] = replace(stage, **vars(it))
    if not (needed := leading_to(METRICS, declared)):
        raise Corrupt(PIPELINE, "has no stage that writes the metrics")
    return Pipeline(
        {name: stage for name, stage in declared.items() if name in needed},
        {name: stage for name, stage in locked.items() if name in needed},
    )


def _locked(entry: Tree, folder: Path) -> Locked:
    def hashes(key: str) -> dict[Path, Hashed]:
        files = ((dvc_yaml.path_from(folder, it["path"]), it) for it in entry.get(key, []))
        return {
            at: Hashed(it.get("md5"), it.get("size", 0), it.get("nfiles", 0)) for at, it in files
        }

    values: dict[str, Any] = {}
    for file, its in entry.get("params", {}).items():
        values |= dvc_yaml.chosen_params(file, its, None)
    return Locked(entry["cmd"], values, hashes("deps"), hashes("outs"))


def leading_to(path: Path, stages: Mapping[str, Stage]) -> set[str]:
    needed: set[str] = set()
    wanted = [path]
    while wanted:
        path = wanted.pop()
        for name, stage in stages.items():
            if name not in needed and any(overlap(path, out) for out in stage.outs):
                needed.add(name)
                wanted += stage.deps
    return needed

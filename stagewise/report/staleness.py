"""Whether dvc.lock was made by the code, parameters and data beside it, as `dvc status` tells."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from stagewise.core import dvc_yaml
from stagewise.core.console import listed
from stagewise.core.dvc_yaml import LOCK, PARAMS, PARAMS_SUFFIXES, PIPELINE, Stage, Tree, overlap
from stagewise.core.files import Format
from stagewise.core.fold_paths import TEST, in_fold
from stagewise.core.metric_files import FOLDER, METRICS, POOLED, POOLED_FROM
from stagewise.pipeline.inputs import FINGERPRINTS
from stagewise.report.hashes import Files, Hashed
from stagewise.report.markup import code
from stagewise.report.revision import Corrupt, Revision, understanding

# Release 0.5.0 let a stage import code outside its deps, and recorded that here.
UNCOVERED = FOLDER / "uncovered.json"
UNCOVERED_FORMAT = Format("stagewise.uncovered", 1)


@dataclass(frozen=True)
class Locked:
    command: object
    params: Mapping[str, Tree]  # by file
    deps: Mapping[Path, Hashed]
    outs: Mapping[Path, Hashed]


@dataclass(frozen=True)
class Pipeline:
    """The stages that lead to the metrics: as they would run now, and as they last ran."""

    declared: Mapping[str, Stage]
    locked: Mapping[str, Locked]

    @property
    def params(self) -> dict[str, Any]:
        """The parameters by dotted name. Those of a frozen stage are as it last ran."""
        values: dict[str, Any] = {}
        for name, stage in self.declared.items():
            if stage.frozen and name in self.locked:
                values = dvc_yaml.dotted_params(self.locked[name].params) | values
            else:
                values |= stage.params
        return values

    @property
    def outs(self) -> dict[Path, Hashed]:
        return {
            path: hashed for stage in self.locked.values() for path, hashed in stage.outs.items()
        }

    @property
    def without_folds(self) -> dict[str, Locked]:
        """The stages of the project's own model, as they last ran."""
        own = leading_to(METRICS, self.declared)
        return {name: stage for name, stage in self.locked.items() if name in own}

    @property
    def inputs(self) -> dict[str, str | None]:
        """Hash what those ran with and did not make: code, packages and data."""
        made = [path for path in self.outs if path != FINGERPRINTS]
        inputs = {}
        for stage in self.without_folds.values():
            for path, hashed in stage.deps.items() if FINGERPRINTS not in stage.outs else ():
                if not any(overlap(path, out) for out in made):
                    inputs[path.as_posix()] = hashed.md5
        return inputs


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
                locked[name] = _locked(entry, stage.folder)
                if not stage.is_resolved:  # a rare kind of variable: as DVC last resolved it
                    declared.pop(name.partition("@")[0], None)
                    ran = locked[name]
                    declared[name] = replace(
                        stage, command=ran.command, deps=ran.deps, outs=ran.outs
                    )
    if not (needed := leading_to(METRICS, declared)):
        raise Corrupt(PIPELINE, "has no stage that writes the metrics")
    folds = load(PARAMS).get("folds", []) if leading_to(POOLED, declared) else []
    if not isinstance(folds, list):
        raise Corrupt(PARAMS, "needs a list as its `folds`, such as `[0, 1, 2, 3, 4]`")
    if folds:
        needed |= leading_to(POOLED, declared)
    return Pipeline(
        {name: stage for name, stage in declared.items() if name in needed},
        {name: stage for name, stage in locked.items() if name in needed},
    )


def _locked(entry: Tree, folder: Path) -> Locked:
    def hashes(key: str) -> dict[Path, Hashed]:
        files = entry.get(key, [])
        return {dvc_yaml.path_from(folder, file["path"]): Hashed.read(file) for file in files}

    return Locked(entry["cmd"], dict(entry.get("params", {})), hashes("deps"), hashes("outs"))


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


def stale_stages(files: Files, pipeline: Pipeline) -> dict[str, str]:
    """List the stale stages, each with its cause in Markdown."""
    causes = {}
    for name, stage in pipeline.declared.items():
        if name not in pipeline.locked:
            causes[name] = "it has never run"
            continue
        ran = pipeline.locked[name]
        changes = [] if stage.frozen else list(_changed_inputs(stage, ran, files, pipeline))
        if stage.command != ran.command:
            changes.append("its command")
        for path in stage.outs:
            if path not in ran.outs or files.differ(path, ran.outs[path], is_made=True):
                changes.append(f"its output {code(path.as_posix())}")
        if changes:
            causes[name] = f"{listed(changes, most=2)} changed"
    return causes


def stale_pooling(revision: Revision, pipeline: Pipeline) -> dict[str, str]:
    """Notice a fold that ran again after the folds were pooled, which git's files do not show."""
    if POOLED not in pipeline.outs:
        return {}
    with understanding(POOLED):
        for pooling in revision.mapping(POOLED).get(POOLED_FROM, []):
            for fold in pooling["folds"]:
                test = in_fold(Path(TEST), fold["fold"])
                if pipeline.outs.get(test, Hashed()).md5 != fold["md5"]:
                    return {"folds": f"{code(test.as_posix())} changed"}
    return {}


def frozen_stages(files: Files, pipeline: Pipeline) -> dict[str, str]:
    """List the frozen stages that would otherwise be stale, each with its cause in Markdown."""
    causes = {}
    for name, stage in pipeline.declared.items():
        if stage.frozen and name in pipeline.locked:
            changes = list(_changed_inputs(stage, pipeline.locked[name], files, pipeline))
            causes[name] = listed(changes)
    return {name: cause for name, cause in causes.items() if cause}


def _changed_inputs(stage: Stage, ran: Locked, files: Files, pipeline: Pipeline) -> Iterator[str]:
    with understanding(LOCK):
        yield from map(code, stage.changed_params(ran.params))
    for path in stage.deps:
        if path not in ran.deps:
            yield code(path.as_posix())
        elif _has_changed(path, stage, ran.deps[path], files, pipeline):
            yield code(path.as_posix()) + _hint(path, ran.deps[path], files)


def _has_changed(
    path: Path, stage: Stage, hashed: Hashed, files: Files, pipeline: Pipeline
) -> bool:
    if (parent := files.tracked_parent(path)) and Path(f"{parent}.dvc") in stage.deps:
        return files.is_on_disk and bool(files.differ_on_disk(path, hashed))
    made = pipeline.outs
    verdict = files.differ(path, hashed, is_made=any(overlap(path, out) for out in made))
    if verdict is None and path in made:
        return made[path].md5 != hashed.md5
    return bool(verdict)


def _hint(path: Path, hashed: Hashed, files: Files) -> str:
    """Explain a difference that `dvc status` may not show where the data is."""
    if (files.revision.folder / path).exists() and files.is_on_disk:
        return ""
    if parent := files.tracked_parent(path):
        pointer = code(f"{parent.as_posix()}.dvc")
        return f", or else another part of {pointer}, which then belongs in the stage's `deps`,"
    held = len(files.held(path))
    if not 0 < held < hashed.nfiles:
        return ""
    remedy = "commit those that it ignores, or hide them in `.dvcignore`"
    return f", of whose {hashed.nfiles} files git has {held} ({remedy}),"


def uncovered_imports(revision: Revision, pipeline: Pipeline) -> dict[str, list[str]]:
    """List, by stage, the files that its present code was seen to import outside its deps."""
    if UNCOVERED not in revision.files:
        return {}
    record, found = revision.mapping(UNCOVERED), dict[str, list[str]]()
    UNCOVERED_FORMAT.require(record, UNCOVERED)
    with understanding(UNCOVERED):
        for entry in record["entries"]:
            now = {file: _short_hash(revision, file) for file in entry["code"]}
            if (stage := pipeline.declared.get(entry["stage"])) and now == entry["code"]:
                for file in entry["files"]:
                    if not any(map(Path(file).is_relative_to, stage.deps)):
                        found.setdefault(entry["stage"], []).append(file)
    return found


def _short_hash(revision: Revision, file: str) -> str:
    source = revision.files.get(Path(file), bytes)()
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:8]

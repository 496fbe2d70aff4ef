"""Whether dvc.lock was made by the code and parameters beside it, judged without the data."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from stagewise.core import dvc_yaml
from stagewise.core.console import listed
from stagewise.core.dvc_yaml import PARAMS, PARAMS_SUFFIXES, PIPELINE, Stage, Tree, overlap
from stagewise.core.metric_files import METRICS
from stagewise.pipeline import coverage
from stagewise.report.markup import code
from stagewise.report.revision import Corrupt, Revision, understanding

LOCK = Path("dvc.lock")
IGNORE = Path(".dvcignore")
LARGEST_BYTES = 200e6  # anything larger is data, wherever it lies
LFS_POINTER = b"version https://git-lfs"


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
        return {
            key: value for stage in self.declared.values() for key, value in stage.params.items()
        }

    @property
    def outs(self) -> dict[Path, Hashed]:
        return {
            path: hashed for stage in self.locked.values() for path, hashed in stage.outs.items()
        }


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
                    declared[name] = replace(stage, **vars(locked[name]))
    if not (needed := leading_to(METRICS, declared)):
        raise Corrupt(PIPELINE, "has no stage that writes the metrics")
    return Pipeline(
        {name: stage for name, stage in declared.items() if name in needed},
        {name: stage for name, stage in locked.items() if name in needed},
    )


def _locked(entry: Tree, folder: Path) -> Locked:
    def hashes(key: str) -> dict[Path, Hashed]:
        found = {}
        for file in entry.get(key, []):
            hashed = Hashed(file.get("md5"), file.get("size", 0), file.get("nfiles", 0))
            found[dvc_yaml.path_from(folder, file["path"])] = hashed
        return found

    values: dict[str, Any] = {}
    for file, tree in entry.get("params", {}).items():
        values |= dvc_yaml.chosen_params(file, tree, None)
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


def stale_stages(revision: Revision, pipeline: Pipeline) -> dict[str, str]:
    """List the stale stages, each with its cause in Markdown."""
    causes = {}
    for name, declared in pipeline.declared.items():
        if name not in pipeline.locked:
            causes[name] = "it has never run"
        elif not declared.frozen and (
            changes := list(_changes(declared, pipeline.locked[name], revision, pipeline))
        ):
            causes[name] = f"{listed(changes, most=2)} changed"
    return causes


def uncovered_imports(revision: Revision, pipeline: Pipeline) -> dict[str, list[str]]:
    """List, by stage, the files that it was seen to import and that its deps do not cover."""
    if coverage.RECORD not in revision.files:
        return {}
    record = revision.mapping(coverage.RECORD)
    coverage.FORMAT.require(record, coverage.RECORD)
    with understanding(coverage.RECORD):
        found = {
            name: coverage.uncovered(record["entries"], name, stage, revision.files)
            for name, stage in pipeline.declared.items()
        }
    return {name: files for name, files in found.items() if files}


def differing(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    same = {key for key in before.keys() & after.keys() if _same(before[key], after[key])}
    return [key for key in {**before, **after} if key not in same]


def _same(one: object, other: object) -> bool:
    return one == other or (one != one and other != other)  # NaN


def _hashed_files(revision: Revision, folder: Path) -> list[Path]:
    lines = revision.read(IGNORE).decode(errors="replace") if IGNORE in revision.files else ""
    ignored = GitIgnoreSpec.from_lines(lines.splitlines())
    return [path for path in revision.below(folder) if not ignored.match_file(path)]


def matches(revision: Revision, path: Path, locked: Hashed) -> bool:
    """Tell whether a file or folder is what DVC hashed, but for line endings, which git changes."""
    is_file = path in revision.files
    files = [path] if is_file else _hashed_files(revision, path)
    contents = {file: revision.read(file) for file in files}
    if any(data.startswith(LFS_POINTER) for data in contents.values()):
        return True
    for ending in (None, b"\n", b"\r\n"):
        sums = {file.relative_to(path).as_posix(): _md5(contents[file], ending) for file in files}
        listing = json.dumps([{"md5": sums[name], "relpath": name} for name in sorted(sums)])
        if locked.md5 == (sums["."] if is_file else f"{_md5(listing.encode())}.dir"):
            return True
    return False


def _md5(data: bytes, ending: bytes | None = None) -> str:
    if ending:
        data = data.replace(b"\r\n", b"\n").replace(b"\n", ending)
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def _changes(now: Stage, then: Locked, revision: Revision, pipeline: Pipeline) -> Iterator[str]:
    yield from map(code, differing(then.params, now.params))
    if now.command != then.command:
        yield "its command"
    if set(now.outs) != then.outs.keys():
        yield "its list of outputs"
    for path in dict.fromkeys([*then.deps, *now.deps]):
        on_both = path in now.deps and path in then.deps
        if not on_both or _changed(path, then.deps[path], revision, pipeline):
            held, hashed = len(_hashed_files(revision, path)), then.deps.get(path, Hashed()).nfiles
            lacking = f", of whose {hashed} files git has {held}," if 0 < held < hashed else ""
            yield code(path.as_posix()) + lacking


def _changed(path: Path, locked: Hashed, revision: Revision, pipeline: Pipeline) -> bool:
    """Tell whether a dependency changed. What git lacks, such as a cluster's data, has not."""
    if (made := pipeline.outs.get(path)) and path not in revision.files:
        return made.md5 != locked.md5
    is_outside = path.is_absolute() or ".." in path.parts
    if is_outside or any(overlap(path, link) for link in revision.links):
        return False
    if (pointer := Path(f"{path}.dvc")) in revision.files:
        with understanding(pointer):
            return bool(revision.mapping(pointer)["outs"][0]["md5"] != locked.md5)
    if locked.size > LARGEST_BYTES:
        return False
    if path not in revision.files:
        held = len(_hashed_files(revision, path))
        if not held or any(overlap(path, out) for out in pipeline.outs):
            return path.suffix == ".py"
        is_source = path == Path(str(pipeline.params.get("convert.source")))
        if is_source and held < locked.nfiles:  # a README among files that git ignores
            return False
    return not matches(revision, path, locked)

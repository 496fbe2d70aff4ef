"""Whether dvc.lock was made by the code and parameters beside it, judged without the data."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from stagewise.core.console import listed
from stagewise.core.dvc_yaml import Stage, overlap
from stagewise.pipeline import coverage
from stagewise.report.markup import code
from stagewise.report.sides.locked import Hashed, Locked, Pipeline
from stagewise.report.sides.revision import Revision, understanding

IGNORE = Path(".dvcignore")
LARGEST_BYTES = 200e6  # anything larger is data, wherever it lies
LFS_POINTER = b"version https://git-lfs"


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
        sums = {it.relative_to(path).as_posix(): _md5(contents[it], ending) for it in files}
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
    if path.is_absolute() or ".." in path.parts or any(overlap(path, it) for it in revision.links):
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

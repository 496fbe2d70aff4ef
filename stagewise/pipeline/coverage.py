"""Noticing that a stage imports files which its `deps` do not cover, and keeping a record of it.

DVC may bring an earlier run back from its cache without running the stage. So an entry of the
record is not cleared by the next run: it holds whenever the stage's code is what it was then.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stagewise.core.console import UserError, listed, warn
from stagewise.core.dvc_yaml import PIPELINE, Stage, running_stage, stages_around
from stagewise.core.files import Format
from stagewise.core.project import LIBRARY

RECORD = Path("metrics/uncovered.json")
FORMAT = Format("stagewise.uncovered", 1)
GUARD = {b"from stagewise import guard_stage", b"guard_stage()"}  # all of stages/__init__.py

Entry = Mapping[str, Any]  # a `stage`, its uncovered `files`, and hashes of its other `code`


def check_deps(folder: Path, imported: Iterable[Path]) -> None:
    """Warn of the imported files that the running stage does not depend on, and record them."""
    try:
        root, stages = stages_around(folder)
        name = running_stage()
        if name not in stages:
            return
        stage, files = stages[name], _project_files(root, imported)
        if missed := _outside(stage, files):
            lines = "".join(f"\n      - {os.path.relpath(file, stage.folder)}" for file in missed)
            warn(
                f"{PIPELINE}: {name} imports {listed(missed)}, and its deps do not cover that. DVC "
                "would miss an edit there, so `stagewise report --check` fails until you add this "
                f"to the deps of {name}:{lines}"
            )
        code = {file: _hash((root / file).read_bytes()) for file in files if file not in missed}
        _record(root / RECORD, stage, {"stage": name, "files": missed, "code": code})
    except UserError as error:  # the stage is over, and its exit status is settled
        warn(str(error))


def uncovered(
    entries: Sequence[Entry], name: str, stage: Stage, code: Mapping[Path, Callable[[], bytes]]
) -> list[str]:
    """List the files that the stage, with this code, imports outside its deps."""
    files: set[str] = set()
    for entry in entries:
        now = {file: _hash(code.get(Path(file), bytes)()) for file in entry["code"]}
        if entry["stage"] == name and now == entry["code"]:
            files.update(entry["files"])
    return _outside(stage, sorted(files))


def _record(path: Path, stage: Stage, new: Entry) -> None:
    """Add this run's entry, and drop the stage's earlier ones that its deps now cover."""
    before = FORMAT.read_json(path)["entries"] if path.exists() else []
    kept = [old for old in before if old["stage"] != new["stage"] or _outside(stage, old["files"])]
    if new["files"] and new not in kept:
        kept.append(new)
    if kept != before:
        FORMAT.write_json(path, {"entries": kept})


def _outside(stage: Stage, files: Iterable[str]) -> list[str]:
    return [file for file in files if not any(map(Path(file).is_relative_to, stage.deps))]


def _project_files(root: Path, imported: Iterable[Path]) -> list[str]:
    """Keep those that belong to the project, and not to the library or an environment in it."""
    others = LIBRARY, Path(sys.prefix), Path(sys.base_prefix)
    foreign = [folder for folder in others if root in folder.parents]
    files = set()
    for spelled in imported:
        path = Path(os.path.normpath(spelled))
        if root not in path.parents or any(map(path.is_relative_to, foreign)):
            continue
        name = path.relative_to(root)
        if "site-packages" not in name.parts and path.is_file() and not _is_empty_package(path):
            files.add(name.as_posix())
    return sorted(files)


def _is_empty_package(path: Path) -> bool:
    lines = (line.partition(b"#")[0].strip() for line in path.read_bytes().splitlines())
    return path.name == "__init__.py" and set(lines) <= {b"", *GUARD}


def _hash(code: bytes) -> str:
    return hashlib.sha256(code.replace(b"\r\n", b"\n")).hexdigest()[:8]

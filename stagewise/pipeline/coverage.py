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
        if not (stage := stages.get(name := running_stage())):
            return
        own = _own_files(root, imported)
        if missed := _outside(stage, own):
            lines = "".join(f"\n      - {os.path.relpath(it, stage.folder)}" for it in missed)
            warn(
                f"{PIPELINE}: {name} imports {listed(missed)}, and its deps do not cover that. DVC "
                "would miss an edit there, so `stagewise report --check` fails until you add this "
                f"to the deps of {name}:{lines}"
            )
        before = FORMAT.read_json(root / RECORD)["entries"] if (root / RECORD).exists() else []
        entries = [it for it in before if it["stage"] != name or _outside(stage, it["files"])]
        code = {it: _hash((root / it).read_bytes()) for it in own if it not in missed}
        if missed and (entry := {"stage": name, "files": missed, "code": code}) not in entries:
            entries.append(entry)
        if entries != before:
            FORMAT.write_json(root / RECORD, {"entries": entries})
    except UserError as error:  # the stage is over, and its exit status is settled
        warn(str(error))


def uncovered(
    entries: Sequence[Entry], name: str, stage: Stage, code: Mapping[Path, Callable[[], bytes]]
) -> list[str]:
    """List the files that the stage, with this code, imports outside its deps."""

    def holds(entry: Entry) -> bool:
        return all(_hash(code.get(Path(it), bytes)()) == old for it, old in entry["code"].items())

    current = (entry for entry in entries if entry["stage"] == name and holds(entry))
    return _outside(stage, sorted({file for entry in current for file in entry["files"]}))


def _outside(stage: Stage, files: Iterable[str]) -> list[str]:
    return [it for it in files if not any(Path(it).is_relative_to(dep) for dep in stage.deps)]


def _own_files(root: Path, imported: Iterable[Path]) -> list[str]:
    """Keep those that belong to the project, and not to the library or an environment in it."""
    environments = [it for it in map(Path, (sys.prefix, sys.base_prefix)) if root in it.parents]
    own = {
        path.relative_to(root)
        for path in (Path(os.path.normpath(it)) for it in imported if str(it).startswith(str(root)))
        if root in path.parents
        and not any(map(path.is_relative_to, environments))
        and not path.is_relative_to(LIBRARY)
        and path.is_file()
        and not _is_empty_package(path)
    }
    return sorted(it.as_posix() for it in own if "site-packages" not in it.parts)


def _is_empty_package(path: Path) -> bool:
    lines = (line.partition(b"#")[0].strip() for line in path.read_bytes().splitlines())
    return path.name == "__init__.py" and set(lines) <= {b"", *GUARD}


def _hash(code: bytes) -> str:
    return hashlib.sha256(code.replace(b"\r\n", b"\n")).hexdigest()[:8]

"""A stage's data and code, and a hash of them for keeping results where DVC does not look."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from stagewise.core.console import UserError, warn
from stagewise.core.dvc_files import DvcView, absolute, dvc_root_of, repository_of
from stagewise.core.dvc_yaml import PIPELINE, Stage, running_stage, stages_around
from stagewise.core.fold_paths import FOLD
from stagewise.core.project import LIBRARY

FINGERPRINTS = Path("fingerprints")
UNREADABLE = re.compile(r"\$\{|^\w+:/")  # an unknown variable, or a URL


def inputs_hash(stage_name: str, settings: object, skipped: Container[Path] = ()) -> str:
    """Hash `settings`, and the names and contents of the inputs of `stages.STAGE_NAME`'s stage."""
    project, name, stage = stage_running(stage_name)
    for dep in filter(UNREADABLE.search, map(str, stage.deps)):
        warn(f"{PIPELINE}: {dep} cannot be read here; if it changes, delete the checkpoints")
    own_code = (path for path in fingerprinted(project, stage) if LIBRARY not in path.parents)
    repository = repository_of(project)
    digest = hashlib.sha256(json.dumps([settings, name.partition("@")[2]], sort_keys=True).encode())
    for path in [*input_files(project, stage.deps, DvcView(project)), *own_code]:
        if Path(os.path.relpath(path)) not in skipped:
            # An experiment's copy of the project lies elsewhere each time.
            inside = path.is_relative_to(repository)
            digest.update(os.fsencode(os.path.relpath(path, project) if inside else path) + b"\0")
            with path.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:16]


def input_files(root: Path, deps: Iterable[Path], view: DvcView) -> Iterator[Path]:
    """Yield the files that DVC hashes for these deps, but for the bytecode that a run writes."""
    for dep in deps:
        files = view.files(absolute(root / dep))
        yield from sorted(path for path in files if path.parent.name != "__pycache__")


def fingerprints_of(stage: Stage) -> list[Path]:
    return [path for path in stage.deps if path.parent == FINGERPRINTS]


def fingerprinted(root: Path, stage: Stage) -> dict[Path, str]:
    """Read the files that a stage's fingerprint lists, each with its hash."""
    files = {}
    for path in filter(Path.is_file, (root / dep for dep in fingerprints_of(stage))):
        for name, digest in re.findall(r"(?m)^(.+\.py) (\w+)$", path.read_text(encoding="utf-8")):
            folder = LIBRARY.parent if name.startswith(f"{LIBRARY.name}/") else root
            files[absolute(folder / name)] = digest
    return files


def prefer_copied_code(root: Path, stage: Stage) -> None:
    """In an experiment's copy, import the packages among the deps from there.

    An editable install would lead to the workspace's code, which DVC does not record for it.
    """
    if real_dvc_root().resolve() == dvc_root_of(root):
        return
    for dep in stage.deps:
        package = absolute(root / dep)
        while (package.parent / "__init__.py").is_file():
            package = package.parent
        if (package / "__init__.py").is_file() and str(package.parent) not in sys.path:
            sys.path.insert(1, str(package.parent))


def real_project() -> Path:
    """Return the project's root, also from the copy that a queued experiment runs in."""
    if "DVC_ROOT" not in os.environ:
        return Path()
    project = stages_around(Path.cwd())[0]
    return real_dvc_root() / project.relative_to(dvc_root_of(project))


def real_dvc_root() -> Path:
    """Return the folder that has DVC's set-up: the real project, or a folder above it."""
    return Path(os.environ.get("DVC_ROOT") or dvc_root_of(Path.cwd()))


def stage_running(wanted: str) -> tuple[Path, str, Stage]:
    """Find the stage that DVC is running or, outside DVC, the first of that kind."""
    project, stages = stages_around(Path.cwd())
    if running_stage() in stages:
        return project, running_stage(), stages[running_stage()]
    for name, stage in stages.items():
        runs_it = name == wanted or f"stages.{wanted}" in str(stage.command)
        if runs_it and (not FOLD or name.endswith(f"@{FOLD}")):
            return project, name, stage
    raise UserError(f"{PIPELINE}: no stage runs stages.{wanted}, to take the deps from")

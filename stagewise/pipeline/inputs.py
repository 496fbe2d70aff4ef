"""A hash of a stage's data and code, for keeping results where DVC does not look."""

import hashlib
import json
import os
import re
from collections.abc import Container
from pathlib import Path

from stagewise.core.console import UserError, warn
from stagewise.core.dvc_yaml import PIPELINE, Stage, running_stage, stages_around


def inputs_hash(stage_name: str, settings: object, skipped: Container[Path] = ()) -> str:
    """Hash `settings` and the deps of the stage that runs `stages.STAGE_NAME`."""
    project, name, stage = stage_running(stage_name)
    digest = hashlib.sha256(json.dumps([settings, name.partition("@")[2]], sort_keys=True).encode())
    for path in (file for dep in stage.deps for file in _files(project, dep)):
        if path not in skipped:
            with path.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:16]


def real_project() -> Path:
    """Return the project's root, also from the copy that a queued experiment runs in."""
    if "DVC_ROOT" not in os.environ:
        return Path()
    project = stages_around(Path.cwd())[0]
    return real_dvc_root() / project.relative_to(_dvc_root_of(project))


def real_dvc_root() -> Path:
    """Return the folder that has DVC's set-up: the real project, or a folder above it."""
    return Path(os.environ.get("DVC_ROOT") or _dvc_root_of(Path.cwd()))


def _dvc_root_of(folder: Path) -> Path:
    return next((path for path in (folder, *folder.parents) if (path / ".dvc").is_dir()), folder)


def stage_running(wanted: str) -> tuple[Path, str, Stage]:
    """Find the stage that DVC is running or, outside DVC, the first of that kind."""
    project, stages = stages_around(Path.cwd())
    if running_stage() in stages:
        return project, running_stage(), stages[running_stage()]
    for name, stage in stages.items():
        if name == wanted or f"stages.{wanted}" in str(stage.command):
            return project, name, stage
    raise UserError(f"{PIPELINE}: no stage runs stages.{wanted}, to take the deps from")


def _files(project: Path, dep: Path) -> list[Path]:
    if re.search(r"\$\{|^\w+:/", str(dep)):  # an unknown variable, or a URL
        warn(f"{PIPELINE}: {dep} cannot be read here; if it changes, delete the checkpoints")
        return []
    path = Path(os.path.relpath(project / dep))
    below = (file for file in path.rglob("[!.]*") if "__pycache__" not in file.parts)
    return sorted(filter(Path.is_file, below)) if path.is_dir() else [path]

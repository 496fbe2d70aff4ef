"""Running a DVC experiment in a temporary copy, so the workspace keeps its model and metrics."""

import json
from collections.abc import Mapping
from pathlib import Path

from stagewise.core.console import UserError
from stagewise.core.dvc_yaml import overlap
from stagewise.pipeline.programs import dvc, git, has_identity
from stagewise.report.sides.locked import Pipeline
from stagewise.report.sides.revision import HERE, require_project


def require_experiments() -> None:
    require_project()
    if not has_identity(HERE):
        raise UserError("experiments are git commits; set git's user.name and user.email first")


def run_experiment(name: str, values: Mapping[str, object], pipeline: Pipeline) -> bool:
    """Run with these parameters, in place of any experiment of that name. Tell whether it ran."""
    # DVC's --force would replace an earlier experiment too, but rerun every stage.
    start = git(HERE, "rev-parse", "HEAD")
    git(HERE, "update-ref", "-d", f"refs/exps/{start[:2]}/{start[2:]}/{name}")
    flags = [f"--set-param=++{key}={json.dumps(it)}" for key, it in values.items()]
    flags += [f"--copy-paths={path}" for path in _unknown_to_git(pipeline)]
    return dvc(HERE, "--wait-for-lock", "exp", "run", "--temp", f"--name={name}", *flags)


def _unknown_to_git(pipeline: Pipeline) -> list[Path]:
    """List the inputs inside the project that a temporary copy would lack."""
    stages = pipeline.declared.values()
    made = [out for stage in stages for out in stage.outs]
    given = {dep for it in stages for dep in it.deps if not any(overlap(dep, out) for out in made)}
    inputs = [dep for dep in given if not Path(f"{dep}.dvc").exists()]
    untracked = git(HERE, "ls-files", "-z", "--others", "--directory").split("\0")[:-1]
    return [path for path in map(Path, untracked) if any(overlap(path, dep) for dep in inputs)]

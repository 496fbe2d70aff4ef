"""`stagewise init`: a self-contained project with its own copy of the code."""

import importlib
import io
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ruamel.yaml import YAML

from stages.console import UserError, say
from stages.scaffold import params_file
from stages.scaffold.pins import own_version, pinned_requirements

PACKAGE = Path(__file__).parents[1]
TEMPLATE = PACKAGE / "scaffold" / "template"


def init_project(folder: Path, task: str, data: Path | None, assignments: Sequence[str]) -> None:
    tasks = sorted(path.parent.name for path in PACKAGE.glob("*/pipeline.yaml"))
    if task not in tasks:
        raise UserError(f"--task {task}: there is no such task, only {', '.join(tasks)}")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder}: exists and is not an empty folder; choose a new one")
    description = importlib.import_module(f"stages.{task}.project")

    values = params_file.parse_assignments(assignments)
    if values.setdefault("task", task) != task:
        raise UserError("--set task: choose the task with --task")
    if data:
        values["convert.source"] = data
    for key in values.keys() & set(description.PATH_PARAMETERS):
        values[key] = _input_path(Path(str(values[key])), folder)
    own_data = "convert.source" in values
    kinds = params_file.all_sections(description.SECTIONS)
    if own_data:
        kinds.pop("simulate", None)
    sections = params_file.fill(kinds, values)
    if own_data:
        description.check_data(sections)

    files = _template(task, own_version()) | {
        "params.yaml": params_file.render(sections),
        "dvc.yaml": _pipeline(task, simulated=not own_data),
        "requirements.txt": pinned_requirements(),
    }
    left_out = shutil.ignore_patterns("__pycache__", "scaffold", *(set(tasks) - {task}))
    with _emptied_on_failure(folder):
        shutil.copytree(PACKAGE, folder / "stages", ignore=left_out, copy_function=shutil.copyfile)
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        _start_repository(folder)
    say(f"init: a project for the {task} task → {folder}. Next:\n")
    say(f"  cd {shlex.quote(str(folder))}\n  dvc repro    # or `make`, for a venv of its own")


def _input_path(path: Path, folder: Path) -> str:
    """Absolute, because queued experiments run in a copy of the project somewhere else."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    if folder.resolve().is_relative_to(path.resolve()):
        raise UserError(f"{folder}: is inside the data, {path}; put the project somewhere else")
    return os.path.abspath(path)


def _template(task: str, version: str) -> dict[str, str]:
    """Packaging tools drop hidden files, so their templates are named `dot-…`."""
    files = {}
    for path in (path for path in TEMPLATE.rglob("*") if path.is_file()):
        text = (
            path.read_text(encoding="utf-8").replace("@TASK@", task).replace("@VERSION@", version)
        )
        files[path.relative_to(TEMPLATE).as_posix().replace("dot-", ".")] = text
    return files


def _pipeline(task: str, simulated: bool) -> str:
    yaml, stream = YAML(), io.StringIO()
    yaml.indent(sequence=4, offset=2)
    pipeline = yaml.load(PACKAGE / task / "pipeline.yaml")
    if not simulated:
        pipeline["stages"].pop("simulate", None)
    yaml.dump(pipeline, stream)
    return stream.getvalue()


def _start_repository(folder: Path) -> None:
    def call(*command: str, check: bool = True) -> bool:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if check and done.returncode:
            raise UserError(f"{folder}: `{shlex.join(command)}` failed: {done.stderr.strip()}")
        return not done.returncode

    # The template holds all that `dvc init` would write, with analytics switched off.
    call("git", "init", "--quiet", "--initial-branch=main")
    call("git", "add", "--all")
    known = call("git", "var", "GIT_COMMITTER_IDENT", check=False)
    identity = (
        [] if known else ["-c", "user.name=stagewise", "-c", "user.email=stagewise@localhost"]
    )
    call("git", *identity, "commit", "--quiet", "--message", "Start a stagewise project")
    if not known:
        say("note: git has no user.name and user.email yet; `dvc exp run` needs them")


@contextmanager
def _emptied_on_failure(folder: Path) -> Iterator[None]:
    existed = folder.exists()
    try:
        yield
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        if existed:
            folder.mkdir(exist_ok=True)
        raise

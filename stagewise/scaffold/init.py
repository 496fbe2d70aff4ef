"""`stagewise init`: a project of a few small files, and a wheel of the library."""

import io
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ruamel.yaml import YAML

from stagewise import __version__
from stagewise.core.console import Question, UserError, say
from stagewise.core.files import atomic_file, write_text, writing
from stagewise.core.project import LIBRARY, stock_tasks
from stagewise.core.spec import Preset, stock_spec
from stagewise.pipeline.fingerprints import fingerprints
from stagewise.scaffold import params_file
from stagewise.scaffold.params_file import TOP, all_sections
from stagewise.scaffold.repository import Place, commit_project, place_of
from stagewise.scaffold.requirements import pinned_requirements
from stagewise.scaffold.wheel import WHEEL, build_wheel
from stagewise.training.devices import LOGGERS

TEMPLATE = LIBRARY / "scaffold" / "template"
WORKFLOW = ".github/workflows/report.yml"


def init_project(
    folder: Path, task: str, data: Path | None, assignments: Sequence[str], preset: str = ""
) -> None:
    tasks = stock_tasks()
    if task not in tasks:
        raise UserError(f"--task {task}: there is no such task, only {', '.join(tasks)}")
    if folder.exists() and not _is_empty(folder):
        raise UserError(f"{folder}: exists and is not an empty folder; choose a new one")
    place = place_of(folder)
    if place.workflow.exists():
        raise UserError(f"{place.workflow}: exists already; move it, or choose another folder")
    description = stock_spec(task)

    chosen, kinds = _preset(task, preset), all_sections(task)
    values = {**chosen.values, **params_file.parse_assignments(assignments, kinds)}
    if values.get("task", task) != task:
        raise UserError("--set task: choose the task with --task")
    if data and "convert" not in kinds:
        raise UserError(
            f"--data: the {task} task reads what its Dataset reads; name the data there"
        )
    if data:
        values["convert.source"] = data
    for key in values.keys() & set(description.path_parameters):
        values[key] = _input_path(Path(str(values[key])), folder)
    own_data = "convert.source" in values
    if own_data:
        kinds.pop("simulate", None)
    sections = params_file.fill(task, kinds, values)
    question = None
    try:
        if own_data:
            description.check_data(sections["convert"])
    except Question as asked:
        question = asked
    ignored = description.dvcignore(sections["convert"]) if own_data else ""
    extras = description.extras(sections["convert"]) if own_data else ()
    logger = sections["runtime"].model_dump()["logger"]
    extras = [chosen.extra, *extras, logger if logger in LOGGERS else ""]
    main = values.get("evaluate.main")
    if own_data and not main and (main := description.main_metric(sections["convert"])):
        sections["evaluate"] = sections["evaluate"].model_copy(update={"main": main})
    link = description.data_link
    if linked := own_data and link and Path(values["convert.source"]).is_dir():
        sections["convert"] = sections["convert"].model_copy(update={"source": str(link)})

    shown = [*description.headline[:1], main] if main else description.headline
    files = _template(task, place, [*shown, *(it for it in kinds if it not in (TOP, "tune"))]) | {
        "params.yaml": params_file.render(sections),
        "dvc.yaml": pipeline_text(task, simulated=not own_data),
        "requirements.txt": f"./{WHEEL}\n" + pinned_requirements(",".join(filter(None, extras))),
    }
    files[".dvcignore"] += ignored
    with _undone_on_failure(folder, place.workflow), writing(folder):
        with atomic_file(folder / WHEEL) as draft:
            draft.write_bytes(build_wheel())
        for name, text in files.items():
            write_text(place.workflow if name == WORKFLOW else folder / name, text)
        for path, text in fingerprints(folder.resolve()).items():
            write_text(folder / path, text)
        if linked:
            (folder / str(link)).symlink_to(values["convert.source"])
        commit_project(
            place, ["Start a stagewise project", _command(task, preset, data, assignments)]
        )
    if question:
        say(f"init: answer this in {folder / 'params.yaml'}, or convert will stop at it.")
        say(f"{question}\n")
    say(f"init: a project for the {task} task → {folder}. Next:\n")
    say(f"  cd {shlex.quote(str(folder))}\n  dvc repro    # or `make`, for a venv of its own")


def _preset(task: str, name: str) -> Preset:
    presets = stock_spec(task).presets
    if name and name not in presets:
        known = f"only {', '.join(presets)}" if presets else "nor any other"
        raise UserError(f"--preset {name}: the {task} task has no such preset, {known}")
    return presets.get(name, Preset({}))


def _input_path(path: Path, folder: Path) -> str:
    """Make the path absolute, because queued experiments run in a copy somewhere else."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    if folder.resolve().is_relative_to(path.resolve()):
        raise UserError(f"{folder}: is inside the data, {path}; put the project somewhere else")
    return os.path.abspath(path)


def stock_files(task: str) -> dict[str, str]:
    """Read the template of a task's project, with its blanks still in it.

    Packaging tools drop hidden files, so their templates are named `dot-…`.
    """
    files = {}
    for part in (TEMPLATE / "shared", TEMPLATE / task):
        for path in part.rglob("[!.]*"):
            if path.is_file() and "__pycache__" not in path.parts and path.name != "pipeline.yaml":
                name = path.relative_to(part).as_posix().replace("dot-", ".")
                files[name] = path.read_text(encoding="utf-8")
    # A task with no script to derive from it is an example, of which the project gets its own copy.
    example = (LIBRARY / "tasks" / task / "task.py").read_text(encoding="utf-8")
    return {f"stages/{task}/task.py": example} | files


def _template(task: str, place: Place, columns: Sequence[str]) -> dict[str, str]:
    """Fill in the template, which has all that `dvc init` would write, with analytics off."""
    folder = place.folder.as_posix()
    blanks = {
        "TASK": task,
        "VERSION": __version__,
        "PYTHON": f"{sys.version_info.major}.{sys.version_info.minor}",
        "SHOWN": "|".join(columns),
        "FOLDER": json.dumps(folder),
        "WORKFLOW": json.dumps("Metrics" if folder == "." else f"Metrics of {folder}"),
    }
    return {
        name: re.sub(r"@([A-Z]+)@", lambda blank: blanks[blank[1]], text)
        for name, text in stock_files(task).items()
    }


def pipeline_text(task: str, simulated: bool) -> str:
    yaml, stream = YAML(), io.StringIO()
    yaml.indent(sequence=4, offset=2)
    yaml.width = 100
    pipeline = yaml.load(TEMPLATE / task / "pipeline.yaml")
    if not simulated:
        pipeline["stages"].pop("simulate", None)
    yaml.dump(pipeline, stream)
    return stream.getvalue()


def _command(task: str, preset: str, data: Path | None, assignments: Sequence[str]) -> str:
    """Spell the command out for the first commit's message, where an upgrade finds it."""
    source = ["--data", os.path.abspath(data)] if data else []
    source += ["--preset", preset] if preset else []
    settings = (word for assignment in assignments for word in ("--set", assignment))
    return shlex.join(["stagewise", "init", "DIR", "--task", task, *source, *settings])


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and all(path.name == ".git" for path in folder.iterdir())


@contextmanager
def _undone_on_failure(folder: Path, workflow: Path) -> Iterator[None]:
    before = set(folder.iterdir()) if folder.exists() else None
    try:
        yield
    except BaseException:
        with suppress(OSError):
            workflow.unlink()
        for path in [folder] if before is None else set(folder.iterdir()) - before:
            if path.is_file():
                path.unlink()
            else:
                shutil.rmtree(path, ignore_errors=True)
        raise

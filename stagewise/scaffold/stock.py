"""The files of a stock project, made from the template."""

import io
import json
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from ruamel.yaml import YAML

from stagewise import __version__
from stagewise.core.dvc_yaml import PARAMS, PIPELINE, Stage, parse_yaml, read_stages
from stagewise.core.metric_files import PRIVATE
from stagewise.core.params import Section
from stagewise.core.project import LIBRARY
from stagewise.pipeline.pins import OTHER_MAKEFILE, REQUIREMENTS, make_command
from stagewise.scaffold import params_file
from stagewise.scaffold.blocks import appended, with_block
from stagewise.scaffold.editing import BLANK
from stagewise.scaffold.fold_stages import with_fold_stages
from stagewise.scaffold.repository import Place
from stagewise.scaffold.requirements import with_requirements

TEMPLATE = "scaffold/template"  # in the library
WORKFLOW = ".github/workflows/report.yml"
# What stagewise's files are called in a folder that has its own of the usual name.
OTHER_NAMES = {
    "Makefile": OTHER_MAKEFILE.name,
    "README.md": "STAGEWISE.md",
    "data/README.md": "data/STAGEWISE.md",
    WORKFLOW: ".github/workflows/stagewise.yml",
}

# These start a .gitignore, before stagewise's block. From then on they are the user's lines.
IGNORED_DATA = """\
# Data stays out of git. `dvc add data/FILE` has DVC keep it.
/data/
!/data/
/data/**
!/data/**/
!/data/**/.gitignore
"""
IGNORED_RESULTS = (
    "checkpoints/",
    "replies/",
    "predicted/",
    "profiles/",
    "dvc_plots/",
    "lr_find.png",
    "tune.png",
    "compare.png",
    "report.html",
)


def project_files(
    task: str,
    place: Place,
    sections: Mapping[str, Section] | None = None,
    extras: Iterable[str] = (),
    renamed: Collection[str] = (),
) -> dict[str, str]:
    """Make the text of each file of a stock project, by its path from the project's folder.

    Only the wheel and the fingerprints are not among them. `sections` are the parameters, by
    default the task's own; without `simulate` among them there is no such stage. `extras` are
    those of stagewise that the project needs, and `renamed` are the keys of OTHER_NAMES that apply.
    """
    sections = sections or params_file.fill(task, params_file.all_sections(task), {})
    names = {name: OTHER_NAMES[name] for name in renamed}
    if place.folder != Path():
        names[WORKFLOW] = place.workflow

    folder = place.folder.as_posix()
    blanks = {
        "TASK": task,
        "VERSION": __version__,
        "PYTHON": f"{sys.version_info.major}.{sys.version_info.minor}",
        "MAKE": make_command(names.values()),
        "OUTPUTS": names.get("data/README.md", "data/README.md"),
        "FOLDER": json.dumps(folder),
        "WORKFLOW": json.dumps("Metrics" if folder == "." else f"Metrics of {folder}"),
    }
    files = {}
    for name, text in stock_files(task).items():
        files[names.get(name, name)] = BLANK.sub(lambda blank: blanks[blank[1]], text)

    files[PARAMS.name] = params_file.render(sections)
    files[PIPELINE.name] = pipeline_text(task, simulated="simulate" in sections)
    files[REQUIREMENTS.name] = with_requirements("", extras)
    files[".dvcignore"] = with_block("", files[".dvcignore"])
    rules = appended(_output_rules(files[PIPELINE.name]), files[".gitignore"])
    files[".gitignore"] = with_block(appended(IGNORED_DATA, ignore_rules(IGNORED_RESULTS)), rules)
    return files


def renamed_in(project: Path) -> list[str]:
    """List the keys of OTHER_NAMES under whose other name an existing project has its file."""
    return [name for name, other in OTHER_NAMES.items() if (project / other).is_file()]


def stock_files(task: str, library: Path = LIBRARY) -> dict[str, str]:
    """Read the template of a task's project, with its blanks still in it.

    Packaging tools drop hidden files, so their templates are named `dot-…`. A task's file and
    the shared one of the same name are joined.
    """
    files: dict[str, str] = {}
    for part in (library / TEMPLATE / task, library / TEMPLATE / "shared"):
        for path in sorted(part.rglob("[!.]*")):
            if path.is_file() and "__pycache__" not in path.parts and path.name != "pipeline.yaml":
                name = path.relative_to(part).as_posix().replace("dot-", ".")
                files[name] = appended(files.get(name, ""), path.read_text(encoding="utf-8"))
    script = f"stages/{task}/task.py"
    if script not in files:  # the task is an example, of which the project gets its own copy
        files[script] = (library / "tasks" / task / "task.py").read_text(encoding="utf-8")
    return files


def pipeline_text(task: str, simulated: bool, library: Path = LIBRARY) -> str:
    yaml, stream = YAML(), io.StringIO()
    yaml.indent(sequence=4, offset=2)
    yaml.width = 100
    pipeline = yaml.load(library / TEMPLATE / task / "pipeline.yaml")
    if not simulated:
        pipeline["stages"].pop("simulate", None)
    yaml.dump(pipeline, stream)
    return with_fold_stages(stream.getvalue())


def stages_of(pipeline: str) -> dict[str, Stage]:
    """Read the stages in the text of a stock dvc.yaml."""
    tree = parse_yaml(pipeline, PIPELINE.name)
    return read_stages(lambda path: tree if path == PIPELINE else {"folds": []})


def outputs_of(pipeline: str) -> list[Path]:
    return [path for stage in stages_of(pipeline).values() for path in stage.outs]


def tracked_outputs(pipeline: str) -> list[str]:
    """Give git's patterns for the outputs that it tracks: all but data, samples and the model."""
    patterns = []
    for path in outputs_of(pipeline):
        if path.parts[0] not in ("data", "models") and path != PRIVATE:
            patterns += [f"/{path}"] if path.suffix else [f"/{path}", f"/{path}/**"]
    return patterns


def ignore_rules(names: Iterable[str | Path]) -> str:
    return "".join(f"/{name}\n" for name in names)


def _output_rules(pipeline: str) -> str:
    """Name each output, so that no rule hides or exposes a file of the user's beside it."""
    tracked = tracked_outputs(pipeline)
    cached = [path for path in outputs_of(pipeline) if f"/{path}" not in tracked]
    return (
        "# The stages' outputs: DVC caches the first, and git tracks the others.\n"
        + ignore_rules(cached)
        + "".join(f"!{pattern}\n" for pattern in tracked)
    )

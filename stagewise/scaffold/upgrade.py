"""`stagewise upgrade`: moving the project in this folder to the running release.

All changes are worked out first, so that a stop leaves every file as it was.
"""

import io
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from stagewise import __version__
from stagewise.core.console import UserError, counted, explaining, say
from stagewise.core.dvc_yaml import PARAMS, PIPELINE, parse_yaml, stages_around
from stagewise.core.files import writing
from stagewise.core.fold_paths import FOLDERS
from stagewise.core.metric_files import PLOTS, POOLED, PRIVATE, UNITS
from stagewise.core.params import DEFAULT_TASK, Project
from stagewise.core.project import (
    LIBRARY,
    SET_ASIDE,
    STAGES,
    ProjectCode,
    is_project,
    stock_tasks,
    using_code,
)
from stagewise.pipeline import pins
from stagewise.pipeline.fingerprints import fingerprints
from stagewise.pipeline.programs import ask_git, git_bytes
from stagewise.pipeline.sources import (
    DIGITS,
    FORMER_SOURCES,
    former_line,
    released_files,
    text_hash,
)
from stagewise.report.staleness import UNCOVERED
from stagewise.scaffold import copied, editing, params_file, stock
from stagewise.scaffold.blocks import block_of, with_block
from stagewise.scaffold.copied import Copy
from stagewise.scaffold.editing import read_text
from stagewise.scaffold.fold_stages import with_fold_stages
from stagewise.scaffold.imports import ImportRewriter, module_name
from stagewise.scaffold.init import undone_on_failure, write_file
from stagewise.scaffold.released import FIRST, LAST_UNCORRECTED, migrate_params
from stagewise.scaffold.repository import place_of
from stagewise.scaffold.requirements import (
    needed_packages,
    requirement_conflicts,
    with_requirements,
)
from stagewise.scaffold.wheel import WHEEL, build_wheel, installed_stagewise

WHEELS = f"{pins.VENDOR}/stagewise-*.whl"
WITH_BLOCKS = ".gitignore", ".dvcignore"
KEPT_BLANKS = "FOLDER", "PYTHON", "WORKFLOW"  # whose values the user may have chosen
NEVER_MERGED = "metrics/", "prompt.txt"  # a record, and a prompt whose replies were paid for


@dataclass
class Plan:
    """What the upgrade will do, by paths from the project's folder."""

    texts: dict[str, str] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stops: list[str] = field(default_factory=list)

    def text(self, path: str | Path) -> str:
        """Read a file as it will be."""
        return self.texts.get(str(path), read_text(path))

    def stop_at_edit(self, path: str, description: str) -> None:
        way_on = f"  To go on, set your file aside:  mv {path} {path}{SET_ASIDE}"
        self.stops.append(f"{description}\n{way_on}")


@dataclass(frozen=True)
class StockFile:
    """A file of the running release's template."""

    name: str  # which is its path too, unless the project has another file of that name
    template: str  # with its blanks
    filled: str


def upgrade_project() -> None:
    has_pipeline = PIPELINE.is_file() or Path(f"{PIPELINE}{SET_ASIDE}").is_file()
    if not (STAGES.is_dir() and PARAMS.is_file() and has_pipeline):
        raise UserError(f"run this in the root of a project, beside {PIPELINE} and {PARAMS}")
    if Path(LIBRARY.name).resolve() == LIBRARY.resolve():
        raise UserError("this folder holds the running library itself, and so has no wheel to swap")
    values = parse_yaml(read_text(PARAMS), str(PARAMS))
    if not isinstance(values, dict):
        raise UserError(f"{PARAMS}: expected sections of `key: value` lines")
    if PIPELINE.is_file() and not stages_around(Path.cwd())[1]:
        raise UserError(f"{PIPELINE}: has no stages")
    task, plan = str(values.get("task", DEFAULT_TASK)), Plan()

    with using_code(ProjectCode(None)):  # the project's own code cannot run yet
        copy = copied.find_copy()
        release = _plan_for_copy(plan, task, copy) if copy else _plan_for_wheel(plan, task)
    _plan_requirements(plan)
    if plan.stops:
        raise UserError("\n\n".join(["nothing was changed, because of this:", *plan.stops]))
    _plan_params(plan, task, release)
    _plan_former_sources(plan)
    _tell(plan, release, _apply(plan))


def _plan_for_copy(plan: Plan, task: str, copy: Copy) -> Version:
    """Replace the copied code with scripts, and point all that is the user's at the library."""
    pipeline = read_text(PIPELINE)
    used = [name for name in copy.tasks if name == task or f"stages.{name}." in pipeline]
    files = _stock_files(task, used)
    scripts = {path: file.filled for path, file in files.items() if path.startswith("stages/")}
    for path in copy.edited:
        plan.stop_at_edit(path, copied.describe_edit(copy.release, path, task, scripts))
    for path in copy.users:
        if path in scripts or (path.startswith("stagewise/") and path.endswith(".py")):
            plan.stops.append(f"{path}: the library needs this name; move your file elsewhere")
    plan.texts |= scripts
    plan.deleted += [path for path in copy.stock if path not in scripts]

    for path, file in files.items():
        if path in scripts:
            continue
        old = copied.stock_text(copy.release, file.name, path)
        if old is None and Path(path).exists() and file.name in released_files()[copy.release]:
            _keep_or_stop(plan, path, "is edited, and git's history lacks the stock file")
        else:
            _plan_file(plan, path, file, old)
    if copied.is_stock("pyproject.toml"):
        plan.deleted.append("pyproject.toml")
    elif Path("pyproject.toml").exists():
        plan.notes.append(
            "pyproject.toml: is kept for your edits, but `make` no longer installs it. Remove its "
            f"`stagewise` script, and name any package of yours in {pins.REQUIREMENTS}"
        )
    if UNCOVERED.exists():  # a stage now stops where it made an entry there
        plan.deleted.append(str(UNCOVERED))
    _plan_imports(plan, copy.modules(), scripts, skipped=copy.edited)

    for path in copy.users:
        if Path(path).match("stages/*/task.py"):
            _plan_flags(plan, Path(path).parent)
    new_pipeline = stock.pipeline_text(task if task in used else "blank", simulated=True)
    pipeline = copied.migrate_pipeline(pipeline, new_pipeline, task, copy.users, scripts)
    plan.texts[str(PIPELINE)] = _plan_folds(plan, pipeline)
    _plan_privacy(plan)
    return Version(copy.release)


def _plan_folds(plan: Plan, pipeline: str) -> str:
    """Add the stages of a cross-validation, unless the project uses their names for its own."""
    if "folds" in parse_yaml(read_text(PARAMS), str(PARAMS)):
        plan.stops.append(f"{PARAMS}: the library needs the key `folds`; rename yours")
    for path in filter(os.path.lexists, (FOLDERS, POOLED)):
        plan.stops.append(f"{path}: the library needs this name; move yours elsewhere")
    return with_fold_stages(pipeline)


def _plan_privacy(plan: Plan) -> None:
    if os.path.lexists(PRIVATE):
        plan.stops.append(f"{PRIVATE}: evaluate would replace it; move it elsewhere")
    if UNITS.exists() or PLOTS.exists():
        plan.notes.append(
            f"from its next run on, evaluate puts your samples and their names in {PRIVATE}, which "
            "git ignores, unless evaluate.examples is true. Git's history still has the old "
            f"pictures and names that you committed, in {PLOTS} and {UNITS}"
        )


def _plan_flags(plan: Plan, task_folder: Path) -> None:
    code = "".join(plan.text(path) for path in task_folder.rglob("*.py"))
    path = str(task_folder / "project.py")
    before = "" if path in plan.deleted else plan.text(path)
    after = copied.declared_flags(before, code, _base_task(code))
    if after != before:
        plan.texts[path] = after
        plan.notes.append(f"{path}: declares the flags of `predict` that the task reads")


def _plan_for_wheel(plan: Plan, task: str) -> Version:
    """Carry the changes between the template in the project's wheel and the running one."""
    name, wheel = _old_wheel(plan)
    release = Version(name.split("-")[1])
    if release > Version(__version__):
        raise UserError(
            f"this project is at stagewise {release}, and the running one is the older "
            f"{__version__}; run `make`, and use the stagewise in .venv"
        )
    plan.deleted += [str(path) for path in Path().glob(WHEELS) if path != WHEEL]
    with TemporaryDirectory() as folder:
        with explaining(name, "is no wheel; restore it", BadZipFile), ZipFile(wheel) as archive:
            archive.extractall(folder)
        _plan_template(plan, task, Path(folder, LIBRARY.name))
        changed = {}
        for path in Path(folder).rglob("*.py"):
            inside, source = path.relative_to(folder).as_posix(), read_text(path)
            if inside != "stagewise/__init__.py" and source != read_text(LIBRARY.parent / inside):
                changed[module_name(inside)] = source
    plan.texts[str(PIPELINE)] = plan.text(PIPELINE).replace(name, WHEEL.name)
    _plan_imports(plan, changed, {})
    return release


def _plan_template(plan: Plan, task: str, old_library: Path) -> None:
    """Merge what has changed in the template since `old_library` into the project's files."""
    known = [name for name in stock_tasks() if (old_library / "tasks" / name).is_dir()]
    used = [name for name in known if (STAGES / name).is_dir()]
    files = _stock_files(task, used)
    old: dict[str, str] = {}
    for source in _template_tasks(task, used):
        old |= stock.stock_files(source, old_library)
    if task in used:
        new = stock.pipeline_text(task, _is_simulated(task))
        files[PIPELINE.name] = StockFile(PIPELINE.name, new, new)
        old[PIPELINE.name] = stock.pipeline_text(task, _is_simulated(task), old_library)
    for path, file in files.items():
        _plan_file(plan, path, file, old.get(file.name))

    for path in sorted(old.keys() - files.keys() - {copied.BLANK_TASK}):
        if path.startswith("stages/") and Path(path).exists():
            if read_text(path) == old[path]:
                plan.deleted.append(path)
            else:
                plan.notes.append(
                    f"{path}: is kept for your edits, but this release does not use it"
                )


def _old_wheel(plan: Plan) -> tuple[str, io.BytesIO]:
    """Read the project's wheel. One that pins a git URL may have it only in its history."""
    if wheels := sorted(Path().glob(WHEELS)):
        pinned = [path for path in wheels if path.name in read_text(pins.REQUIREMENTS)]
        path = (pinned or wheels)[0]
        return path.name, io.BytesIO(path.read_bytes())
    last_written = "log", "-1", "--no-renames", "--diff-filter=AM", "--format=%H", "--name-only"
    if found := ask_git(Path(), *last_written, "--relative", "--", WHEELS):
        commit, name, *_ = found.split()
        return Path(name).name, io.BytesIO(git_bytes(Path(), "show", f"{commit}:./{name}"))
    plan.notes.append(
        f"{pins.VENDOR}/ had no wheel to tell the old release by, so the scripts and the defaults "
        "stay as they were; compare them with those of a new project"
    )
    return WHEEL.name, io.BytesIO(build_wheel())


def _template_tasks(task: str, used: list[str]) -> list[str]:
    """Order the stock tasks so that the project's own comes last. Any other takes blank's files."""
    return sorted(used, key=lambda name: name == task) or ["blank"]


def _is_simulated(task: str) -> bool:
    return not PIPELINE.exists() or f"stages.{task}.simulate" in read_text(PIPELINE)


def _stock_files(task: str, used: list[str]) -> dict[str, StockFile]:
    """Gather the running release's files for a project with these stock tasks, by their paths."""
    place, renamed, files = place_of(Path()), stock.renamed_in(Path()), {}
    paths = {name: stock.OTHER_NAMES[name] for name in renamed}
    if place.folder != Path():
        paths[stock.WORKFLOW] = place.workflow
    for source in _template_tasks(task, used):
        sections = params_file.fill(source, params_file.all_sections(source), {})
        if not _is_simulated(source):
            sections.pop("simulate", None)
        filled = stock.project_files(source, place, sections, renamed=renamed)
        for name, template in stock.stock_files(source).items():
            is_users = name == copied.BLANK_TASK or (name == "data/README.md" and source != task)
            if not is_users and not name.startswith(".dvc/"):
                path = paths.get(name, name)
                files[path] = StockFile(name, template, filled[path])
    return files


def _plan_file(plan: Plan, path: str, file: StockFile, old: str | None) -> None:
    """Bring a file from the template `old`, if it had one, to the new one with the user's edits."""
    text = read_text(path)
    if path in WITH_BLOCKS:
        is_new = path == ".dvcignore" and block_of(text) is None
        add_block = copied.with_first_block if is_new else with_block
        plan.texts[path] = add_block(text, block_of(file.filled) or "")
    elif not Path(path).exists():
        if old is None or Path(path + SET_ASIDE).exists():  # otherwise the user has no use for it
            plan.texts[path] = file.filled
    elif old is None:
        if path.startswith("stages/") and text != file.filled:
            plan.stops.append(f"{path}: the library needs this name; move your file elsewhere")
    elif not path.startswith(NEVER_MERGED):
        values, found = editing.blanks_in(file.template, file.filled), editing.blanks_in(old, text)
        base = editing.filled(old, values | found)
        kept = {blank: value for blank, value in found.items() if blank in KEPT_BLANKS}
        new = editing.filled(file.template, values | kept)
        if (result := editing.merged(base, text, new)) is not None:
            plan.texts[path] = result
        else:
            cause = f"has this edit, where the release changes it too:\n{editing.diff(base, text)}"
            _keep_or_stop(plan, path, cause)


def _keep_or_stop(plan: Plan, path: str, cause: str) -> None:
    """Deal with an edit that cannot be carried over. A text or a task works as it is."""
    if path.endswith((".md", "/task.py")):
        plan.notes.append(f"{path}: is kept for your edits, in place of the new release's")
    else:
        plan.stop_at_edit(path, f"{path}: {cause}\n  Make the edit again in the new file.")


def _plan_imports(
    plan: Plan, old: Mapping[str, str], scripts: Mapping[str, str], skipped: Container[str] = ()
) -> None:
    """Rewrite the user's imports of the `old` modules, which are given with their source."""
    current = {module_name(path): text for path, text in scripts.items()}
    for path in _source_files() if old else ():
        is_stock = path in plan.deleted or path in scripts or path in skipped
        if is_stock or path.startswith("stagewise/"):
            continue
        text = plan.text(path)
        if path.endswith(".ipynb"):
            if any(module in old for module in re.findall(r"(?:from|import) (stage[\w.]+)", text)):
                plan.notes.append(f"{path}: check its imports, as a notebook is not rewritten")
        elif path.startswith("stages/") or re.search(r"(from|import).*\bstage(s|wise)\b", text):
            try:
                plan.texts[path] = ImportRewriter(path, text, old, current).rewritten()
            except UserError as error:
                plan.stops.append(str(error))


def _source_files() -> Iterator[str]:
    """Walk the project's Python files and notebooks, outside data, builds and other projects."""
    for folder, folders, names in os.walk("."):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in folders
        is_other = is_environment or folder in ("./build", "./data") or is_project(Path(folder))
        if is_other and folder != ".":
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.endswith((".py", ".ipynb")) and not Path(folder, name).is_symlink():
                yield Path(folder, name).as_posix()


def _base_task(code: str) -> str:
    """Name the stock task that a user's task derives from, if any."""
    found = re.search(r"stagewise\.tasks\.(\w+)\.task\b", code)
    return found[1] if found else ""


def _plan_requirements(plan: Plan) -> None:
    """Pin the running packages, with the extras that were pinned. The user's own lines stay."""
    text = read_text(pins.REQUIREMENTS)
    before = pins.pinned_versions(block_of(text) or text)
    extras = _extras_among(before)
    if block_of(text) is None:  # in a copied project, nothing marks the lines that `init` wrote
        needed = needed_packages(*extras)
        lines = [line for line in text.splitlines() if _plain_pin(line) not in needed]
        text = "".join(f"{line}\n" for line in lines)

    for line in re.findall(r"(?m)^[ \t]*stagewise(?![\w.-]).*\n?", text):
        text = text.replace(line, "")
        if (url := pins.GIT_URL.search(line)) and pins.is_installed_from(url[1]):
            text = f"{line.rstrip()}\n{text}"
        else:
            plan.notes.append(
                f"{pins.REQUIREMENTS}: the wheel takes the place of `{line.strip()}`, from which "
                "this stagewise was not installed"
            )
    text = re.sub(rf"{pins.WHEEL.pattern}.*\n?", "", text, flags=re.MULTILINE)
    plan.stops += requirement_conflicts(text, extras)
    plan.texts[str(pins.REQUIREMENTS)] = text = with_requirements(text, extras)

    after = pins.pinned_versions(text)
    changed = [name for name in before if after.get(name, before[name]) != before[name]]
    if changed:
        pairs = ", ".join(f"{name} {before[name]} → {after[name]}" for name in changed)
        plan.notes.append(f"{pins.REQUIREMENTS}: pins {pairs}")
    if dropped := sorted(before.keys() - after.keys()):
        plan.notes.append(f"{pins.REQUIREMENTS}: no longer pins {', '.join(dropped)}")


def _plain_pin(line: str) -> str | None:
    found = re.fullmatch(r"([\w.-]+)==[\w.!]+", line)
    return canonicalize_name(found[1]) if found else None


def _extras_among(packages: Container[str]) -> list[str]:
    """Find the extras of stagewise of which every package is among these."""
    by_extra = defaultdict(list)
    for line in installed_stagewise().requires or []:
        if found := re.search(r"""extra == ["'](\w+)""", line):
            by_extra[found[1]].append(canonicalize_name(Requirement(line).name))
    return [extra for extra, names in by_extra.items() if all(name in packages for name in names)]


def _plan_params(plan: Plan, task: str, release: Version) -> None:
    if release == FIRST:  # when a stock task had no defaults of its own to pass on
        task = _base_task(plan.text(STAGES / task / "task.py")) or task
    named = set()
    for stage in parse_yaml(plan.text(PIPELINE), str(PIPELINE))["stages"].values():
        named |= {name for name in stage.get("params", []) if str(name).isidentifier()}
    sections = named - Project.model_fields.keys()
    text, notes = migrate_params(read_text(PARAMS), release, task, sections)
    if "folds" in named and "folds" not in parse_yaml(text, str(PARAMS)):
        text = editing.with_value(text, ["folds"], [])
    plan.texts[str(PARAMS)] = text
    plan.notes += notes


def _plan_former_sources(plan: Plan) -> None:
    """Record that rewritten files compute what they did, for models that know them by hashes."""
    code = [path for path in _source_files() if path not in plan.deleted]
    if not any(re.search(r"\bsources\b *[:=]", plan.text(path)) for path in code):
        return
    lines = read_text(FORMER_SOURCES).splitlines()
    for path in code:
        then, now = text_hash(read_text(path)), text_hash(plan.text(path))
        if path.startswith("stages/") and then != now:
            name = path.removeprefix("stages/")
            entries = (line.split() for line in lines)
            earlier = [entry[1] for entry in entries if entry[::2] == [name, then[:DIGITS]]]
            lines += [former_line(name, digest, now) for digest in [*earlier, then]]
    if lines:
        plan.texts[str(FORMER_SOURCES)] = "".join(f"{line}\n" for line in lines)


def _apply(plan: Plan) -> list[str]:
    """Make all of the changes or none, and return the files that were written."""
    contents = {}
    for name, text in plan.texts.items():
        path = Path(name)
        before = path.read_bytes() if path.is_file() else b""
        is_same = text == editing.decoded(before)
        contents[path] = before if is_same else editing.encoded(text, like=before)
    contents[WHEEL] = build_wheel()
    deleted = [Path(path) for path in plan.deleted if Path(path) not in contents]

    with undone_on_failure([*contents, *deleted]), writing(Path()):
        written = _write_changed(contents)
        for path in deleted:
            path.unlink()
        listings = {path: text.encode() for path, text in fingerprints(Path.cwd()).items()}
        with undone_on_failure(listings):
            written += _write_changed(listings)

    folders = {folder for path in deleted for folder in path.parents[:-1]}
    for folder in sorted(folders, reverse=True):
        if {path.name for path in folder.iterdir()} <= {"__pycache__", ".DS_Store"}:
            shutil.rmtree(folder, ignore_errors=True)
    return written


def _write_changed(contents: Mapping[Path, bytes]) -> list[str]:
    written = []
    for path, data in contents.items():
        if not path.exists() or path.read_bytes() != data:
            write_file(path, data)
            written.append(str(path))
    return written


def _tell(plan: Plan, release: Version, written: list[str]) -> None:
    if not written and not plan.deleted:
        say(f"upgrade: the project is at this stagewise {__version__} already")
        return
    say(f"upgrade: from stagewise {release} to {__version__}")
    if plan.deleted:
        say(f"  deleted {counted(len(plan.deleted), 'unedited stock file')}")
    say(f"  wrote {', '.join(sorted(written))}")
    runtime = parse_yaml(read_text(PARAMS), str(PARAMS)).get("runtime") or {}
    checkpoints = Path(os.path.expandvars(runtime.get("checkpoints_path", "checkpoints")))
    for folder in sorted({path.parent for path in checkpoints.expanduser().glob("*/step_*.ckpt")}):
        plan.notes.append(
            f"{folder}: holds an interrupted training, which starts anew if its code has changed. "
            "To go on with it, start it, stop it, and move these files over those in its new folder"
        )
    if release <= LAST_UNCORRECTED:
        plan.notes.append(
            "input that gave a wrong result now gives the right one, or stops. Scores that a leak "
            "flattered will fall; CHANGELOG.md in stagewise's repository lists each case"
        )
    for note in plan.notes:
        say(f"  {note}")
    say("Nothing is committed; `git diff` shows the changes. Next:\n")
    for path in sorted(STAGES.rglob(f"*{SET_ASIDE}")):
        say(f"  carry over the edit in {path}, and delete that file; until then no stage runs")
    make = pins.make_command(os.listdir())
    say(f"  {make}    # installs the new pins, and reruns the stages whose code has changed")

"""The part of an upgrade that is only for projects of 0.3.0 and 0.5.0, which copied the code."""

import ast
import os
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagewise.core.console import UserError
from stagewise.core.dvc_yaml import PIPELINE, parse_yaml, path_from
from stagewise.core.metric_files import PRIVATE
from stagewise.core.project import SET_ASIDE, stock_tasks
from stagewise.core.spec import stock_spec
from stagewise.pipeline.inputs import FINGERPRINTS
from stagewise.pipeline.programs import GitError, ask_git, git_bytes
from stagewise.pipeline.sources import is_released, released_files, text_hash
from stagewise.scaffold.blocks import with_block
from stagewise.scaffold.editing import decoded, diff, read_text, with_entry, with_items
from stagewise.scaffold.imports import definitions, find_home, members, module_name

PACKAGES = "stages", "stagewise"
BLANK_TASK, BLANK_FLAGS = "stages/blank/task.py", "stages/blank/project.py"  # for users to edit
# Where those releases filled in the blanks of their templates.
BLANKS = {
    "TASK": r"(?<=^The `)\w+(?=` pipeline, written by)",
    "VERSION": r'(?<=written by stagewise )\S+(?=\.$)|(?<=^version = ")\S+(?="  # that stages/)',
    "PYTHON": r'(?<=python-version: ")[\d.]+',
    "SHOWN": r"(?<=^SHOWN = ).*",
    "FOLDER": r'(?<=working-directory: )".*',
    "WORKFLOW": r'(?<=^name: )".*',
}
# What `predict` used to pass to a task that declared no flags.
UNDECLARED_FLAGS = {
    "threshold": "float | None = Field(None, ge=0, le=1)",
    "zoom": "float | None = Field(None, ge=0.01, le=8)",
    "steps": "int | None = Field(None, ge=1)",
    **dict.fromkeys(["subcells", "poly_order"], "int | None = Field(None)"),
    **dict.fromkeys(["trajectory", "key", "pattern", "frames"], "str | None = Field(None)"),
    **dict.fromkeys(["periodic", "basis"], "str | None = Field(None)"),
}
SWAP_LAYERS = """\
  Then make this the body of `build_model`:
        model = super().build_model()
        for layer in model.modules():
            if type(layer) is {stock}:
                layer.__class__ = {edited}
        return model"""
FLAGS_MODULE = '''\
from pydantic import Field

from stagewise import Description, Section


class PredictFlags(Section):
    """The flags of `stagewise predict` that the task reads from `request.options`."""

{fields}


DESCRIPTION = {description}
'''


@dataclass(frozen=True)
class Copy:
    """The files in stages/ and stagewise/, by whose they are."""

    release: str
    stock: list[str]
    edited: list[str]
    users: list[str]

    @property
    def tasks(self) -> list[str]:
        """The stock tasks that were copied."""
        return [task for task in stock_tasks() if f"stages/{task}" in map(_part, self.stock)]

    def modules(self) -> dict[str, str]:
        """Read each stock module's source. A package that holds a user's file is the user's."""
        parts, modules = set(map(_part, self.stock)), {}
        for path in {*released_files()[self.release], *self.stock}:
            prefix = path.removesuffix("__init__.py")
            is_users = any(name.startswith(prefix) for name in self.users)
            if path.endswith(".py") and _part(path) in parts and not is_users:
                modules[module_name(path)] = read_text(path)
        return {name: source for name, source in modules.items() if name not in PACKAGES}


def find_copy() -> Copy | None:
    """Sort the files of the project in this folder, if it holds a copy."""
    hashes = {path: text_hash(read_text(path)) for path in _files_in(*PACKAGES)}
    stock = [path for path in hashes if is_released(path, hashes[path]) and path != BLANK_TASK]
    if not any(path.startswith("stages/engine/") and read_text(path) for path in stock):
        return None

    def matches(release: str) -> int:
        known = released_files()[release]
        return sum(hashes[path].startswith(tuple(known.get(path, ()))) for path in stock)

    release = max(released_files(), key=matches)
    # A user's own task may have the name of a stock one that was never copied.
    copied = {_part(path) for path in stock if read_text(path)}
    absent = tuple({f"stages/{task}/" for task in stock_tasks() if f"stages/{task}" not in copied})
    stock = [path for path in stock if not path.startswith(absent)]
    edited, users = [], []
    for path in sorted(hashes.keys() - set(stock)):
        was_stock = path in released_files()[release] and not path.startswith(absent)
        if was_stock and path not in (BLANK_TASK, BLANK_FLAGS):
            edited.append(path)
        else:
            users.append(path)
    return Copy(release, stock, edited, users)


def is_stock(path: str) -> bool:
    return is_released(path, text_hash(_with_blanks(read_text(path))))


def stock_text(release: str, name: str, path: str) -> str | None:
    """Find the release's file `name`, with its blanks: at `path`, or in git's history."""
    hashes = tuple(released_files()[release].get(name, ()))
    texts = map(_with_blanks, _versions(name, path)) if hashes else ()
    return next((text for text in texts if text_hash(text).startswith(hashes)), None)


def _with_blanks(text: str) -> str:
    for blank, pattern in BLANKS.items():
        text = re.sub(pattern, f"@{blank}@", text, count=1, flags=re.MULTILINE)
    return text


def _versions(name: str, path: str) -> Iterator[str]:
    yield read_text(path)
    commits = (ask_git(Path(), "log", "--format=%H", "--", path) or "").split()
    # The upgrade from 0.3.0 to 0.5.0 kept the stock project under a tag.
    for version in [f"stock:{name}", *(f"{commit}:./{path}" for commit in reversed(commits))]:
        with suppress(GitError):
            yield decoded(git_bytes(Path(), "show", version))


def with_first_block(text: str, lines: str) -> str:
    """Start a .dvcignore with stagewise's block, so that the user's rules still win over it."""
    kept = text.splitlines(keepends=True)
    for line in lines.splitlines(keepends=True):
        if line in kept:
            kept.remove(line)
    return with_block("", lines) + "".join(kept)


def describe_edit(release: str, path: str, task: str, scripts: Collection[str]) -> str:
    """Show an edit of stock code, and how the upgraded project can carry it."""
    before, after = stock_text(release, path, path), read_text(path)
    task_file = f"stages/{task}/task.py"
    if before is None:
        return (
            f"{path}: differs from the stock file, which git's history lacks; compare it with the "
            f"release's. An override in the new {task_file} can carry the edit."
        )
    lines = [f"{path}: is stock code with this edit:", diff(before, after)]
    if path in scripts and not path.endswith("/task.py"):
        lines.append(f"  The new {path} is a short script of your own. Make the edit there,")
        lines.append("  or have the script call your version of the library's function.")
        return "\n".join(lines)
    old, new = definitions(before), definitions(after)
    if not _changed(old, new):
        lines.append(f"  It changes no function or class. If you need it, put it in {task_file}.")
    for name in _changed(old, new):
        home = find_home(module_name(path), name, before) if name in old else None
        node, original = new[name], old.get(name)
        if not isinstance(node, ast.ClassDef) or not isinstance(original, ast.ClassDef) or not home:
            place = f"is now {'.'.join(home)}" if home else "has no match in the library"
            lines.append(f"  {name} {place}. Copy yours, and override what uses it.")
        elif path.endswith("/task.py"):
            lines.append(f"  Add this to the class in the new {task_file}:")
            lines.append(_overrides(original, node))
        else:
            lines.append(f"  Put this into the new {task_file}:")
            lines.append(f"    from {home[0]} import {home[1]}\n")
            lines += [f"    class Edited{name}({home[1]}):", _overrides(original, node)]
            lines.append(_how_to_use(name, home[1], original, node))
    return "\n".join(lines)


def _how_to_use(name: str, stock_name: str, original: ast.ClassDef, edited: ast.ClassDef) -> str:
    """Say how the task gets an edited class. A layer may lie anywhere in the stock network."""
    old, new = members(original), members(edited)
    if "forward" in old and "__init__" not in _changed(old, new):
        return SWAP_LAYERS.format(stock=stock_name, edited=f"Edited{name}")
    return f"  Then override the task's method that makes a {stock_name}, and have it make yours."


def declared_flags(project_py: str, code: str, base_task: str) -> str:
    """Have a project.py declare the flags that the task's `code` used to get undeclared."""
    reads_flags = ".options" in code or ".accept(" in code
    names = set(re.findall(r"""["'](\w+)["']""", code)) if reads_flags else set()
    names |= stock_spec(base_task).predict.model_fields.keys()
    fields = [f"    {name}: {field}" for name, field in UNDECLARED_FLAGS.items() if name in names]
    if not fields or re.search(r"\bpredict\s*=", project_py):
        return project_py
    description = "Description(predict=PredictFlags)"
    if "DESCRIPTION" in definitions(project_py):
        description = 'type(DESCRIPTION)(**vars(DESCRIPTION) | {"predict": PredictFlags})'
    added = FLAGS_MODULE.format(fields="\n".join(fields), description=description)
    return f"{project_py}\n{added}".lstrip("\n")


def migrate_pipeline(
    text: str, new_pipeline: str, task: str, users: Collection[str], scripts: Collection[str]
) -> str:
    """Have each stage of dvc.yaml depend on its script and fingerprint, in place of stock code."""
    stages = _stages(text)
    stock = _stages(new_pipeline)
    if "fingerprint" in stages:
        raise UserError(f"{PIPELINE}: the library needs the name `fingerprint`; rename that stage")
    outs = [out for stage in stages.values() for out in stage.get("outs", [])]
    for name in stages:
        definition = _stages(text)[name]  # anew, as stages may share a list through an anchor
        place = ["stages", name, "do"] if "do" in definition else ["stages", name]
        stage = definition.get("do", definition)
        deps = _new_deps(name, stage, task, users, scripts)
        twin = next((new for new in stock.values() if new.get("cmd") == stage["cmd"]), None)
        if twin and f"stages/{task}/task.py" in scripts:  # which may read more than it used to
            deps += [dep for dep in twin["deps"] if dep in outs]
            if "params" in twin and "params" not in stage:
                text = with_items(text, [*place, "params"], twin["params"])
        if re.search(r"\bstages[./]evaluate(\.py)?(?![\w./])", str(stage["cmd"])):
            text = with_items(text, [*place, "outs"], [*stage.get("outs", []), str(PRIVATE)])
            if twin and "params" in stage and "${convert.source}" in text:
                added = [key for key in twin["params"] if key not in stage["params"]]
                text = with_items(text, [*place, "params"], [*stage["params"], *added])
        if deps != stage.get("deps", []):
            text = with_items(text, [*place, "deps"], list(dict.fromkeys(deps)))
    (entry,) = re.findall(r"(?m)(?:^  #.*\n)*^  fingerprint:\n(?:    .*\n)+", new_pipeline)
    return with_entry(text, ["stages"], textwrap.dedent(entry), first=True)


def _stages(pipeline: str) -> dict[str, Any]:
    return dict(parse_yaml(pipeline, str(PIPELINE))["stages"])


def _new_deps(
    name: str, stage: Mapping[str, Any], task: str, users: Collection[str], scripts: Collection[str]
) -> list[Any]:
    folder, command = Path(stage.get("wdir", "")), str(stage["cmd"])
    code, others = [], []
    uses_code = False
    for dep in stage.get("deps", []):
        path = path_from(folder, dep) if isinstance(dep, str) else Path()
        if path.parts[:1] and path.parts[0] in PACKAGES and "${" not in dep:
            code += _narrowed(path, users, scripts, task)
            uses_code = True
        else:
            others.append(dep)

    modules = re.findall(r"-m (stages\.[\w.]+)", command)
    needed = [f"{module.replace('.', '/')}.py" for module in modules]
    if {"stages/train.py", "stages/evaluate.py"} & set(needed):
        needed.append(f"stages/{task}/task.py")
    if re.search(r"(^|[;&|'] *)stagewise |-m stages ", command):
        needed.append("stages/__main__.py")  # through which the fingerprint reaches every command
    for path in map(Path, needed):
        exists = path.as_posix() in (*users, *scripts)
        if exists and not any(map(path.is_relative_to, code)):
            code.append(path)
    if uses_code or code:
        code.append(FINGERPRINTS / f"{name}.txt")
    return [os.path.relpath(path, folder) for path in code] + others


def _narrowed(dep: Path, users: Collection[str], scripts: Collection[str], task: str) -> list[Path]:
    """Keep of a dep what is the user's. A folder with a stock script would bring in its imports."""
    inside = [Path(path) for path in (*users, *scripts) if Path(path).is_relative_to(dep)]
    if dep in inside or not {path.as_posix() for path in inside} & set(scripts):
        return [dep] if inside else []
    wanted = [path for path in inside if path.as_posix() in (*users, f"stages/{task}/task.py")]
    children = sorted({dep / path.relative_to(dep).parts[0] for path in wanted})
    return [path for child in children for path in _narrowed(child, users, scripts, task)]


def _changed(old: Mapping[str, ast.stmt], new: Mapping[str, ast.stmt]) -> list[str]:
    return [name for name in new if name not in old or ast.dump(old[name]) != ast.dump(new[name])]


def _overrides(original: ast.ClassDef, edited: ast.ClassDef) -> str:
    """Sketch the methods and attributes that differ between the two classes."""
    old, new = members(original), members(edited)
    lines = []
    for name in _changed(old, new):
        first_line = ast.unparse(new[name]).partition("\n")[0]
        if isinstance(method := new[name], ast.FunctionDef):
            first_line = f"def {name}({ast.unparse(method.args)}): ...  # yours, with its imports"
        lines.append(f"        {first_line}")
    return "\n".join(lines)


def _part(path: str) -> str:
    """Return the file or folder directly below stages/ or stagewise/ that holds `path`."""
    return "/".join(path.split("/")[:2])


def _files_in(*folders: str) -> Iterator[str]:
    for folder in folders:
        for path in Path(folder).rglob("[!.]*"):
            if path.is_file() and "__pycache__" not in path.parts and path.suffix != SET_ASIDE:
                yield path.as_posix()

"""A small file for each stage, through which DVC sees the library and the pinned packages.

It lists what the stage's own files import, directly or through others. That is read from their
source, so that nothing has to run.
"""

import ast
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from stagewise import HOMES
from stagewise.core.console import UserError
from stagewise.core.dvc_yaml import Stage, stages_around
from stagewise.core.project import LIBRARY, STAGES, import_roots
from stagewise.pipeline.pins import (
    pinned_versions,
    read_requirements,
    require_single_pins,
    require_versions,
)

FINGERPRINTS = Path("fingerprints")
HEADER = "# What this stage runs from outside the project. The stage `fingerprint` writes it.\n"
# What the library imports inside these methods of a task counts only for a stage that calls them.
ON_REQUEST = "evaluation", "answer", "predict"
# These start a stage, check its parameters or show its progress, and shape no result.
NEUTRAL_FILES = {LIBRARY / "__init__.py", LIBRARY / "runner.py"}
NEUTRAL_PACKAGES = {"dvc", "packaging", "pathspec", "psutil", "pydantic", "ruamel", "tqdm", "typer"}
# Where the library's name for a package is not pip's, or one package works through others.
DISTRIBUTIONS = {
    "PIL": ["pillow"],
    "sklearn": ["scikit-learn"],
    "tifffile": ["tifffile", "imagecodecs"],
    "transformers": ["transformers", "tokenizers"],
}


def fingerprints(root: Path) -> dict[Path, str]:
    """Make the text of each fingerprint that a stage of the project depends on."""
    own_files: dict[Path, list[Path]] = defaultdict(list)
    for stage in stages_around(root)[1].values():
        for path in _fingerprints_of(stage):
            own_files[path] += _python_files(root, stage.deps)

    requirements = read_requirements(root)
    require_single_pins(requirements)
    pins, texts = pinned_versions(requirements), {}
    for path, files in own_files.items():
        library, packages = trace_imports(root, files)
        lines = [f"{name}=={pins[name]}" for name in sorted(packages & pins.keys())]
        lines += [_hash_line(name) for name in sorted(library)]
        texts[path] = HEADER + "".join(f"{line}\n" for line in lines)
    return texts


def require_fingerprint(root: Path, stage: Stage) -> None:
    """Refuse to run a stage with other code than DVC would record for it."""
    for path in _fingerprints_of(stage):
        text = (root / path).read_text(encoding="utf-8")
        for line in text.splitlines():
            if line.startswith("stagewise/") and line != _hash_line(name := line.split()[0]):
                raise UserError(
                    f"{path}: is out of date, as {name} has changed; run "
                    "`dvc repro --force fingerprint` first"
                )
        if "DVC_STAGE" in os.environ:
            require_versions(root, pinned_versions(text))


def trace_imports(root: Path, own_files: Collection[Path]) -> tuple[set[str], set[str]]:
    """Find the library's files and the outside packages that these files of a project lead to."""
    nodes = (node for path in own_files for node in ast.walk(_parsed(path.read_bytes())))
    called = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    skipped = tuple(name for name in ON_REQUEST if name not in called)
    seen, waiting = set(own_files), list(own_files)
    packages: set[str] = set()
    while waiting:
        path = waiting.pop()
        in_library = path.is_relative_to(LIBRARY)
        package = path.relative_to(LIBRARY.parent if in_library else root).parent.parts
        for module in _imported(path.read_bytes(), package, skipped if in_library else ()):
            top = module.partition(".")[0]
            folders = [LIBRARY.parent] if top == LIBRARY.name else import_roots(root)
            files = {file for folder in folders for file in _files_of(module, folder)}
            waiting += files - seen - NEUTRAL_FILES
            seen |= files - NEUTRAL_FILES
            if not files and top not in sys.stdlib_module_names and top not in NEUTRAL_PACKAGES:
                names = DISTRIBUTIONS if in_library or top in DISTRIBUTIONS else _installed()
                packages.update(map(canonicalize_name, names.get(top, [top])))
    used = (path for path in seen if path.is_relative_to(LIBRARY) and path.stat().st_size)
    return {path.relative_to(LIBRARY.parent).as_posix() for path in used}, packages


def _fingerprints_of(stage: Stage) -> list[Path]:
    return [path for path in stage.deps if path.parent == FINGERPRINTS]


def _python_files(root: Path, deps: Iterable[Path]) -> Iterator[Path]:
    for dep in deps:
        if dep.is_relative_to(STAGES) and (root / dep).is_dir():
            yield from (root / dep).rglob("[!.]*.py")
        elif dep.suffix == ".py" and not dep.is_absolute() and (root / dep).is_file():
            yield root / dep


@cache
def _imported(source: bytes, package: tuple[str, ...], skipped: tuple[str, ...]) -> set[str]:
    return set(_imports(_parsed(source), package, skipped))


def _imports(node: ast.AST, package: tuple[str, ...], skipped: Collection[str]) -> Iterator[str]:
    """Name the modules that the code may import. A name that is imported from one may be one."""
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            for otherwise in node.orelse:
                yield from _imports(otherwise, package, skipped)
        case ast.FunctionDef(name=name) if name in skipped and node.col_offset:
            return
        case ast.Import():
            for alias in node.names:
                yield from HOMES.values() if alias.name == LIBRARY.name else [alias.name]
        case ast.ImportFrom():
            above = package[: len(package) + 1 - node.level] if node.level else ()
            module = ".".join([*above, *filter(None, [node.module])])
            for alias in node.names:
                is_public = module == LIBRARY.name and alias.name in HOMES
                yield HOMES[alias.name] if is_public else f"{module}.{alias.name}"
        case ast.Call(func=ast.Name(id="import_extra"), args=[ast.Constant(value=str(name)), *_]):
            yield name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _imports(child, package, skipped)


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """List the files below `folder` that importing a dotted name runs."""
    for part in module.split("."):
        for path in (folder / f"{part}.py", folder / part / "__init__.py"):
            if path.is_file():
                yield path
        folder /= part
        if not folder.is_dir():
            return


@cache
def _parsed(source: bytes) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # the stage that imports such a file says so
        return ast.Pass()


@cache
def _installed() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())


def _hash_line(name: str) -> str:
    path = LIBRARY.parent / name
    return f"{name} {hashlib.sha256(path.read_bytes()).hexdigest()[:12] if path.is_file() else ''}"

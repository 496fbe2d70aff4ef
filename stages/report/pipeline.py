"""dvc.yaml beside dvc.lock. DVC itself would need the data to say anything of them."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from stages.engine.metric_files import METRICS
from stages.params import PARAMS, PIPELINE, VARIABLE, variable
from stages.report.revision import Corrupt, Revision, flat, understanding

LOCK = Path("dvc.lock")
PARAMS_SUFFIXES = (".yaml", ".yml", ".json")
Tree = Mapping[str, Any]


@dataclass(frozen=True)
class Hashed:
    """A file or folder as DVC last saw it."""

    md5: str | None = None
    size: int = 0
    nfiles: int = 0


@dataclass(frozen=True)
class Stage:
    command: object
    params: Mapping[str, Any]  # by dotted name
    deps: Mapping[Path, Hashed]
    outs: Mapping[Path, Hashed]


@dataclass(frozen=True)
class Pipeline:
    """The stages that lead to the metrics: as they would run now, and as they last ran."""

    declared: Mapping[str, Stage]
    locked: Mapping[str, Stage]
    frozen: Iterable[str]

    @property
    def params(self) -> dict[str, Any]:
        return {key: value for it in self.declared.values() for key, value in it.params.items()}

    @property
    def outs(self) -> dict[Path, Hashed]:
        return {path: hashed for it in self.locked.values() for path, hashed in it.outs.items()}


def read_pipeline(revision: Revision) -> Pipeline:
    pipeline, values_of = revision.mapping(PIPELINE), cache(partial(_values, revision))
    entries = revision.mapping(LOCK).get("stages", {}) if LOCK in revision.files else {}
    with understanding(PIPELINE):
        definitions, variables = pipeline["stages"], revision.mapping(PARAMS)
        folders = {name: Path(its.get("wdir", "")) for name, its in definitions.items()}
        for item in pipeline.get("vars", []):
            variables |= item if isinstance(item, dict) else values_of(item)
    with understanding(LOCK):
        locked = {
            name: _locked(entry, folders[group])
            for name, entry in entries.items()
            if (group := name.partition("@")[0]) in folders
        }
    declared: dict[str, Stage] = {}
    with understanding(PIPELINE):
        for name, definition in definitions.items():
            try:
                declared |= {
                    member: _declared(its, own, folders[name], values_of)
                    for member, its, own in _members(name, definition, variables)
                }
            except KeyError:  # a matrix, or a rare kind of variable: as DVC last resolved it
                declared |= {key: it for key, it in locked.items() if key.split("@")[0] == name}
    needed = _leading_to(METRICS, declared)
    if not needed:
        raise Corrupt(PIPELINE, "has no stage that writes the metrics")
    return Pipeline(
        {name: stage for name, stage in declared.items() if name in needed},
        {name: stage for name, stage in locked.items() if name in needed},
        [name for name, definition in definitions.items() if definition.get("frozen")],
    )


def overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def _locked(entry: Mapping[str, Any], folder: Path) -> Stage:
    def hashes(key: str) -> dict[Path, Hashed]:
        return {
            _path(folder, it["path"]): Hashed(it.get("md5"), it.get("size", 0), it.get("nfiles", 0))
            for it in entry.get(key, [])
        }

    values: dict[str, Any] = {}
    for file, its in entry.get("params", {}).items():
        values |= _chosen(file, its, None)
    return Stage(entry["cmd"], values, hashes("deps"), hashes("outs"))


def _members(name: str, definition: Tree, variables: Tree) -> Iterator[tuple[str, Tree, Tree]]:
    """The stages that a definition stands for, each with its definition and variables."""
    if (items := definition.get("foreach")) is None:
        yield name, definition, variables
        return
    if isinstance(items, str):
        items = variable(items.strip("${}"), variables)
    if isinstance(items, list):
        numbered = any(isinstance(item, dict | list) for item in items)
        items = dict(enumerate(items)) if numbered else {_spelled(item): item for item in items}
    for key, item in items.items():
        yield f"{name}@{key}", definition["do"], {**variables, "key": key, "item": item}


def _declared(
    definition: Tree, variables: Tree, folder: Path, values_of: Callable[[Path], Tree]
) -> Stage:
    def filled(text: str) -> str:
        return VARIABLE.sub(lambda found: _spelled(variable(found[1], variables)), text)

    def paths(*keys: str) -> dict[Path, Hashed]:
        items = (item for key in keys for item in definition.get(key, []))
        names = (name for item in items for name in ([item] if isinstance(item, str) else item))
        return {_path(folder, filled(name)): Hashed() for name in names}

    command = definition["cmd"]
    values: dict[str, Any] = {}
    for item in definition.get("params", []):
        for file, keys in ({PARAMS.name: [item]} if isinstance(item, str) else item).items():
            tree = values_of(_path(folder, file))
            values |= _chosen(file, tree, keys and list(map(filled, keys)))
    return Stage(
        filled(command) if isinstance(command, str) else list(map(filled, command)),
        values,
        paths("deps"),
        paths("outs", "metrics", "plots"),
    )


def _spelled(value: object) -> str:
    if isinstance(value, dict | list):  # which DVC spells as flags
        raise KeyError(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _values(revision: Revision, file: str | Path) -> Tree:
    readable = Path(file).suffix in PARAMS_SUFFIXES and Path(file) in revision.files
    return revision.mapping(Path(file)) if readable else {}


def _chosen(file: str, tree: Tree, keys: Iterable[str] | None) -> dict[str, Any]:
    """The values at or below `keys`, or all, named as `dvc exp run -S` names them."""
    prefixes = tuple(f"{key}." for key in keys) if keys else ""
    return {
        name if file == PARAMS.name else f"{file}:{name}": value
        for name, value in flat(tree).items()
        if f"{name}.".startswith(prefixes) and file.endswith(PARAMS_SUFFIXES)
    }


def _path(folder: Path, name: str) -> Path:
    return Path(posixpath.normpath(folder / name))


def _leading_to(path: Path, stages: Mapping[str, Stage]) -> set[str]:
    needed: set[str] = set()
    wanted = [path]
    while wanted:
        path = wanted.pop()
        for name, stage in stages.items():
            if name not in needed and any(overlap(path, out) for out in stage.outs):
                needed.add(name)
                wanted += stage.deps
    return needed

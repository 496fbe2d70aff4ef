"""dvc.yaml beside dvc.lock. DVC itself would need the data to say anything of them."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from stages.engine.metric_files import METRICS
from stages.params import PARAMS, PIPELINE
from stages.report.revision import Corrupt, Revision, flat, understanding

LOCK = Path("dvc.lock")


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
    values, definitions = revision.mapping(PARAMS), revision.mapping(PIPELINE)
    entries = revision.mapping(LOCK).get("stages", {}) if LOCK in revision.files else {}
    with understanding(PIPELINE):
        definitions = definitions["stages"]
        folders = {name: Path(its.get("wdir", "")) for name, its in definitions.items()}
    with understanding(LOCK):
        locked = {
            name: _locked(entry, folders[group])
            for name, entry in entries.items()
            if (group := name.partition("@")[0]) in folders
        }
    declared = {}
    with understanding(PIPELINE):
        for name, definition in definitions.items():
            try:
                declared[name] = _declared(definition, values, folders[name])
            except KeyError:  # foreach, matrix or vars: taken as DVC last resolved them
                declared |= {
                    member: Stage(it.command, _chosen(it.params, values), it.deps, it.outs)
                    for member, it in locked.items()
                    if member.partition("@")[0] == name
                }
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

    values = flat(entry.get("params", {}).get(PARAMS.name, {}))
    return Stage(entry["cmd"], values, hashes("deps"), hashes("outs"))


def _declared(definition: Mapping[str, Any], values: Mapping[str, Any], folder: Path) -> Stage:
    def filled(text: str) -> str:
        return re.sub(r"\$\{(.*?)}", lambda found: _variable(found[1], values), text)

    def paths(*keys: str) -> dict[Path, Hashed]:
        items = (item for key in keys for item in definition.get(key, []))
        names = (name for item in items for name in ([item] if isinstance(item, str) else item))
        return {_path(folder, filled(name)): Hashed() for name in names}

    command = definition["cmd"]
    keys: list[str] = []
    for item in definition.get("params", []):
        own = [item] if isinstance(item, str) else item.get(PARAMS.name, [])
        keys += values if own is None else own  # None is the whole file
    return Stage(
        filled(command) if isinstance(command, str) else list(map(filled, command)),
        _chosen(keys, values),
        paths("deps"),
        paths("outs", "metrics", "plots"),
    )


def _variable(name: str, values: Mapping[str, Any]) -> str:
    value: Any = reduce(getitem, name.strip().split("."), values)
    if isinstance(value, dict | list):  # which DVC spells as flags
        raise KeyError(name)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _chosen(keys: Iterable[str], values: Mapping[str, Any]) -> dict[str, Any]:
    prefixes = tuple(f"{key}." for key in keys)
    return {name: value for name, value in flat(values).items() if f"{name}.".startswith(prefixes)}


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

"""The stages of a cross-validation in dvc.yaml, made from those of the project's own model."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stagewise.core.dvc_yaml import PIPELINE, parse_yaml
from stagewise.core.fold_paths import FOLDERS, TEST, VARIABLE, in_fold
from stagewise.core.metric_files import EPOCHS, POOLED, STEPS, TRAINING
from stagewise.core.project import stock_tasks
from stagewise.core.spec import stock_spec
from stagewise.scaffold.editing import with_entry
from stagewise.scaffold.params_file import inline

ITEM = "${item}"
PLAIN = re.compile(r"[\w./${}-]+")  # a path that YAML takes without quotes
TRAINED = Path("models/model.pt"), TRAINING, EPOCHS, STEPS
INTRODUCTION = """
# For each of the `folds` in params.yaml, the next stages repeat their namesakes on another split.
# A dep that you add to one of those belongs here too."""
POOLING = f"""
# It pools the folds' tests. Without folds, its file is empty.
folds:
  cmd: python -m stages.folds
  params: [folds]
  deps: [stages/folds.py, fingerprints/folds.txt, {FOLDERS}]
  metrics: [{POOLED}: {{cache: false}}]"""


def with_fold_stages(text: str) -> str:
    """Add them to a dvc.yaml. One that has no plain train and evaluate stages stays as it is."""
    stages = parse_yaml(text, PIPELINE.name)["stages"]
    repeated = {}
    for module in _repeated_modules():
        for name, stage in stages.items():
            if re.fullmatch(rf"[^;&|]*-m stages\.{module}", str(stage.get("cmd"))):
                repeated[module] = name
    taken = {"folds", *(f"fold_{name}" for name in repeated.values())} & stages.keys()
    if taken or not {"train", "evaluate"} <= repeated.keys():
        return text

    entries, made = [INTRODUCTION], list[Path]()
    for module, name in repeated.items():
        stage = stages[name]
        deps = [_in_the_fold(dep, made) for dep in stage.get("deps", [])]
        outs = {"train": [*TRAINED], "evaluate": [Path(TEST)]}.get(module) or _outputs(stage)
        if module not in ("train", "evaluate") and not made:
            deps += map(str, outs)  # so that the project's own split asks its questions first
        made += outs
        entries.append(_entry(name, stage, deps, [in_fold(out, ITEM) for out in outs]))
    return with_entry(text, ["stages"], "\n".join([*entries, POOLING.strip("\n")]))


def _repeated_modules() -> list[str]:
    modules = [f"{task}.{name}" for task in stock_tasks() for name in stock_spec(task).fold_stages]
    return [*modules, "train", "evaluate"]


def _outputs(stage: Mapping[str, Any]) -> list[Path]:
    return [Path(out if isinstance(out, str) else next(iter(out))) for out in stage["outs"]]


def _in_the_fold(dep: str, made: Sequence[Path]) -> str:
    for out in made:
        if Path(dep).is_relative_to(out):
            return str(in_fold(out, ITEM) / Path(dep).relative_to(out))
    return dep


def _entry(name: str, stage: Mapping[str, Any], deps: Sequence[str], outs: Sequence[Path]) -> str:
    lines = [f"fold_{name}:", "  foreach: ${folds}", "  do:"]
    lines.append(f"    cmd: env {VARIABLE}={ITEM} {stage['cmd']}")
    lines.append(f"    params: {inline([*stage.get('params', []), 'folds'])}")
    for key, paths in (("deps", deps), ("outs", outs)):
        lines.append(f"    {key}:")
        for path in map(str, paths):
            lines.append(f"      - {path if PLAIN.fullmatch(path) else inline(path)}")
    return "\n".join(lines) + "\n"

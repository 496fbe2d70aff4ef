"""Write the repository's generated files anew: `python -m stages.scaffold.generated`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stages.engine.description import TOP, Sections, all_sections, describe
from stages.engine.task import find_task
from stages.formats.files.atomic import write_text
from stages.params import DEFAULT_TASK
from stages.pipeline.released import ABSENT
from stages.pipeline.values import flat
from stages.scaffold.init import known_tasks, pipeline_text
from stages.scaffold.params_file import inline

SHARED = (TOP, "amp", "train", "runtime", "tune")
INTRODUCTION = """\
# Parameters

This page is for looking up a key of params.yaml. `make generated` writes it from the code.

A dotted name such as `train.lr` means the key `lr` in the section `train`. To change it, edit
params.yaml and run `dvc repro`, or do both at once:

```sh
dvc exp run -S train.lr=0.003
```

A change in a section reruns the stage of that name, and the stages that use its output. A change
in `seed`, `amp` or `model` reruns train, and a change in `runtime` or `tune` reruns nothing.

The default is the value that `stagewise init` writes, and the value that a key has if you delete
it. Some tasks have their own defaults for the trainer, which are listed in the task's section.

A params.yaml from stagewise 0.3.0 has no `format_version`. In such a file an absent key keeps the
value that it had in that release; each task's section lists those that differ from today's. DVC
does not watch `format_version`, so run `dvc repro --force` if you add it to a file that lacks keys.
"""
HEAD = "| key | default | allowed | meaning |\n|---|---|---|---|"
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
KINDS = {"boolean": "true, false", "string": "text", "array": "list", "object": "mapping"}


def generated() -> dict[str, str]:
    task = DEFAULT_TASK
    origin = f"# `make generated` writes this from stages/{task}/pipeline.yaml, so edit it there.\n"
    return {"dvc.yaml": origin + pipeline_text(task, simulated=True), "docs/parameters.md": page()}


def page() -> str:
    shared = {name: all_sections(DEFAULT_TASK)[name] for name in SHARED}
    blocks = [INTRODUCTION, "## Every task\n", *_tables(shared)]
    for task in known_tasks():
        own = {name: kind for name, kind in all_sections(task).items() if name not in SHARED}
        kind = find_task(task, "")
        trainer = _settings({"train": kind.train_defaults, "runtime": kind.runtime_defaults})
        space = _settings(describe(task).search_space)
        blocks += [f"## {task}\n", *_tables(own)]
        blocks += [f"Its defaults for the trainer are {trainer}.\n"] * bool(trainer)
        blocks.append(f"`stagewise tune` searches {space}.\n")
        if task in ABSENT:
            blocks.append(f"Without `format_version`, these hold: {_settings(ABSENT[task])}.\n")
    return "\n".join(blocks)


def _settings(values: Mapping[str, Any]) -> str:
    return ", ".join(f"`{key}: {inline(it)}`" for key, it in flat(values, depth=2).items())


def _tables(sections: Sections) -> Iterator[str]:
    for name, section in sections.items():
        rows = [HEAD]
        for key, schema in section.model_json_schema()["properties"].items():
            dotted, default = f"{name}.{key}".lstrip("."), inline(schema["default"])
            cells = f"`{dotted}`", f"`{default}`", _allowed(schema), schema["description"]
            rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        yield "\n".join(rows) + "\n"


def _allowed(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        return "; ".join(map(_allowed, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(schema["enum"])
    bounds = ", ".join(f"{sign} {schema[key]:,}" for key, sign in BOUNDS.items() if key in schema)
    return f"{KINDS.get(schema['type'], schema['type'])} {bounds}".strip()


if __name__ == "__main__":
    for name, text in generated().items():
        write_text(Path(name), text)

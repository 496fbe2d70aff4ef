"""Write the repository's generated files anew: `python -m stagewise.scaffold.generated`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stagewise.core.dvc_yaml import flat
from stagewise.core.files import write_text
from stagewise.core.params import DEFAULT_TASK
from stagewise.core.project import stock_tasks
from stagewise.core.spec import Sections, stock_spec
from stagewise.core.task import find_task
from stagewise.scaffold.blocks import appended
from stagewise.scaffold.params_file import TOP, all_sections, inline
from stagewise.scaffold.repository import Place
from stagewise.scaffold.stock import pipeline_text, project_files, stock_files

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
"""
DEVELOPMENT_FILES = "/build/\n/dist/\n/*.egg-info/\n.hypothesis/\n.*_cache/\n"
HEAD = "| key | default | allowed | meaning |\n|---|---|---|---|"
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
KINDS = {"boolean": "true, false", "string": "text", "array": "list", "object": "mapping"}


def generated() -> dict[str, str]:
    """Make the repository's own project, which runs the library's source in place of a wheel."""
    origin = "# `make generated` writes this and stages/ from stagewise/scaffold/template.\n"
    pipeline = pipeline_text(DEFAULT_TASK, simulated=True)
    pipeline = pipeline.replace("requirements.txt, vendor]", "constraints.txt, stagewise]")
    files = stock_files(DEFAULT_TASK)
    scripts = {name: text for name, text in files.items() if name.startswith("stages/")}
    ignored = project_files(DEFAULT_TASK, Place(Path(), Path()))
    return {
        "dvc.yaml": origin + pipeline,
        ".dvcignore": ignored[".dvcignore"],
        ".gitignore": appended(ignored[".gitignore"], DEVELOPMENT_FILES),
        **scripts,
        "docs/parameters.md": page(),
    }


def page() -> str:
    shared = {name: all_sections(DEFAULT_TASK)[name] for name in SHARED}
    blocks = [INTRODUCTION, "## Every task\n", *_tables(shared)]
    for task in stock_tasks():
        own = {name: kind for name, kind in all_sections(task).items() if name not in SHARED}
        kind = find_task(task, "")
        trainer = _settings({"train": kind.train_defaults, "runtime": kind.runtime_defaults})
        space = _settings(stock_spec(task).search_space)
        blocks += [f"## {task}\n", *_tables(own)]
        blocks += [f"Its defaults for the trainer are {trainer}.\n"] * bool(trainer)
        blocks.append(f"`stagewise tune` searches {space}.\n")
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

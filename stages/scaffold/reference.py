"""docs/parameters.md, from the parameter classes: `python -m stages.scaffold.reference`."""

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from stages.params import Section
from stages.scaffold.init import known_tasks
from stages.scaffold.params_file import all_sections, inline

INTRODUCTION = """\
# Parameters

Every key of params.yaml. `make docs` writes this page from the parameter classes.

A section reruns the stage of its name and what follows from it. `seed`, `amp` and `model` rerun
train, and `runtime` reruns nothing. The default is what `stagewise init` writes. Where a second
value is given, a params.yaml that lacks the key gets that one.
"""
HEAD = "| key | default | allowed | meaning |\n|---|---|---|---|"
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
KINDS = {"boolean": "true, false", "string": "text", "array": "list", "object": "mapping"}


def reference() -> str:
    shared = all_sections({})
    blocks = [INTRODUCTION, "## Every task\n", *_tables(shared, {})]
    for task in known_tasks():
        project = importlib.import_module(f"stages.{task}.project")
        blocks += [f"## {task}\n", *_tables(project.SECTIONS, project.DEFAULTS)]
        own = (it for it in project.DEFAULTS.items() if it[0].split(".")[0] in shared)
        trainer = ", ".join(f"`{key}: {inline(value)}`" for key, value in own)
        blocks.append(f"For the trainer, `init` writes {trainer}.\n")
    return "\n".join(blocks)


def _tables(sections: Mapping[str, type[Section]], defaults: Mapping[str, Any]) -> Iterator[str]:
    for name, section in sections.items():
        rows = [HEAD]
        for key, schema in section.model_json_schema()["properties"].items():
            dotted = f"{name}.{key}".lstrip(".")
            values = defaults.get(dotted, schema["default"]), schema["default"]
            default = ", or ".join(f"`{inline(it)}`" for it in values[: 1 + (dotted in defaults)])
            cells = f"`{dotted}`", default, _allowed(schema), schema["description"]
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
    print(reference(), end="")

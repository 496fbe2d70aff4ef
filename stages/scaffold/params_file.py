"""A commented params.yaml, from the parameter classes and the user's `--set`."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from ruamel.yaml import YAML

from stages import params
from stages.console import UserError
from stages.engine.options import Amp, Train
from stages.engine.runtime import Runtime
from stages.params import Project, Section

TOP = ""  # the name of the section whose keys stand at the top level
WIDTH = 100
HEADER = """\
# Edit a value and run `dvc repro`, or try one with `dvc exp run -S train.lr=0.001`.
# A section reruns the stage of its name and what follows from it; seed, amp and model rerun train,
# and runtime reruns nothing.
"""


def all_sections(own: Mapping[str, type[Section]]) -> dict[str, type[Section]]:
    """A task's sections among the shared ones, in the order of the pipeline."""
    before = {name: section for name, section in own.items() if name != "evaluate"}
    after = {name: section for name, section in own.items() if name == "evaluate"}
    return {TOP: Project, "amp": Amp, **before, "train": Train, **after, "runtime": Runtime}


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment}: expected KEY=VALUE, such as train.lr=0.001")
        # To YAML, a star starts an alias and a bar a block; here, a pattern and a separator.
        is_plain = text.startswith("*") or text == "|"
        values[key.strip()] = text if is_plain else params.parse_yaml(text, f"--set {key}")
    return values


def fill(sections: Mapping[str, type[Section]], values: Mapping[str, Any]) -> dict[str, Section]:
    """Checked sections, from their defaults and `values` by dotted key."""
    known = [f"{n}.{key}".lstrip(".") for n, kind in sections.items() for key in kind.model_fields]
    grouped: dict[str, dict[str, Any]] = {name: {} for name in sections}
    for dotted, value in values.items():
        if dotted not in known:
            raise UserError(f"--set {dotted} is not a parameter{params.suggest(dotted, known)}")
        name, _, key = dotted.rpartition(".")
        grouped[name][key] = value
    return {
        name: params.check(sections[name], own, "--set ", name) for name, own in grouped.items()
    }


def render(sections: Mapping[str, Section]) -> str:
    blocks = []
    for name, section in sections.items():
        lines, indent = ([f"{name}:"], "  ") if name != TOP else ([], "")
        for key, value in section.model_dump(mode="json").items():
            comment, description = f"{indent}# ", type(section).model_fields[key].description or ""
            lines += textwrap.wrap(
                description, WIDTH, initial_indent=comment, subsequent_indent=comment
            )
            lines.append(f"{indent}{key}: {inline(value)}")
        blocks.append("\n".join(lines) + "\n")
    return "\n".join([HEADER, *blocks])


def inline(value: Any) -> str:
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, 2**20
    yaml.dump({"key": value}, stream)
    return stream.getvalue().strip().removeprefix("{key: ").removesuffix("}")

"""A commented params.yaml, from the parameter classes and the user's `--set`."""

import io
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from types import UnionType
from typing import Any, Union, get_args, get_origin

from ruamel.yaml import YAML

from stagewise.core import params
from stagewise.core.console import UserError
from stagewise.core.dvc_yaml import PARAMS, parse_yaml
from stagewise.core.params import Project, Section
from stagewise.core.spec import Sections, stock_spec
from stagewise.core.task import find_task
from stagewise.training.devices import Runtime
from stagewise.training.options import Amp, Train
from stagewise.tuning.options import Tune

TOP = ""  # the name of the section whose keys stand at the top level
WIDTH = 100
NULLS = "", "~", "null", "Null", "NULL"
LONE_QUESTION_MARK = re.compile(r"(?<=[\[, ])\?(?= *[],])")  # which YAML takes for a key's mark
HEADER = """\
# Edit a value and run `dvc repro`, or try one with `dvc exp run -S train.lr=0.001`.
# A section reruns the stage of its name and what follows from it; seed, amp and model rerun train,
# and runtime and tune rerun nothing.
"""


def all_sections(task: str) -> Sections:
    """Gather the task's sections and the shared ones, in the order of the pipeline."""
    data, model = stock_spec(task).sections(), find_task(task, PARAMS).Settings
    evaluate = {"evaluate": data.pop("evaluate")} if "evaluate" in data else {}
    training: Sections = {"model": model, "train": Train, **evaluate, "runtime": Runtime}
    return {TOP: Project, "amp": Amp, **data, **training, "tune": Tune}


def dotted_keys(sections: Sections) -> list[str]:
    keys = []
    for name, section in sections.items():
        keys += [f"{name}.{key}".lstrip(".") for key in section.model_fields]
    return keys


def refuse_if_misplaced(key: str, task: str) -> None:
    """Name the section in which a key of that name would be known, if there is one."""
    sections, places = all_sections(task), []
    for known in _namesakes(key, [*sections, *dotted_keys(sections)]):
        section, dot, _ = known.partition(".")
        places.append(f"under `{section}:`, as {known}" if dot else "at the top level")
    if places and key not in sections:
        raise UserError(f"{PARAMS}: {key} is in the wrong place; put it {', or '.join(places)}")


def _namesakes(key: str, known: Iterable[str]) -> list[str]:
    return [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]


def parse_assignments(assignments: Sequence[str], sections: Sections) -> dict[str, Any]:
    """Read each `KEY=VALUE` of `--set`, with the value as its parameter's type needs it."""
    values = {}
    for assignment in assignments:
        dotted, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment}: expected KEY=VALUE, such as train.lr=0.001")
        dotted = dotted.strip()
        section, _, key = dotted.rpartition(".")
        field = sections.get(section, Section).model_fields.get(key)
        values[dotted] = _value(text, f"--set {dotted}", field.annotation if field else str)
    return values


def _value(text: str, where: str, annotation: Any) -> Any:
    """Read YAML. A parameter of text takes `,` or `007` as typed, which YAML would not."""
    is_union = get_origin(annotation) in (Union, UnionType)
    options = get_args(annotation) if is_union else [annotation]
    kinds = [get_origin(option) or option for option in options]
    if any(map(_holds_texts, options)):
        if text.lstrip().startswith(("[", "{")):
            return parse_yaml(LONE_QUESTION_MARK.sub("'?'", text), where, as_text=True)
        if kinds == [list] and text not in NULLS:
            return [_value(text, where, str)]
    if text.startswith("#"):  # such as a colour, which YAML would take for a comment
        return text
    if str not in kinds:
        return parse_yaml(text, where)
    with suppress(UserError):
        value = parse_yaml(text, where)
        if isinstance(value, str):
            is_quoted = text.lstrip().startswith(("'", '"'))
            return value if is_quoted else text.strip()
        if text in NULLS or (value is not None and type(value) in kinds):
            return value
    return text


def _holds_texts(annotation: Any) -> bool:
    """Tell whether the type is a list or a mapping of texts."""
    contents = get_args(annotation)
    return contents[:1] == (str,) and Any not in contents


def fill(task: str, sections: Sections, values: Mapping[str, Any]) -> dict[str, Section]:
    """Make checked sections from the task's defaults and from `values`, which go by dotted key."""
    kind, known = find_task(task, "--task"), dotted_keys(sections)
    grouped: dict[str, dict[str, Any]] = {name: {} for name in sections}
    grouped[TOP] = {"task": task}
    grouped["train"] = dict(kind.train_defaults)
    grouped["runtime"] = dict(kind.runtime_defaults)
    grouped["tune"] = {"space": dict(stock_spec(task).search_space)}
    for dotted, value in values.items():
        if dotted not in known:
            meant = " or ".join(_namesakes(dotted, known))
            hint = f"; did you mean {meant}?" if meant else params.suggest(dotted, known)
            raise UserError(f"--set {dotted} is not a parameter{hint}")
        name, _, key = dotted.rpartition(".")
        grouped[name][key] = value
    return {name: params.check(sections[name], grouped[name], "--set ", name) for name in sections}


def render(sections: Mapping[str, Section]) -> str:
    """Write params.yaml, with each parameter's meaning above it."""
    return "\n".join([HEADER, *(_render_section(name, sections[name]) for name in sections)])


def _render_section(name: str, section: Section) -> str:
    lines, indent = ([], "") if name == TOP else ([f"{name}:"], "  ")
    comment = f"{indent}# "
    for key, value in section.model_dump(mode="json").items():
        meaning = type(section).model_fields[key].description or ""
        lines += [comment + line for line in textwrap.wrap(meaning, WIDTH - len(comment))]
        if (name, key) == ("tune", "space") and value:  # a line for each, to be edited
            lines.append("  space:")
            lines += [f"    {dotted}: {inline(choices)}" for dotted, choices in value.items()]
        else:
            lines.append(f"{indent}{key}: {inline(value)}")
    return "\n".join(lines) + "\n"


def inline(value: Any) -> str:
    """Spell a value as YAML, on one line."""
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, 2**20
    yaml.dump({"key": value}, stream)
    return stream.getvalue().strip().removeprefix("{key: ").removesuffix("}")

"""Loading and checking params.yaml, one section at a time."""

import difflib
import re
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from stages.console import UserError

PARAMS = Path("params.yaml")
PIPELINE = Path("dvc.yaml")
VARIABLE = re.compile(r"\$\{(.*?)}")


class Section(BaseModel):
    """Parameters, each declared once with its default, range and meaning."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: object, info: ValidationInfo) -> object:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("it is not a switch")
        return value


class Project(Section):
    """The keys that stand outside any section."""

    task: str = Field("xpoint", description="The task: stages/NAME/task.py.")
    seed: int = Field(
        0, ge=0, lt=2**32, description="Seed of training. Data preparation has seeds of its own."
    )


S = TypeVar("S", bound=Section)


def load(name: str, section: type[S]) -> S:
    """One section of params.yaml. Keys that it leaves out take their defaults."""
    return check(section, read().get(name), f"{PARAMS}: ", name)


def load_project() -> Project:
    values = {key: value for key, value in read().items() if key in Project.model_fields}
    return check(Project, values, f"{PARAMS}: ")


def read() -> dict[str, Any]:
    """All of params.yaml, its values unchecked."""
    if not PARAMS.is_file():
        raise UserError(f"{PARAMS} is not here; run stages from the root of a project")
    values = parse_yaml(PARAMS.read_bytes(), str(PARAMS))
    if not isinstance(values, dict):
        raise UserError(f"{PARAMS}: expected sections of `key: value` lines")
    if PIPELINE.is_file():
        # Any word of dvc.yaml will do, so that people can add stages and variables of their own.
        known = {"runtime", *re.findall(r"[\w-]+", PIPELINE.read_text(encoding="utf-8"))}
        for key in values.keys() - known:
            raise UserError(f"{PARAMS}: {key} is not used in {PIPELINE}{suggest(str(key), known)}")
    return values


def parse_yaml(text: str | bytes, where: str) -> Any:
    """By YAML 1.2 rules, as DVC reads it: `3e-05` is a number and `no` is text."""
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        pasted = "\N{NO-BREAK SPACE}".encode() in (text.encode() if isinstance(text, str) else text)
        cause = f"{error.problem}{'; look for a no-break space nearby' if pasted else ''}"
        raise UserError(f"{where}, line {error.problem_mark.line + 1}: {cause}") from None
    except YAMLError as error:
        raise UserError(f"{where}: {str(error).splitlines()[0]}") from None


def variable(name: str, values: Mapping[str, Any]) -> Any:
    """What `${name}` stands for in dvc.yaml."""
    return reduce(getitem, name.strip().split("."), values)


def check(section: type[S], values: object, where: str = "", name: str = "") -> S:
    """`values` as a section; an error starts with `where` and calls the keys `name.key`."""
    try:
        return section.model_validate({} if values is None else values)
    except ValidationError as error:
        problem = error.errors()[0]
    prefix = f"{name}." if name else ""
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not problem["loc"]:
        malformed = problem["type"] == "model_type"
        raise UserError(f"{where}{name}: {'expected `key: value` lines' if malformed else cause}")
    key = f"{prefix}{problem['loc'][0]}"
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        hint = suggest(str(problem["loc"][0]), section.model_fields, prefix)
        raise UserError(f"{where}{key} is not a parameter{hint}")
    raise UserError(f"{where}{key} cannot be {problem['input']!r}: {cause}")


def suggest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """`; did you mean …?` if something known is close to `word`."""
    nearest = difflib.get_close_matches(word.lower(), sorted(known), n=1, cutoff=0.5)
    return f"; did you mean {prefix}{nearest[0]}?" if nearest else ""

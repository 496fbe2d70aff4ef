"""Loading and checking params.yaml, one section at a time."""

import copy
import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from stagewise.core.console import Question, UserError
from stagewise.core.dvc_yaml import (
    PARAMS,
    PIPELINE,
    VARIABLE,
    parse_params,
    parse_yaml,
    running_stage,
    stages_around,
)
from stagewise.core.files import FETCH_FIRST, is_url
from stagewise.core.redaction import masked

DEFAULT_TASK = "xpoint"
WITHOUT_EFFECT = "runtime", "tune"  # on any stage's result
VERSION = 2  # of params.yaml
# `init` writes this line where it adds to a params.yaml of the user's.
START_OF_PARAMS = "# stagewise checks the keys below this line, and leaves those above it alone."


class UnknownKey(UserError):
    """A key of params.yaml that nothing reads where it stands."""

    def __init__(self, message: str, key: str, task: str) -> None:
        super().__init__(message, key, task)
        self.key, self.task = key, task

    def __str__(self) -> str:
        return str(self.args[0])


class Section(BaseModel):
    """Parameters, each declared once with its default, range and meaning."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            words = ", ".join(word for word in get_args(kind) if isinstance(word, str))
            raise ValueError(f"it is not a switch{words and f', but one of {words}'}")
        return value


class Project(Section):
    """The keys that stand outside any section."""

    format_version: int = Field(
        VERSION, ge=VERSION, le=VERSION, description="The version of this file's format."
    )
    task: str = Field(DEFAULT_TASK, description="The task to train: that of stages/NAME/task.py.")
    seed: int = Field(
        0, ge=0, lt=2**32, description="Seed of training. Data preparation has seeds of its own."
    )
    folds: list[Annotated[int, Field(ge=0, strict=True)]] = Field(
        [],
        description="Numbers for the folds of a cross-validation, such as [0, 1, 2, 3, 4]. Each "
        "trains one more model, and a report then judges by all the data.",
    )

    @field_validator("folds")
    @classmethod
    def _several_and_distinct(cls, folds: list[int]) -> list[int]:
        if len(folds) == 1 or len(set(folds)) < len(folds):
            raise ValueError("list two or more different numbers, as [0, 1, 2, 3, 4] is five folds")
        return folds


def _no_url(path: str) -> str:
    if is_url(path):
        raise ValueError(f"it {FETCH_FIRST}")
    return path


LocalPath = Annotated[str, AfterValidator(_no_url)]
S = TypeVar("S", bound=Section)


def load(name: str, section: type[S], defaults: Mapping[str, Any] | None = None) -> S:
    """Load one section of params.yaml. `defaults` are a task's own, in place of the class's."""
    values = read()
    given = {} if values.get(name) is None else values[name]
    if given and name not in WITHOUT_EFFECT:
        _require_listed(name)
    if isinstance(given, dict):
        for key in given:
            if key not in section.model_fields:
                hint = suggest(str(key), section.model_fields, f"{name}.")
                message = f"{PARAMS}: {name}.{key} is not a parameter{hint}"
                raise UnknownKey(message, f"{name}.{key}", values["task"])
        given = {**(defaults or {}), **given}
    return check(section, given, f"{PARAMS}: ", name)


def _require_listed(section: str) -> None:
    """Refuse a section of which DVC watches nothing for the stage that it is running."""
    stage = stages_around(Path.cwd())[1].get(running_stage()) if running_stage() else None
    if stage and not any(key.partition(".")[0] == section for key in stage.params):
        raise UserError(
            f"DVC would not notice a change to `{section}` in {PARAMS}, which this stage reads; "
            f"add it to the params of {running_stage()} in {PIPELINE}"
        )


def load_project() -> Project:
    values = {key: value for key, value in read().items() if key in Project.model_fields}
    return check(Project, values, f"{PARAMS}: ")


def read() -> dict[str, Any]:
    """Read all of params.yaml. Only the keys at its top level are checked."""
    if not PARAMS.is_file():
        raise UserError(f"{PARAMS} is not here; run stages from the root of a project")
    values = copy.deepcopy(parse_params(PARAMS.read_bytes(), PARAMS))  # which is cached
    if not isinstance(values, dict):
        raise UserError(f"{PARAMS}: expected sections of `key: value` lines")
    values["task"] = str(values.get("task", DEFAULT_TASK))
    version = str(values.get("format_version", 1))
    if version == "1":
        raise Question(
            f"{PARAMS}: does not say `format_version: {VERSION}`, so its absent keys are unclear",
            {
                "if stagewise 0.3.0 wrote it": "run `stagewise upgrade`",
                "if they have today's defaults": f"format_version: {VERSION}",
            },
        )
    if version != str(VERSION):
        raise UserError(
            f"{PARAMS}: format_version is {version}, and this stagewise reads {VERSION}; mend it, "
            "or upgrade stagewise"
        )
    if PIPELINE.is_file():
        _refuse_unused(values)
    return values


def _refuse_unused(values: Mapping[str, Any]) -> None:
    """Refuse a top-level key that no stage has among its `params` or takes as a variable."""
    text, stages = PIPELINE.read_text(encoding="utf-8"), stages_around(Path.cwd())[1].values()
    names = [*VARIABLE.findall(text), *(name for stage in stages for name in stage.params)]
    used = {
        *WITHOUT_EFFECT,
        *Project.model_fields,
        *(re.split(r"[.\[]", name)[0] for name in names),
    }
    above, mark, _ = PARAMS.read_bytes().partition(START_OF_PARAMS.encode())
    unchecked = (parse_yaml(above, str(PARAMS)) if mark else None) or {}
    for key, value in values.items():
        if key not in used and key not in unchecked and value != {}:
            message = f"{PARAMS}: {key} is not used in {PIPELINE}{suggest(str(key), used)}"
            raise UnknownKey(message, str(key), values["task"])


def check(
    section: type[S],
    values: object,
    where: str = "",
    name: str = "",
    spell: Callable[[str], str] = str,
) -> S:
    """Make a section of `values`. An error starts with `where`, and calls a key `name.key`."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    prefix = f"{name}." if name else ""
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not problem["loc"]:
        cause = "expected `key: value` lines" if problem["type"] == "model_type" else cause
        raise UserError(f"{where}{name}: {cause}".removeprefix(": "))
    key = spell(f"{prefix}{problem['loc'][0]}")
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        hint = suggest(str(problem["loc"][0]), section.model_fields, prefix)
        raise UserError(f"{where}{key} is not a parameter{hint}")
    if problem["type"] == "missing" and len(problem["loc"]) == 1:
        raise UserError(f"{where}{key} must be given")
    raise UserError(f"{where}{key} cannot be {masked(problem['input'], key)!r}: {cause}")


def suggest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Return `; did you mean …?` if something known is close to `word`."""
    nearest = difflib.get_close_matches(word.lower(), sorted(known), n=1, cutoff=0.5)
    return f"; did you mean {prefix}{nearest[0]}?" if nearest else ""

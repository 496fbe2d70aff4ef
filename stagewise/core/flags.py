"""Command-line flags from the classes that tasks declare them in."""

from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from typer import Option

from stagewise.core.console import UserError, flag, refuse_flags
from stagewise.core.params import S, Section, check, suggest


def with_flags(
    command: Callable[..., None], declared: Mapping[str, type[Section]]
) -> Callable[..., None]:
    """Give a command that ends in `**flags` those of every task. It gets only the ones given."""
    *fixed, _ = signature(command).parameters.values()
    fields: dict[str, dict[str, FieldInfo]] = {}
    for task, kind in declared.items():
        for name, field in kind.model_fields.items():
            if name in ("help", "project", *(parameter.name for parameter in fixed)):
                raise UserError(f"stages/{task}/project.py: {flag(name)} is taken; rename it")
            fields.setdefault(name, {})[task] = field

    def run(**given: Any) -> None:
        absent = {name for name in fields if given.get(name) is None}
        command(**{name: value for name, value in given.items() if name not in absent})

    run.__doc__ = command.__doc__
    vars(run)["__signature__"] = Signature([*fixed, *map(_parameter, fields, fields.values())])
    return run


def parse_flags(kind: type[S], given: Mapping[str, Any], what: str) -> S:
    """Check the given flags, and refuse any that has no meaning for `what`."""
    refuse_flags(given.keys() - kind.model_fields.keys(), what)
    return check(kind, given, spell=flag)


def parse_options(kind: type[S], given: Mapping[str, Any]) -> S:
    """Check flags that were given as a function's keyword arguments."""
    if unknown := given.keys() - kind.model_fields.keys():
        hint = suggest(min(unknown), kind.model_fields) or f", only {', '.join(kind.model_fields)}"
        raise UserError(f"{min(unknown)} is no option{hint}")
    return check(kind, given)


def _parameter(name: str, fields: Mapping[str, FieldInfo]) -> Parameter:
    """Declare a flag to typer. If tasks disagree on its type, it is text that they convert."""
    kinds = {_without_none(field.annotation) for field in fields.values()}
    kind = kinds.pop() if len(kinds) == 1 else str
    typed = list[str] if get_origin(kind) is list else kind if kind in (int, float, bool) else str
    lines = []
    for task, field in fields.items():
        default = "" if field.is_required() or not field.default else f" [default: {field.default}]"
        lines.append(f"{field.description or ''} ({task}){default}")
    metavar = "|".join(map(str, get_args(kind))) if get_origin(kind) is Literal else None
    metavar = "FILE" if kind is Path else metavar
    option = Option(metavar=metavar, help=" ".join(lines), show_default=False)
    annotation = Annotated[typed, option]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _without_none(annotation: Any) -> Any:
    kinds = [kind for kind in get_args(annotation) if kind is not type(None)]
    is_union = get_origin(annotation) in (Union, UnionType)
    return kinds[0] if is_union and len(kinds) == 1 else annotation

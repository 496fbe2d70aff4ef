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
    *own, _ = signature(command).parameters.values()
    fields: dict[str, dict[str, FieldInfo]] = {}
    for task, kind in declared.items():
        for name, field in kind.model_fields.items():
            if name in ("help", "project", *(it.name for it in own)):
                raise UserError(f"stages/{task}/project.py: {flag(name)} is taken; rename it")
            fields.setdefault(name, {})[task] = field

    def run(**given: Any) -> None:
        command(**{name: it for name, it in given.items() if it is not None or name not in fields})

    run.__doc__ = command.__doc__
    vars(run)["__signature__"] = Signature([*own, *map(_parameter, fields, fields.values())])
    return run


def parse_flags(kind: type[S], given: Mapping[str, Any], what: str) -> S:
    """Check the given flags, and refuse any that has no meaning for `what`."""
    refuse_flags(given.keys() - kind.model_fields.keys(), what)
    return check(kind, given, spell=flag)


def parse_options(kind: type[S], given: Mapping[str, Any]) -> S:
    """Check flags that were given as a function's keyword arguments."""
    for name in sorted(given.keys() - kind.model_fields.keys()):
        known = ", ".join(kind.model_fields)
        raise UserError(
            f"{name} is no option{suggest(name, kind.model_fields) or f', only {known}'}"
        )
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
    kinds = [it for it in get_args(annotation) if it is not type(None)]
    is_union = get_origin(annotation) in (Union, UnionType)
    return kinds[0] if is_union and len(kinds) == 1 else annotation

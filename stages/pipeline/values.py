"""YAML as DVC reads it, and values by their dotted names."""

import math
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from stages.console import UserError

Tree = Mapping[str, Any]


def parse_yaml(text: str | bytes, where: str, as_text: bool = False) -> Any:
    """Parse by the rules of YAML 1.2, as DVC does: `3e-05` is a number and `no` is text.

    With `as_text`, every plain value stays the text that it is.
    """
    try:
        return YAML(typ="base" if as_text else "safe", pure=True).load(text)
    except MarkedYAMLError as error:
        pasted = "\N{NO-BREAK SPACE}".encode() in (text.encode() if isinstance(text, str) else text)
        cause = f"{error.problem}{'; look for a no-break space nearby' if pasted else ''}"
        raise UserError(f"{where}, line {error.problem_mark.line + 1}: {cause}") from None
    except YAMLError as error:
        raise UserError(f"{where}: {str(error).splitlines()[0]}") from None


def flat(tree: Tree, prefix: str = "", depth: float = math.inf) -> dict[str, Any]:
    """Turn `{"noisy": {"f1": 1}}` into `{"noisy.f1": 1}`, with at most `depth` names in a key."""
    values: dict[str, Any] = {}
    for key, value in tree.items():
        name, is_branch = f"{prefix}{key}", isinstance(value, dict) and depth > 1
        values |= flat(value, f"{name}.", depth - 1) if is_branch else {name: value}
    return values

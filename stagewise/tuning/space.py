"""What a search may try: ranges and choices, as params.yaml and `--range` write them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stagewise.core import params
from stagewise.core.console import UserError
from stagewise.core.dvc_yaml import flat, parse_yaml
from stagewise.training.job import Sections, plain_values, with_values

RANGE = re.compile(r"\s*(?P<low>\S+?)\s*\.\.\s*(?P<high>\S+?)\s*(?:[: ]\s*(?P<log>log))?\s*")
SYNTAX = "write LOW..HIGH, LOW..HIGH:log, or two choices or more"


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    whole: bool

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    def rounded(self, value: float) -> float:
        """Keep three digits, which is all that a reader of params.yaml wants."""
        short = float(f"{value:.3g}")
        return short if short in self and not self.whole else value


Dimension = Range | list[Any]  # the latter are choices
Space = dict[str, Dimension]  # by dotted key


def space_of_flags(flags: Sequence[str], sections: Sections) -> Space:
    """Read the values of `--range`, such as `train.lr=1e-4..1e-2:log`."""
    given = {}
    for flag in flags:
        key, equals, text = flag.partition("=")
        if not equals:
            raise UserError(f"--range {key}: expected KEY=RANGE, such as train.lr=1e-4..1e-2:log")
        if key.strip() in given:
            raise UserError(f"--range {key}: is given twice")
        given[key.strip()] = text
    return read_space(given, "--range ", sections)


def read_space(given: Mapping[str, Any], where: str, sections: Sections) -> Space:
    """Check each key, and each end or choice, so that no mistake waits for its trial."""
    known = current_values(sections)
    space: Space = {}
    for key, written in flat(given).items():
        _check_key(key, known, where, sections)
        if isinstance(written, str) and (match := RANGE.fullmatch(written)):
            space[key] = _range(key, match, where, sections)
        else:
            space[key] = _choices(key, written, where, sections)
    return space


def current_values(sections: Sections) -> dict[str, Any]:
    """Give the value of each parameter that a trial can vary, by its dotted key."""
    return flat(plain_values(sections), depth=2)


def _check_key(key: str, known: Mapping[str, Any], where: str, sections: Sections) -> None:
    parent = key.rpartition(".")[0]
    if parent in known:  # as with train.lr: {low: …, high: …}
        raise UserError(f"{where}{parent}: {SYNTAX}")
    if key not in known:
        hint = ""
        name = key.rpartition(".")[2]
        if namesakes := [other for other in known if other.endswith(f".{name}")]:
            hint = f"; did you mean {namesakes[0]}?"
        elif key.partition(".")[0] in sections:
            hint = params.suggest(key, known)
        raise UserError(
            f"{where}{key}: is no parameter of model, train or amp, which are all that trials "
            f"can vary{hint or '; try one of a data stage with `dvc exp run`'}"
        )
    if key == "train.lr" and known["train.auto_lr_find"]:
        raise UserError(f"{where}{key}: has no effect while train.auto_lr_find is true")


def _range(key: str, match: re.Match[str], where: str, sections: Sections) -> Range:
    try:
        low, high = float(match["low"]), float(match["high"])
    except ValueError:
        raise UserError(f"{where}{key}: {match.string!r} has an end that is no number") from None
    is_log = bool(match["log"])
    if not low < high or (is_log and low <= 0):
        raise UserError(f"{where}{key}: LOW must be below HIGH, and with :log above 0")
    low, high = _checked(key, low, where, sections), _checked(key, high, where, sections)
    if not isinstance(low, int | float):
        raise UserError(f"{where}{key}: is no number, so list its choices")
    return Range(low, high, is_log, whole=isinstance(low, int))


def _choices(key: str, written: Any, where: str, sections: Sections) -> list[Any]:
    if isinstance(written, str):  # of a flag, with or without brackets
        inner = written.strip().removeprefix("[").removesuffix("]")
        with suppress(UserError):
            written = parse_yaml(f"[{inner}]", key)
    is_list = isinstance(written, list) and len(written) > 1
    if is_list and not any(isinstance(choice, list | dict) for choice in written):
        distinct = list(dict.fromkeys(_checked(key, choice, where, sections) for choice in written))
        if len(distinct) > 1:
            return distinct
    raise UserError(f"{where}{key}: {SYNTAX}")


def _checked(key: str, value: Any, where: str, sections: Sections) -> Any:
    """Return the value as its parameter holds it."""
    section, _, name = key.partition(".")
    return getattr(with_values(sections, {key: value}, where)[section], name)

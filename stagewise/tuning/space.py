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

RANGE = re.compile(r"\s*(\S+?)\s*\.\.\s*(\S+?)\s*(?:[: ]\s*(log))?\s*")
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
        return value if self.whole or (short := float(f"{value:.3g}")) not in self else short


Space = dict[str, Range | list[Any]]  # by dotted key


def space_of_flags(flags: Sequence[str], sections: Sections) -> Space:
    given = {}
    for key, equals, text in (it.partition("=") for it in flags):
        if not equals:
            raise UserError(f"--range {key}: expected KEY=RANGE, such as train.lr=1e-4..1e-2:log")
        if key.strip() in given:
            raise UserError(f"--range {key}: is given twice")
        given[key.strip()] = text
    return read_space(given, "--range ", sections)


def read_space(given: Mapping[str, Any], where: str, sections: Sections) -> Space:
    """Check each key, and each end or choice, so that no mistake waits for its trial."""
    known = flat(plain_values(sections), depth=2)
    space: Space = {}
    for key, written in flat(given).items():
        if key.rpartition(".")[0] in known:
            raise UserError(f"{where}{key.rpartition('.')[0]}: {SYNTAX}")
        if key not in known:
            hint = params.suggest(key, known) if key.partition(".")[0] in sections else ""
            hint = next((f"; did you mean {it}?" for it in params.namesakes(key, known)), hint)
            raise UserError(
                f"{where}{key}: is no parameter of model, train or amp, which are all that trials "
                f"can vary{hint or '; try one of a data stage with `dvc exp run`'}"
            )
        if key == "train.lr" and known["train.auto_lr_find"]:
            raise UserError(f"{where}{key}: has no effect while train.auto_lr_find is true")
        space[key] = _dimension(key, written, where, sections)
    return space


def _dimension(key: str, written: Any, where: str, sections: Sections) -> Range | list[Any]:
    if isinstance(written, str) and (match := RANGE.fullmatch(written)):
        try:
            low, high = float(match[1]), float(match[2])
        except ValueError:
            raise UserError(f"{where}{key}: {written!r} has an end that is no number") from None
        if not low < high or (match[3] and low <= 0):
            raise UserError(f"{where}{key}: LOW must be below HIGH, and with :log above 0")
        low, high = (_checked(key, it, where, sections) for it in (low, high))
        if not isinstance(low, int | float):
            raise UserError(f"{where}{key}: is no number, so list its choices")
        return Range(low, high, bool(match[3]), isinstance(low, int))
    if isinstance(written, str):
        with suppress(UserError):
            written = parse_yaml(f"[{written.strip().removeprefix('[').removesuffix(']')}]", key)
    plain = isinstance(written, list) and not any(isinstance(it, list | dict) for it in written)
    several = written if plain and len(written) > 1 else []
    choices = dict.fromkeys(_checked(key, it, where, sections) for it in several)
    if len(choices) < 2:
        raise UserError(f"{where}{key}: {SYNTAX}")
    return list(choices)


def _checked(key: str, value: Any, where: str, sections: Sections) -> Any:
    """Return the value as its parameter holds it."""
    name, _, own = key.partition(".")
    return getattr(with_values(sections, {key: value}, where)[name], own)

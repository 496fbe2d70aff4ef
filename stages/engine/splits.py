"""The names and shares of train, valid and test. splitter.py divides samples among them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from stages.console import warn
from stages.params import Section

Split = Literal["train", "valid", "test"]
SPLITS: tuple[Split, ...] = ("train", "valid", "test")

# What people call them, in lower case.
SPLIT_NAMES: Mapping[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
MANY_UNITS = 30
TEST_UNITS = 20  # into which a test split without units of its own is cut, for a report's intervals


class Shares(Section):
    """A section with the shares of the data that go to validation and to the test."""

    share_keys: ClassVar[tuple[str, str]] = "valid", "test"

    @model_validator(mode="after")
    def _leave_some_for_training(self) -> Self:
        if sum(getattr(self, key) for key in self.share_keys) >= 1:
            raise ValueError("the shares for validation and test leave nothing to train on")
        return self


@dataclass(frozen=True)
class Twins:
    """The shares of the valid and test samples whose inputs, without any id, are in train too."""

    valid: float
    test: float
    by_chance: bool = False  # as in a table of few categories, where it is no leak

    def warn(self, samples: str, remedy: str = "") -> None:
        if (self.valid or self.test) and not self.by_chance:
            warn(
                f"{percent(self.valid)} of the valid {samples} and {percent(self.test)} of the "
                "test's have a twin in train, so the scores reward remembering them"
                + (remedy and f"; {remedy}")
            )


def percent(share: float) -> str:
    """Write a share so that a small one is not 0%."""
    return f"{share:.0%}" if share >= 0.1 or not share else f"{100 * share:.2g}%"


def split_units(ids: Sequence[str], valid: float, test: float) -> dict[str, Split]:
    """Split three units or more by shares.

    With many units a unit's split follows from its id alone, so that added data moves nothing
    across. With few, chance would miss the shares, so they are dealt out in order of their hash.
    """
    draws = {unit: id_hash(unit) / 2**64 for unit in ids}
    if len(ids) >= MANY_UNITS:
        hashed = {unit: split_at(draw, valid, test) for unit, draw in draws.items()}
        if len(set(hashed.values())) == len(SPLITS):
            return hashed
    order = sorted(ids, key=draws.__getitem__, reverse=True)
    dealt = [split for split, size in _sizes(len(ids), valid, test).items() for _ in range(size)]
    return dict(zip(order, dealt, strict=True))


def split_at(draw: float, valid: float, test: float) -> Split:
    """Choose a split from a number that is uniform between 0 and 1."""
    return "test" if draw < test else "valid" if draw < test + valid else "train"


def split_in_time(count: int, valid: float, test: float, gap: int) -> dict[Split, range]:
    """Cut `count` steps into three blocks in a row, with `gap` unused steps between them."""
    blocks, start = {}, 0
    for split, size in _sizes(count - 2 * gap, valid, test).items():
        blocks[split] = range(start, start + size)
        start += size + gap
    return blocks


def _sizes(count: int, valid: float, test: float) -> dict[Split, int]:
    """Size the splits as near to the shares as they can be with none empty."""
    tested = min(max(1, round(count * test)), count - 2)
    validated = min(max(1, round(count * valid)), count - tested - 1)
    return {"train": count - tested - validated, "valid": validated, "test": tested}


def id_hash(name: str) -> int:
    """Hash a name to 64 bits that are the same on every machine."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])

"""The names and shares of train, valid and test. splitter.py divides samples among them."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from stages.params import Section

Split = Literal["train", "valid", "test"]
SPLITS: tuple[Split, ...] = ("train", "valid", "test")

# What people call them, in lower case.
SPLIT_NAMES: Mapping[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev", "eval"), "valid"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
IN_FILE_NAME = re.compile(
    rf"(?:.*[-_.= ])?({'|'.join(SPLIT_NAMES)})(?:[-_. ]?(?:\d.*|set|data))?\W*"
)
NEW_WORD = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")  # as in KDDTrain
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


def named_split(names: Iterable[str]) -> Split | None:
    """Read a split from the names of a file's folders and its stem. The last that has one wins."""
    spaced = (NEW_WORD.sub("_", name).lower() for name in names)
    found = [match[1] for name in spaced if (match := IN_FILE_NAME.fullmatch(name))]
    return SPLIT_NAMES[found[-1]] if found else None


def percent(share: float) -> str:
    """Write a share so that a small one is not 0%."""
    return f"{share:.0%}" if share >= 0.1 or not share else f"{100 * share:.2g}%"


def id_hash(name: str) -> int:
    """Hash a name to 64 bits that are the same on every machine."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])

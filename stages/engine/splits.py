"""Dividing independent units, or one stretch of time, into train, valid and test."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Literal

Split = Literal["train", "valid", "test"]
SPLITS: tuple[Split, ...] = ("train", "valid", "test")

# What people call them, in lower case.
SPLIT_NAMES: Mapping[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
MANY_UNITS = 30


def check_shares(valid: float, test: float) -> None:
    """For a section's validator."""
    if valid + test >= 1:
        raise ValueError("the shares for validation and test leave nothing to train on")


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
    """For a number that is uniform between 0 and 1."""
    return "test" if draw < test else "valid" if draw < test + valid else "train"


def split_in_time(count: int, valid: float, test: float, gap: int) -> dict[Split, range]:
    """Consecutive blocks of `count` steps with `gap` unused between, which must leave three."""
    blocks, start = {}, 0
    for split, size in _sizes(count - 2 * gap, valid, test).items():
        blocks[split] = range(start, start + size)
        start += size + gap
    return blocks


def _sizes(count: int, valid: float, test: float) -> dict[Split, int]:
    """As near the shares as they can be with none empty."""
    tested = min(max(1, round(count * test)), count - 2)
    validated = min(max(1, round(count * valid)), count - tested - 1)
    return {"train": count - tested - validated, "valid": validated, "test": tested}


def id_hash(name: str) -> int:
    """Of 64 bits, and the same on every machine."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])

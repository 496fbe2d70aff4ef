"""Choosing windows, so that those with a rare thing in them are not lost among the empty ones.

Every window has a kind, which is a number. The last kind is the empty one, each of the others
stands for a thing to find, and a window with a higher number is never chosen.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from stages.console import UserError, note

Key = TypeVar("Key")
VALID_PER_TRAIN = 0.1
MOST_WINDOWS = 10**9  # that numpy can draw from


def valid_patches(train_patches: int) -> int:
    return max(2, round(train_patches * VALID_PER_TRAIN))


@dataclass(frozen=True)
class Balancer(Generic[Key]):
    """The windows of many frames or pictures, of which it holds one at a time."""

    keys: Sequence[Key]
    kinds_of: Callable[[Key], NDArray[Any]]  # each window's kind, flat
    counts: NDArray[np.intp]  # (keys, kinds)

    @classmethod
    def counting(
        cls, keys: Sequence[Key], kinds_of: Callable[[Key], NDArray[Any]], kinds: int
    ) -> "Balancer[Key]":
        counts = np.array([np.bincount(kinds_of(key), minlength=kinds)[:kinds] for key in keys])
        if counts.sum() >= MOST_WINDOWS:
            raise UserError(f"{counts.sum():,} windows are too many; raise patchify.stride")
        return cls(keys, kinds_of, counts)

    @property
    def available(self) -> list[int]:
        return self.counts.sum(axis=0).tolist()

    def to_keep(self, most: int, empty_ratio: float | None) -> list[int]:
        """Count up to `most` windows by kind, in the ratio that they come in or else balanced.

        Balanced, there are `empty_ratio` empty ones for each other one, and the other kinds get
        equal shares, as far as they have the windows.
        """
        *own, empty = self.available
        if not (offered := sum(own)):
            return [*own, min(most, empty)]
        ratio = empty / offered if empty_ratio is None else empty_ratio
        occupied = min(offered, max(1, int(most / (1 + ratio))))
        wanted = min(round(occupied * ratio), most - occupied)
        if empty < wanted:
            note(
                f"too few empty patches for patchify.empty_ratio {ratio:g}: there are "
                f"{empty:,} of the {wanted:,} wanted; a smaller patchify.size gives more"
            )
            occupied, wanted = min(offered, most - empty), empty
        if empty_ratio is None:
            return [*np.diff(occupied * np.cumsum([0, *own]) // offered).tolist(), wanted]
        for done, kind in enumerate(np.argsort(own)):
            own[kind] = min(own[kind], occupied // (len(own) - done))
            occupied -= own[kind]
        return [*own, wanted]

    def draw(
        self, kept: Sequence[int], rng: np.random.Generator
    ) -> Iterator[tuple[Key, list[int]]]:
        """Draw so many windows of each kind, uniformly, and list them by key."""
        quotas = map(rng.multivariate_hypergeometric, self.counts.T, kept)
        for key, quota in zip(self.keys, np.transpose(list(quotas)), strict=True):
            if quota.any():
                kinds = self.kinds_of(key)
                offers = (np.flatnonzero(kinds == kind) for kind in range(len(kept)))
                drawn = (rng.choice(*it, replace=False) for it in zip(offers, quota, strict=True))
                yield key, np.concatenate(list(drawn)).tolist()

"""Noticing repeated ids among many millions, at eight bytes each."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class Seen:
    def __init__(self) -> None:
        self._runs: list[NDArray[np.uint64]] = []  # each sorted, and far longer than the next

    def add(self, hashes: Sequence[int]) -> NDArray[np.bool_]:
        """Remember the hashes, and mark those that came for the first time."""
        values, places = np.unique(np.array(hashes, dtype=np.uint64), return_index=True)
        for run in self._runs:
            is_new = run.take(np.searchsorted(run, values), mode="clip") != values
            values, places = values[is_new], places[is_new]
        while self._runs and len(self._runs[-1]) <= 2 * len(values):
            values = np.sort(np.concatenate([self._runs.pop(), values]), kind="stable")
        if len(values):
            self._runs.append(values)
        first = np.zeros(len(hashes), dtype=bool)
        first[places] = True
        return first

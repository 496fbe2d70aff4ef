"""Which samples make up a step, and how each is augmented: a function of the seed and the step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, Sampler

from stages.engine.task import Samples

ORDER, AUGMENTATION, DROPOUT, VALIDATION = range(4)  # independent streams from one seed

Draw = tuple[int, list[int]]  # an epoch, and the samples of one batch


class BatchOrder(Sampler[Draw]):
    """Every sample once an epoch; shuffled if there is a seed."""

    def __init__(self, samples: int, batch_size: int, seed: int | None) -> None:
        self.samples, self.batch_size, self.seed, self.epoch = samples, batch_size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        """Lightning calls this."""
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    def __iter__(self) -> Iterator[Draw]:
        epoch, order = self.epoch, np.arange(self.samples)
        if self.seed is not None:
            np.random.default_rng([ORDER, self.seed, epoch]).shuffle(order)
        for start in range(0, self.samples, self.batch_size):
            yield epoch, order[start : start + self.batch_size].tolist()


@dataclass
class _Batches(Dataset[Any]):
    samples: Samples
    collate: Callable[[list[Any]], Any]
    seed: int | None

    def __getitem__(self, draw: Draw) -> Any:
        epoch, indices = draw
        # Validation is the same at every epoch and for every seed, so that its losses compare.
        stream = [VALIDATION] if self.seed is None else [AUGMENTATION, self.seed, epoch]
        return self.collate(
            [self.samples.sample(n, np.random.default_rng([*stream, n])) for n in indices]
        )


def loader(
    samples: Samples,
    collate: Callable[[list[Any]], Any],
    batch_size: int,
    seed: int | None,
    workers: int,
) -> DataLoader[Any]:
    """Batches for training, or for validation if there is no seed."""
    return DataLoader(
        _Batches(samples, collate, seed),
        sampler=BatchOrder(len(samples), batch_size, seed),
        batch_size=None,
        num_workers=workers,
        persistent_workers=workers > 0,
    )


def dropout_seed(seed: int, step: int, rank: int) -> int:
    return int(np.random.SeedSequence([DROPOUT, seed, step, rank]).generate_state(1)[0])

"""Which samples make up a step, and how each is augmented: a function of the seed and the step."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from stages.engine.distributed.workers import Workers
from stages.engine.distributed.world import World
from stages.engine.task import Samples
from stages.engine.training.plan import Plan

ORDER, AUGMENTATION, DROPOUT, FIXED = range(4)  # independent streams from one seed
BURST_SECONDS = 0.02

Drawn = tuple[Any, bool]  # a batch, and whether it counts


@dataclass(frozen=True)
class Draw:
    """One rank's part of a batch. A rank with no part gets a stand-in, to keep up with the rest."""

    stream: tuple[int, ...]
    indices: list[int]
    counts: bool = True


@dataclass(frozen=True)
class TrainingDraws:
    """The draws of each step from `start` on, one for each accumulated batch."""

    plan: Plan
    available: int
    seed: int
    world: World
    start: int

    def __len__(self) -> int:
        return self.plan.steps - self.start

    def __iter__(self) -> Iterator[list[Draw]]:
        plan, shuffled_for = self.plan, None
        for step in range(self.start, plan.steps):
            epoch, place = divmod(step, plan.steps_per_epoch)
            if epoch != shuffled_for:
                (stream, order), shuffled_for = self._epoch(epoch), epoch
            indices = order[place * plan.step_size :][: plan.step_size]
            stand_in = Draw(stream, indices[:1].tolist(), counts=False)
            batches = np.array_split(indices, plan.options.accumulate_grad_batches)
            parts = (batch[self.world.rank :: self.world.size].tolist() for batch in batches)
            yield [Draw(stream, own) if own else stand_in for own in parts]

    def _epoch(self, epoch: int) -> tuple[tuple[int, ...], np.ndarray]:
        if self.plan.options.overfit_batches:
            return (FIXED,), _fixed_choice(self.available, self.plan.samples)
        order = np.random.default_rng([ORDER, self.seed, epoch]).permutation(self.available)
        return (AUGMENTATION, self.seed, epoch), order[: self.plan.samples]


Draws = TrainingDraws | list[list[Draw]]


def fixed_draws(available: int, samples: int, batch_size: int, world: World) -> Draws:
    """Draw this rank's validation batches: the same for every epoch and seed, and none twice."""
    order = _fixed_choice(available, samples).tolist()
    starts = range(0, samples, batch_size)[world.rank :: world.size]
    return [[Draw((FIXED,), order[start : start + batch_size])] for start in starts]


def _fixed_choice(available: int, samples: int) -> np.ndarray:
    return np.sort(np.random.default_rng(FIXED).permutation(available)[:samples])


@dataclass
class Batches(Dataset[Any]):
    samples: Samples
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, draws: list[Draw]) -> list[Drawn]:
        return [(self.batch(draw), draw.counts) for draw in draws]

    def batch(self, draw: Draw) -> Any:
        if hasattr(self.samples, "batch"):
            return self.samples.batch(draw.indices)
        rngs = (np.random.default_rng([*draw.stream, index]) for index in draw.indices)
        return self.collate(list(map(self.samples.sample, draw.indices, rngs)))


@dataclass(frozen=True)
class Bursts:
    """A loader that makes several batches in a row, as each step empties the processor's caches."""

    batches: Batches
    draws: Draws

    def __len__(self) -> int:
        return len(self.draws)

    def __iter__(self) -> Iterator[list[Drawn]]:
        ready, started = [], time.monotonic()
        for draws in self.draws:
            ready.append(self.batches[draws])
            if time.monotonic() - started > BURST_SECONDS:
                yield from ready
                ready, started = [], time.monotonic()
        yield from ready


def loader(
    samples: Samples, collate: Callable[[list[Any]], Any], draws: Draws, workers: int
) -> Iterable[list[Drawn]]:
    batches = Batches(samples, collate)
    return Workers(batches, draws, workers) if workers else Bursts(batches, draws)


def seed_dropout(seed: int, batch: int, world: World) -> None:
    state = np.random.SeedSequence([DROPOUT, seed, batch, world.rank]).generate_state(1)
    # For a GPU that is not in use, torch.manual_seed spends milliseconds on saving a traceback.
    (torch.default_generator if world.device.type == "cpu" else torch).manual_seed(int(state[0]))

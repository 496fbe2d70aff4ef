"""Which samples make up a step, and how each is augmented: a function of the seed and the step."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from stages.engine.plan import Plan
from stages.engine.signals import ignore_stops
from stages.engine.task import Samples
from stages.engine.world import World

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
    """From step `start` to the last, `accumulate_grad_batches` draws for each."""

    plan: Plan
    available: int
    seed: int
    world: World
    start: int

    def __len__(self) -> int:
        return (self.plan.steps - self.start) * self.plan.options.accumulate_grad_batches

    def __iter__(self) -> Iterator[Draw]:
        plan, shuffled_for = self.plan, None
        for step in range(self.start, plan.steps):
            epoch, place = divmod(step, plan.steps_per_epoch)
            if epoch != shuffled_for:
                (stream, order), shuffled_for = self._epoch(epoch), epoch
            indices = order[place * plan.step_size :][: plan.step_size]
            for batch in np.array_split(indices, plan.options.accumulate_grad_batches):
                own = batch[self.world.rank :: self.world.size].tolist()
                yield Draw(stream, own) if own else Draw(stream, indices[:1].tolist(), counts=False)

    def _epoch(self, epoch: int) -> tuple[tuple[int, ...], np.ndarray]:
        if self.plan.options.overfit_batches:
            return (FIXED,), _fixed_choice(self.available, self.plan.samples)
        order = np.random.default_rng([ORDER, self.seed, epoch]).permutation(self.available)
        return (AUGMENTATION, self.seed, epoch), order[: self.plan.samples]


Draws = TrainingDraws | list[Draw]


def fixed_draws(available: int, samples: int, batch_size: int, world: World) -> list[Draw]:
    """This rank's batches for validation: the same for every epoch and seed, and none twice."""
    order = _fixed_choice(available, samples).tolist()
    starts = range(0, samples, batch_size)[world.rank :: world.size]
    return [Draw((FIXED,), order[start : start + batch_size]) for start in starts]


def _fixed_choice(available: int, samples: int) -> np.ndarray:
    return np.sort(np.random.default_rng(FIXED).permutation(available)[:samples])


@dataclass
class Batches(Dataset[Any]):
    samples: Samples
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, draw: Draw) -> Drawn:
        if hasattr(self.samples, "batch"):
            return self.samples.batch(draw.indices), draw.counts
        rngs = (np.random.default_rng([*draw.stream, index]) for index in draw.indices)
        return self.collate(list(map(self.samples.sample, draw.indices, rngs))), draw.counts


@dataclass(frozen=True)
class Bursts:
    """Several batches made in a row, which is faster: each step empties the processor's caches."""

    batches: Batches
    draws: Draws

    def __len__(self) -> int:
        return len(self.draws)

    def __iter__(self) -> Iterator[Drawn]:
        ready, started = [], time.monotonic()
        for draw in self.draws:
            ready.append(self.batches[draw])
            if time.monotonic() - started > BURST_SECONDS:
                yield from ready
                ready, started = [], time.monotonic()
        yield from ready


def loader(
    samples: Samples, collate: Callable[[list[Any]], Any], draws: Draws, workers: int
) -> Iterable[Drawn]:
    batches = Batches(samples, collate)
    if not workers:
        return Bursts(batches, draws)
    return DataLoader(
        batches, None, sampler=draws, num_workers=workers, worker_init_fn=ignore_stops
    )


def dropout_seed(seed: int, batch: int, rank: int) -> int:
    return int(np.random.SeedSequence([DROPOUT, seed, batch, rank]).generate_state(1)[0])

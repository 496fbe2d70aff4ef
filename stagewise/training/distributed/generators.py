"""Python's, numpy's and torch's global generators, which ordinary PyTorch code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(seed: int) -> None:
    random.seed(seed + 2**32)  # with the same number, it would be numpy's generator again
    np.random.seed(seed ^ 0x5BD1E995)  # noqa: NPY002  (and so would torch's)
    # For each kind of GPU that is not in use, torch.manual_seed would save a traceback.
    torch.default_generator.manual_seed(seed)


def seed_of(*stream: int) -> int:
    return int(np.random.SeedSequence(stream).generate_state(1)[0])


@contextmanager
def fork_rng(seed: int | None = None) -> Iterator[None]:
    """Leave the generators as they were, whatever the block draws. It starts from `seed`."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()  # noqa: NPY002
    try:
        if seed is not None:
            seed_generators(seed)
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
        torch.set_rng_state(states[2])

"""The training samples: every stretch of frames that makes an example."""

import numpy as np

from stages.console import UserError, counted, listed, warn
from stages.particles.graphs import Example, Features
from stages.particles.store import Store


def long_enough(store: Store, history: int) -> list[str]:
    """The trajectories that have a frame to predict."""
    short = {name for name, steps in store.steps.items() if steps < history + 2}
    need = f"the {history + 2} frames that model.history = {history} needs"
    if len(short) == len(store.steps):
        raise UserError(f"{store.path}: no trajectory has {need}")
    if short:
        left_out = f"{counted(len(short), 'trajectory')} ({listed(sorted(short))})"
        warn(f"{store.path}: left out {left_out} with fewer than {need}")
    return [name for name in store.steps if name not in short]


class Windows:
    def __init__(self, store: Store, features: Features) -> None:
        self.store, self.features, self.length = store, features, features.history + 2
        self.names = long_enough(store, features.history)
        self.starts = np.cumsum([0, *(store.steps[name] - self.length + 1 for name in self.names)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def sample(self, index: int, rng: np.random.Generator) -> Example:
        place = int(self.starts.searchsorted(index, "right")) - 1
        trajectory, start = self.store[self.names[place]], index - self.starts[place]
        return self.features.example(trajectory.frames(start, start + self.length), trajectory, rng)

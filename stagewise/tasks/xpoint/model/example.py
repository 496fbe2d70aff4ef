"""A made-up noisy frame, by which a model file checks the code from B to the network's output."""

import numpy as np
from torch import Tensor

from stagewise.tasks.xpoint.dataset.features import noisy_field
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid

SIDE, NOISE = 64, 0.2


def made_up_field() -> Array:
    """Return B as (2, nx, ny), of a periodic lattice of islands."""
    x, y = 2 * np.pi / SIDE * np.indices((SIDE, SIDE))
    bx, by = np.sin(2 * y) + np.sin(x + y) / 2, -np.sin(2 * x) - np.sin(x + y) / 2
    return noisy_field(bx, by, NOISE, np.random.default_rng(0)).astype(np.float32)


def frame_of(field: Tensor) -> Frame:
    bx, by = field.numpy()
    grid, unused = Grid(bx.shape, periodic=(True, True)), np.zeros_like(bx)
    return Frame("example", 0, 0, grid, unused, bx, by, unused)

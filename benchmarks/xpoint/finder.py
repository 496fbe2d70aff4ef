"""The finder on a 1024² frame, against plain vectorised numpy and against reading the frame once.

The plain version tests every cell's signs at once, and solves only in the cells that pass. It finds
the same X-points here, but knows nothing of walls, nulls on grid lines or regions without a field.
"""

import timeit
from collections.abc import Callable
from statistics import median

import numpy as np
from numpy.typing import NDArray

from benchmarks.measuring import ROUNDS, middle
from stagewise.tasks.xpoint.field.frame import Array, Grid, Indices
from stagewise.tasks.xpoint.labels.finder import find_nulls
from stagewise.tasks.xpoint.simulate import Solver

SIZE = 1024


def changes_sign(values: Array) -> NDArray[np.bool_]:
    positive = values > 0
    along_x = np.roll(positive, -1, 0)
    corners = along_x, np.roll(positive, -1, 1), np.roll(along_x, -1, 1)
    return (positive != corners[0]) | (positive != corners[1]) | (positive != corners[2])


def bilinear(values: Array, i: Indices, j: Indices) -> tuple[Array, Array, Array, Array]:
    """Return a, b, c and d of a + b·u + c·v + d·u·v, in cells of a periodic grid."""
    right, up = (i + 1) % SIZE, (j + 1) % SIZE
    a = values[i, j].astype(float)
    b, c = values[right, j] - a, values[i, up] - a
    return a, b, c, values[right, up] - a - b - c


def plain_x_points(bx: Array, by: Array) -> Array:
    i, j = np.divmod(np.flatnonzero(changes_sign(bx) & changes_sign(by)), SIZE)
    (a, b, c, d), (e, f, g, h) = bilinear(bx, i, j), bilinear(by, i, j)
    square, linear, constant = b * h - f * d, a * h - e * d + b * g - f * c, a * g - e * c
    with np.errstate(invalid="ignore", divide="ignore"):
        u = (-linear + np.c_[[1, -1]] * np.sqrt(linear**2 - 4 * square * constant)) / (2 * square)
        v = -(a + b * u) / (c + d * u)
    is_saddle = (b + d * v) * (g + h * u) < (c + d * u) * (f + h * v)
    return np.stack([i + u, j + v], axis=-1)[is_saddle & (u >= 0) & (u < 1) & (v >= 0) & (v < 1)]


def seconds(work: Callable[[], object]) -> float:
    return median(timeit.repeat(work, number=1, repeat=51))


def main() -> None:
    solver, grid = Solver(128, 0.008), Grid((SIZE, SIZE), periodic=(True, True))
    state = solver.advance(solver.turbulence(np.random.default_rng(0), 6.2), 0.5)
    bx, by = solver.vectors(state, SIZE)[0].astype(np.float32)
    expected = sorted(plain_x_points(bx, by).tolist())
    np.testing.assert_allclose(find_nulls(bx, by, grid)["X"], expected, atol=1e-4)
    opponents: dict[str, Callable[[], object]] = {
        "plain numpy": lambda: plain_x_points(bx, by),
        "reading the frame once": lambda: (bx.max(), by.max()),
    }
    for name, opponent in opponents.items():
        times = [
            (seconds(lambda: find_nulls(bx, by, grid)), seconds(opponent)) for _ in range(ROUNDS)
        ]
        ratios = middle([ours / theirs for ours, theirs in times])
        print(f"{len(expected)} X-points in {times[-1][0] * 1e3:.1f} ms: {ratios} × {name}")


if __name__ == "__main__":
    main()

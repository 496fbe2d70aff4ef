"""The finder on a 1024² frame, against a Python loop that solves for the nulls of every cell."""

import math
import timeit
from itertools import product
from statistics import median
from time import perf_counter

import numpy as np

from benchmarks.measuring import ROUNDS, middle
from stages.xpoint.field.frame import Array, Grid
from stages.xpoint.labels.finder import find_nulls
from stages.xpoint.synthetic.mhd import Solver

SIZE = 1024


def bilinear(values: Array, i: int, j: int) -> tuple[float, float, float, float]:
    """a, b, c and d of a + b·u + c·v + d·u·v, in a cell of a periodic grid."""
    right, up = (i + 1) % SIZE, (j + 1) % SIZE
    a = values[i, j]
    b, c = values[right, j] - a, values[i, up] - a
    return a, b, c, values[right, up] - a - b - c


def x_points_by_loop(bx: Array, by: Array) -> list[tuple[float, float]]:
    points = []
    for i, j in product(range(SIZE), range(SIZE)):
        (a, b, c, d), (e, f, g, h) = bilinear(bx, i, j), bilinear(by, i, j)
        square, linear, constant = b * h - f * d, a * h - e * d + b * g - f * c, a * g - e * c
        discriminant = linear**2 - 4 * square * constant
        if discriminant < 0 or not square:
            continue
        for sign in (1, -1):
            u = (-linear + sign * math.sqrt(discriminant)) / (2 * square)
            if 0 <= u < 1 and 0 <= (v := -(a + b * u) / (c + d * u)) < 1:
                is_saddle = (b + d * v) * (g + h * u) < (c + d * u) * (f + h * v)
                points += [(i + u, j + v)] if is_saddle else []
    return points


def main() -> None:
    solver, grid = Solver(128, 0.008), Grid((SIZE, SIZE), periodic=(True, True))
    state = solver.advance(solver.turbulence(np.random.default_rng(0), 6.2), 0.5)
    bx, by = solver.vectors(state, SIZE)[0].astype(np.float32)
    ratios = []
    for _ in range(ROUNDS):
        started = perf_counter()
        expected = x_points_by_loop(bx.astype(float), by.astype(float))
        loop = perf_counter() - started
        ours = median(timeit.repeat(lambda: find_nulls(bx, by, grid), number=1, repeat=21))
        ratios.append(loop / ours)
    np.testing.assert_allclose(find_nulls(bx, by, grid)["X"], sorted(expected), atol=1e-4)
    print(f"the same {len(expected)} X-points in {ours * 1e3:.1f} ms and in {loop:.1f} s:", end=" ")
    print(f"{middle(ratios, ',.0f')} times as fast")


if __name__ == "__main__":
    main()

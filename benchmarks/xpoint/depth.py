"""The depths of a noisy frame's points, against gudhi's persistence of the same ψ, and by size."""

import time
from collections.abc import Callable

import gudhi
import numpy as np

from benchmarks.measuring import ROUNDS, middle
from stagewise.tasks.xpoint.augmentation import noisy_field
from stagewise.tasks.xpoint.field.frame import Frame, Grid, with_field
from stagewise.tasks.xpoint.labels.depth import depths
from stagewise.tasks.xpoint.labels.finder import find_nulls
from stagewise.tasks.xpoint.simulate import Solver

SIZES = 512, 1024, 2048, 4096


def noisy_frame(size: int) -> Frame:
    """Make synthetic turbulence with 30% white noise."""
    solver, rng = Solver(128, 0.008), np.random.default_rng(0)
    bx, by = solver.vectors(solver.advance(solver.turbulence(rng, 6), 0.5), size)[0].astype("f4")
    frame = Frame("", 0, 0, Grid((size, size), periodic=(True, True)), bx, bx, by, bx)
    return with_field(frame, noisy_field(bx, by, 0.3, rng))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def ours(frame: Frame) -> float:
    """Time the finder and the depths together."""
    return seconds(lambda: depths(frame, find_nulls(frame.bx, frame.by, frame.grid)))


def theirs(frame: Frame) -> float:
    cells = {"top_dimensional_cells": frame.psi, "periodic_dimensions": [True, True]}
    return seconds(lambda: gudhi.PeriodicCubicalComplex(**cells).compute_persistence())


def main() -> None:
    frame = noisy_frame(1024)
    rounds = [(theirs(frame), ours(frame)) for _ in range(ROUNDS)]
    print(f"1024², in {rounds[-1][1]:.2f} s: {middle([a / b for a, b in rounds], '.1f')} × gudhi")
    for size in SIZES:
        other, growth = noisy_frame(size), size**2 * np.log(size) / (1024**2 * np.log(1024))
        ratios = [ours(other) / ours(frame) / growth for _ in range(ROUNDS)]
        print(f"{size}²: {middle(ratios)} of the time that n log n would give")


if __name__ == "__main__":
    main()

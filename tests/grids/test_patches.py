"""The lattice and the balancer against plain counting."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from stagewise.core.patches import Balancer, Lattice, lattice_starts

sides = st.integers(1, 40)


def balancer(*counts):
    kinds = np.repeat(np.arange(len(counts) + 1), [*counts, 50])  # the last are never chosen
    parts = np.array_split(np.random.default_rng(0).permutation(kinds), 7)
    return Balancer(range(7), parts.__getitem__, len(counts)), parts


@given(sides, sides, st.integers(2, 17), st.integers(1, 6), st.integers(0, 9))
def test_each_window_reports_the_lowest_value_in_it(height, width, size, stride, overhang):
    rng = np.random.default_rng(size)
    values = rng.integers(0, 255, (height, width), dtype=np.uint8)
    lattice = Lattice(size, lattice_starts(values.shape, size, stride, rng, overhang=overhang))
    lowest = lattice.lowest(values)
    corners = map(lattice.corner, range(len(lowest)))
    assert lowest.tolist() == [values[i : i + size, j : j + size].min() for i, j in corners]


def test_an_overhang_puts_the_rim_into_half_as_many_windows_as_the_middle():
    starts, _ = lattice_starts((400, 400), 64, 4, np.random.default_rng(0), overhang=32)
    held = np.bincount((starts[:, None] + np.arange(64)).ravel())
    assert (len(held), held[200]) == (400, 16)
    assert held.min() >= 8


@pytest.mark.parametrize(
    ("available", "ratio", "expected"),
    [
        ((900, 9000, 90_000), 1, [150, 150, 300]),
        ((20, 9000, 90_000), 1, [20, 280, 300]),
        ((20, 30, 90_000), 2, [20, 30, 100]),
        ((900, 9000, 10), 1, [295, 295, 10]),
        ((1000, 9000, 90_000), None, [6, 54, 540]),
        ((0, 0, 900), 1, [0, 0, 600]),
    ],
)
def test_classes_get_equal_shares_as_far_as_they_have_the_windows(available, ratio, expected):
    windows, parts = balancer(*available)
    assert windows.to_keep(600, ratio) == expected
    drawn = dict(windows.draw(expected, np.random.default_rng(0)))
    assert all(len(set(chosen)) == len(chosen) for chosen in drawn.values())
    kinds = np.concatenate([parts[key][chosen] for key, chosen in drawn.items()])
    assert np.bincount(kinds).tolist() == expected

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.engine.splits import SPLITS, split_in_time, split_units

SHARES = st.floats(0.001, 0.49)


@given(st.sets(st.text(), min_size=3, max_size=60), SHARES, SHARES)
def test_no_split_is_empty(ids, valid, test):
    assigned = split_units(sorted(ids), valid, test)
    assert assigned.keys() == ids
    assert set(assigned.values()) == set(SPLITS)


def test_added_units_move_nothing_across_and_shares_hold():
    ids = [f"run_{n}" for n in range(4000)]
    few, many = split_units(ids[:40], 0.1, 0.3), split_units(ids[::-1], 0.1, 0.3)
    assert few.items() <= many.items()
    assert Counter(many.values()) == pytest.approx({"train": 2400, "valid": 400, "test": 1200}, 0.1)


@given(st.integers(0, 200), st.integers(0, 5), SHARES, SHARES)
def test_blocks_of_time_are_in_order_with_the_gap_between(extra, gap, valid, test):
    count = 3 + 2 * gap + extra
    train, valid, test = split_in_time(count, valid, test, gap).values()
    assert (train[0], test[-1]) == (0, count - 1)
    assert valid[0] - train[-1] == test[0] - valid[-1] == gap + 1

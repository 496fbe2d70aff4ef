import hashlib

import numpy as np
import pytest
from hypothesis import given, strategies as st

from stagewise.core.splits import (
    GAP,
    STRADDLING,
    TEST,
    TRAIN,
    TWIN,
    VALID,
    Samples,
    hashes,
    left_out,
    split_samples,
)

SHARES = st.floats(0.001, 0.49)
SIDES = TRAIN, VALID, TEST


def free(count, **known):
    return Samples(np.full(count, TRAIN), **known)


def by_name(names, valid, test):
    sides = split_samples(free(len(names), names=hashes(names)), valid, test)
    return dict(zip(names, sides.tolist(), strict=True))


def are_apart(shared, sides):
    sets = [set(shared[sides == side].tolist()) for side in SIDES]
    return sum(map(len, sets)) == len(set.union(*sets))


@given(st.sets(st.text(), min_size=3, max_size=60), SHARES, SHARES)
def test_no_split_is_empty(names, valid, test):
    assert set(by_name(sorted(names), valid, test).values()) == set(SIDES)


def test_added_units_move_nothing_across_and_shares_hold():
    names = [f"run_{n}" for n in range(4000)]
    few, many = by_name(names[:40], 0.1, 0.3), by_name(names[::-1], 0.1, 0.3)
    assert few.items() <= many.items()
    assert np.bincount(list(many.values())) == pytest.approx([2400, 400, 1200], 0.1)
    for name, side in few.items():
        draw = int(hashlib.sha256(name.encode()).hexdigest(), 16) / 2**256
        assert side == (TEST if draw < 0.3 else VALID if draw < 0.4 else TRAIN)


@given(st.integers(0, 200), st.integers(0, 5), SHARES, SHARES)
def test_blocks_of_time_are_in_order_with_the_gap_between(extra, gap, valid, test):
    count = 3 + 2 * gap + extra
    sides = split_samples(free(count, time=np.arange(count)), valid, test, gap=gap)
    train, valid, test = (np.flatnonzero(sides == side) for side in SIDES)
    assert (train[0], test[-1], (sides == GAP).sum()) == (0, count - 1, 2 * gap)
    assert valid[0] - train[-1] == test[0] - valid[-1] == gap + 1


def test_samples_without_a_time_train():
    times = np.arange(100.0)
    times[[3, 99]] = np.nan
    sides = split_samples(free(100, time=times), 0.1, 0.1)
    assert sides.tolist() == [TRAIN] * 79 + [VALID] * 10 + [TEST] * 10 + [TRAIN]


@pytest.mark.parametrize(("span", "least_kept"), [(10, 0.95), (1000, 0.3)])
def test_group_and_time_hold_together(span, least_kept):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(300), 10)
    times = rng.uniform(0, 1001 - span, 300)[groups] + rng.uniform(0, span, 3000)
    sides = split_samples(free(3000, group=hashes(map(str, groups)), time=times), 0.15, 0.15)
    train, valid, test = (times[sides == side] for side in SIDES)
    assert are_apart(groups, sides)
    assert train.max() < valid.min() < valid.max() < test.min()
    kept = (sides != STRADDLING).sum()
    assert kept > least_kept * 3000
    assert len(test) / kept == pytest.approx(0.15, abs=0.02)


@given(st.integers(0, 1000), st.sampled_from(["names", "strata", "group", "time"]), st.booleans())
def test_twins_are_never_on_two_sides_and_a_given_test_stays(seed, by, has_test):
    rng = np.random.default_rng(seed)
    twins, values = rng.integers(0, 150, 200), rng.integers(0, 40, 200)
    values = hashes(map(str, values)) if by in ("names", "group") else values
    given = np.where(has_test & (rng.random(200) < 0.2), TEST, TRAIN)
    sides = split_samples(Samples(given, twins=twins, **{by: values}), 0.15, 0.15)
    assert are_apart(twins, sides)
    if has_test:
        assert np.array_equal(sides == TEST, given == TEST)
    elif by in ("names", "strata"):
        assert set(sides) == set(SIDES)


def test_twins_of_a_given_split_leave_train_and_are_counted():
    given = np.array([TRAIN, TRAIN, TRAIN, VALID, VALID, TEST])
    sides = split_samples(Samples(given, twins=np.array([0, 1, 2, 1, 2, 2])), 0.1, 0.1)
    assert sides.tolist() == [TRAIN, TWIN, TWIN, VALID, TWIN, TEST]
    assert left_out(sides, "row").startswith("; left out 3 rows with a twin")

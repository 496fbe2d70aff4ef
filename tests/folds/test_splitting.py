"""How the folds divide samples."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from sklearn.model_selection import TimeSeriesSplit

from stagewise.core.console import UserError
from stagewise.core.folds import Fold
from stagewise.core.splits import TEST, TRAIN, VALID, Samples, hashes


def all_sides(samples, count=5, **options):
    return np.array([Fold(place, count).split(samples, 0.15, **options) for place in range(count)])


def shared_across_sides(sides, labels):
    used = [set(labels[sides == side]) for side in (TRAIN, VALID, TEST)]
    return used[0] & used[1] | used[0] & used[2] | used[1] & used[2]


@given(st.integers(0, 99), st.integers(2, 6), st.sampled_from(["strata", "names", "group"]))
def test_each_sample_is_tested_once_apart_from_its_twins_and_its_group(seed, count, by):
    rng, size = np.random.default_rng(seed), 300
    twins = np.where(rng.random(size) < 0.1, rng.integers(size, size=size), np.arange(size))
    given_sides = rng.choice(
        [TRAIN, VALID, TEST], size, p=[0.85, 0.1, 0.05] if seed % 2 else [1, 0, 0]
    )
    known = {
        "strata": rng.integers(3, size=size),
        "names": hashes(map(str, range(size))),
        "group": hashes(map(str, rng.integers(80, size=size))),
    }
    sides = all_sides(Samples(given_sides, twins=twins, **{by: known[by]}), count)

    together = [twins, known["group"]] if by == "group" else [twins]
    is_out = np.any([np.isin(labels, labels[given_sides == TEST]) for labels in together], axis=0)
    assert ((sides == TEST).sum(axis=0) == ~is_out).all()
    assert (sides[:, is_out] > TEST).all()
    assert not any(shared_across_sides(fold, labels) for fold in sides for labels in together)


def test_every_fold_tests_its_share_of_each_class():
    classes = np.repeat([0, 1, 2], [500, 52, 5])
    sides = all_sides(Samples(np.zeros(len(classes), int), strata=classes))
    counts = np.array([np.bincount(classes[fold == TEST], minlength=3) for fold in sides])
    assert (np.ptp(counts, axis=0) <= 1).all()


def test_a_split_by_time_has_the_windows_of_scikit_learn():
    times = np.random.default_rng(0).permutation(120).astype(float)
    sides = all_sides(Samples(np.zeros(120, int), time=times), gap=2)
    for fold, (before, tested) in zip(sides, TimeSeriesSplit(gap=2).split(times), strict=True):
        assert sorted(times[fold == TEST]) == list(tested)
        assert times[fold == VALID].max() == before[-1]
        assert times[fold == TRAIN].max() == times[fold == VALID].min() - 3


def test_in_time_a_group_stays_in_one_window():
    rng = np.random.default_rng(0)
    patients = rng.integers(200, size=1000)
    times = patients + rng.normal(0, 20, 1000)
    sides = all_sides(Samples(np.zeros(1000, int), group=hashes(map(str, patients)), time=times))
    assert (sides == TEST).sum(axis=0).max() == 1
    for fold in sides:
        assert not shared_across_sides(fold, patients)
        assert times[fold < TEST].max() < times[fold == TEST].min()


def test_slices_are_tested_in_blocks_with_valid_between_them_and_train():
    samples = Samples(np.zeros(30, int), time=np.arange(30))
    sides = np.array([Fold(place, 5).split_in_blocks(samples, 0.15) for place in range(5)])
    assert ((sides == TEST).argmax(axis=0) == np.arange(30) // 6).all()
    assert np.abs(np.diff(sides)).max() == 1


def test_a_users_groups_and_dates_are_kept_apart():
    patients = [f"patient {number % 12}" for number in range(60)]
    parts = [Fold(1, 4).indices(split, patients) for split in ("train", "valid", "test")]
    assert sorted(np.concatenate(parts)) == list(range(60))
    assert sum(len({patients[index] for index in part}) for part in parts) == 12
    days = np.datetime64("2024-01-01") + np.arange(60)[::-1]
    assert Fold(3, 4).indices("test", range(60), times=days) == list(range(12))


@pytest.mark.parametrize(
    ("known", "cause"),
    [({"group": hashes("abcabc")}, "3 groups"), ({"time": np.arange(6.0)}, "4 later times")],
)
def test_too_little_data_for_the_folds_is_refused_by_the_first(known, cause):
    with pytest.raises(UserError, match=f"5 folds .* {cause}; list fewer"):
        Fold(0, 5).split(Samples(np.zeros(6, int), **known), 0.15)

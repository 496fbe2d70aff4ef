import numpy as np
import pytest
from scipy import stats

from stagewise.core.scores import Ratio
from stagewise.evaluation.intervals import (
    Measured,
    Variance,
    gain,
    half_width,
    jackknife as jackknife_of,
)

F1 = Ratio({"hits": 2}, {"hits": 2, "false_alarms": 1, "misses": 1}, "higher")
MEAN = Ratio({"sum": 1}, {"count": 1}, "lower")
REPLICATES = 2000
RATES = (0.10, 0.06), (0.08, 0.07)  # of misses and false alarms, before and after


def detections(rng, groups):
    """Groups differ in size and difficulty, and each model has its own good and bad groups."""
    points = rng.poisson(rng.gamma(6, 25, groups))
    difficulty = rng.gamma(6, 1 / 6, groups)
    for miss, alarm in RATES:
        own = difficulty * rng.gamma(30, 1 / 30, groups)
        misses = rng.binomial(points, miss * own)
        alarms = rng.poisson(points * alarm * own)
        yield {"hits": points - misses, "misses": misses, "false_alarms": alarms}


def jackknife(ratio, before, after):
    return jackknife_of(Measured(ratio, before), Measured(ratio, after))


def interval(before, after):
    reach = gain(before, after, paired=False).reach
    return after.value - before.value - reach, after.value - before.value + reach


def total(ratio, counts):
    return ratio.of({name: column.sum() for name, column in counts.items()})


@pytest.mark.parametrize("groups", [10, 50])
def test_the_interval_covers_the_truth_95_times_in_100(groups):
    was, now = (2 * (1 - miss) / (2 * (1 - miss) + miss + alarm) for miss, alarm in RATES)
    rng, covered = np.random.default_rng(groups), 0
    for _ in range(REPLICATES):
        before, after = detections(rng, groups)
        error = total(F1, after) - total(F1, before) - (now - was)
        covered += abs(error) <= half_width([jackknife(F1, before, after)])
    print(f"coverage at {groups} groups: {covered / REPLICATES:.2%}")
    assert 0.93 <= covered / REPLICATES <= 0.97


def test_with_five_recorded_seeds_it_covers_the_luck_of_training_too():
    rng, plain, widened = np.random.default_rng(0), 0, 0
    for _ in range(REPLICATES):
        before, after = (
            {"sum": rng.normal(rng.normal(), 1, 10), "count": np.ones(10)} for _ in range(2)
        )
        of_seeds = Variance(2 * rng.normal(size=5).var(ddof=1), 4)
        error, of_data = total(MEAN, after) - total(MEAN, before), jackknife(MEAN, before, after)
        plain += abs(error) <= half_width([of_data])
        widened += abs(error) <= half_width([of_data, of_seeds])
    assert plain / REPLICATES < 0.6
    assert 0.93 <= widened / REPLICATES <= 0.97


def test_for_a_mean_it_is_the_paired_t_interval():
    before, after = np.random.default_rng(0).normal(size=(2, 7))
    variance = jackknife(MEAN, *({"sum": its, "count": np.ones(7)} for its in (before, after)))
    low, high = stats.ttest_rel(after, before).confidence_interval()
    assert half_width([variance]) == pytest.approx((high - low) / 2)


def test_unpaired_it_is_welchs_interval_for_a_mean_and_covers_a_ratio_95_times_in_100():
    rng = np.random.default_rng(0)
    samples = rng.normal(size=6), 3 * rng.normal(size=11)
    sides = (Measured(MEAN, {"sum": its, "count": np.ones(len(its))}) for its in samples)
    expected = stats.ttest_ind(*samples[::-1], equal_var=False).confidence_interval()
    assert interval(*sides) == pytest.approx(tuple(expected))

    was, now = (2 * (1 - miss) / (2 * (1 - miss) + miss + alarm) for miss, alarm in RATES)
    covered = 0
    for _ in range(REPLICATES):
        (before, _), (_, after) = detections(rng, 10), detections(rng, 20)
        low, high = interval(Measured(F1, before), Measured(F1, after))
        covered += low <= now - was <= high
    print(f"coverage, unpaired: {covered / REPLICATES:.2%}")
    assert 0.93 <= covered / REPLICATES <= 0.97


def test_two_variances_add_as_in_welchs_test():
    rng = np.random.default_rng(0)
    samples = rng.normal(size=5), 3 * rng.normal(size=12)
    variances = [Variance(its.var(ddof=1) / len(its), len(its) - 1) for its in samples]
    low, high = stats.ttest_ind(*samples, equal_var=False).confidence_interval()
    assert half_width(variances) == pytest.approx((high - low) / 2)


@pytest.mark.parametrize(("filled", "can_tell"), [(4, False), (5, True)])
def test_groups_with_nothing_to_count_are_no_evidence(filled, can_tell):
    counts = {"sum": np.arange(9.0) * (np.arange(9) < filled), "count": 1 * (np.arange(9) < filled)}
    assert (jackknife(MEAN, counts, counts) is not None) == can_tell


def falsely_worse(errors, **layout):
    """The share of these equal models' tests, as [replicate, unit], that are clearly worse."""
    ones = np.ones(errors.shape[1])
    base = Measured(MEAN, {"sum": ones, "count": ones})
    gains = [gain(base, Measured(MEAN, {"sum": 1 + it, "count": ones, **layout})) for it in errors]
    return np.mean([it.is_clear and it.value < 0 for it in gains])


@pytest.mark.parametrize("slices", [6, 20])
def test_consecutive_slices_seldom_fail_an_equal_model(slices):
    rng, places = np.random.default_rng(0), np.arange(slices)
    likeness = 0.7 ** np.abs(places - places[:, None])
    order = rng.permutation(slices)  # as their names need not sort by place
    errors = rng.multivariate_normal(np.zeros(slices), likeness, REPLICATES)[:, order]
    plain, allowed = falsely_worse(errors), falsely_worse(errors, unit_position=order)
    print(f"{slices} slices: {plain:.1%} as independent, {allowed:.1%} as consecutive")
    assert plain > 0.15
    assert allowed < 0.06


def test_the_luck_of_each_folds_training_is_in_the_interval():
    rng, folds = np.random.default_rng(0), np.repeat(np.arange(5), 20)
    errors = rng.normal(size=(REPLICATES, 100)) + rng.normal(size=(REPLICATES, 5))[:, folds]
    assert falsely_worse(errors) > 0.15
    assert falsely_worse(errors, unit_fold=folds) == pytest.approx(0.03, abs=0.012)

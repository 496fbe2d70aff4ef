import numpy as np
import pytest
from sklearn import metrics

from stagewise.core.thresholds import best_threshold, count_reaching, f1_score


def test_the_best_threshold_has_the_best_f1_that_scikit_learn_finds():
    rng, thresholds = np.random.default_rng(0), np.arange(1, 100) / 100
    true = rng.random(500) < 0.2
    scores = (0.3 * true + 0.7 * rng.random(500)).round(2)
    hits, false_alarms = (count_reaching(scores[side], thresholds) for side in (true, ~true))
    quality = f1_score(hits, false_alarms, true.sum() - hits)
    expected = [metrics.f1_score(true, scores >= threshold) for threshold in thresholds]
    assert quality == pytest.approx(expected)
    chosen = best_threshold(thresholds, quality)
    assert metrics.f1_score(true, scores >= chosen) == max(expected)


@pytest.mark.parametrize(("near", "expected"), [(None, 0.3), (0.5, 0.4), (0, 0.2)])
def test_a_tie_goes_to_the_middle_or_to_the_nearest(near, expected):
    assert best_threshold([0.1, 0.2, 0.3, 0.4, 0.5], [0, 1, 1, 1, 0], near) == expected

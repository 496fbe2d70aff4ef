import pytest

from stagewise.training.options import Train, plan_training


@pytest.mark.parametrize(("samples", "steps"), [(1000, 15 * 100), (5000, 3000), (50_000, 3 * 5000)])
def test_auto_is_3000_steps_or_three_epochs_and_never_more_than_max_epochs(samples, steps):
    options = Train(batch_size=10, max_epochs=15, max_steps="auto")
    assert plan_training(options, samples).steps == steps

import numpy as np
import pytest

from stagewise.tasks.xpoint.augmentation import noisy_field
from stagewise.tasks.xpoint.commands.detectors import zoomed
from stagewise.tasks.xpoint.field.frame import Grid
from stagewise.tasks.xpoint.model.marking import correlation_length
from tests.fields import box, islands, mesh


@pytest.mark.parametrize("size", [64, 512])
@pytest.mark.parametrize("noise", [0, 0.15])
def test_the_correlation_length_of_a_wave_is_a_sixth_of_it(size, noise):
    grid = box(size, size)
    wave = np.sin(4 * sum(mesh(grid)))
    bx, by = noisy_field(wave + 3, -wave, noise / 3, np.random.default_rng(0))
    assert correlation_length(bx, by, grid) == pytest.approx(size / 4 / 6, rel=0.06)


def test_a_uniform_field_has_no_correlation_length():
    assert np.isnan(correlation_length(np.zeros((8, 8)), np.zeros((8, 8)), Grid((8, 8))))


@pytest.mark.parametrize("zoom", [0.3, 1.7])
def test_a_zoomed_field_is_the_same_field_at_the_new_grids_places(zoom):
    grid = box(100, 90)
    field = islands(grid)
    bx, by, new = zoomed(field["bx"], field["by"], grid, zoom)
    assert new.shape == (round(100 * zoom), round(90 * zoom))
    np.testing.assert_allclose([bx, by], [islands(new)[name] for name in ("bx", "by")], atol=0.005)

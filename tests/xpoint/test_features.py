import numpy as np
import pytest
import torch

from stagewise.tasks.xpoint.augmentation import noisy_field
from stagewise.tasks.xpoint.dataset import features
from stagewise.tasks.xpoint.field.frame import Grid, field_from_flux
from stagewise.tasks.xpoint.labels.finder import find_nulls
from stagewise.tasks.xpoint.model.marking import denoised, filter_reach, with_derived_features
from stagewise.tasks.xpoint.model.method import Model
from tests.fields import random_flux

GRID = Grid((96, 96), periodic=(True, True))
FIELD = field_from_flux(random_flux(GRID.shape, seed=3), GRID)


def kept_of_a_wave(wavelength, component):
    """A wave along x, which has divergence in Bx and none in By."""
    field = torch.zeros(1, 2, 120, 40)
    field[0, component] = torch.cos(2 * torch.pi * torch.arange(-60, 60) / wavelength)[:, None]
    return denoised(field, 4)[0, component, 60, 20].item()


def test_the_filter_keeps_eddies_and_takes_off_ripples_and_divergence():
    assert kept_of_a_wave(24, component=1) == pytest.approx(1, abs=0.02)
    assert kept_of_a_wave(2.3 * 4, component=1) == pytest.approx(0.5, abs=0.05)
    assert kept_of_a_wave(4, component=1) == pytest.approx(0, abs=0.02)
    assert kept_of_a_wave(10, component=0) == pytest.approx(0, abs=0.05)


def test_the_filter_ends_at_its_reach():
    spike = torch.zeros(1, 2, 61, 61)
    spike[0, 0, 30, 30] = 1
    rows = (denoised(spike, 3).abs().amax(dim=(0, 1, 3)) > 1e-7).nonzero()
    assert (rows.min(), rows.max()) == (30 - filter_reach(3), 30 + filter_reach(3))


def winding(bx, by):
    inputs = torch.from_numpy(features(bx, by, GRID))[None]
    return with_derived_features(inputs, Model(denoising=4, winding=True))[0, -1].numpy()


def test_b_winds_around_the_cells_of_the_finders_points():
    turns = winding(*FIELD)
    for kind, sign in ("X", -1), ("O", 1):
        cells = find_nulls(*FIELD, GRID)[kind].astype(int)
        inside = cells[(cells < 95).all(axis=1)]
        assert len(inside) > 5
        assert np.argwhere(sign * turns > 0.5).tolist() == sorted(inside.tolist())


@pytest.mark.parametrize("length", [0, 1])
def test_the_winding_fades_in_white_and_in_smooth_noise(length):
    noisy = noisy_field(*FIELD, 0.15, np.random.default_rng(0), length)
    assert 0 < np.abs(winding(*noisy))[4:-4, 4:-4].max() < 0.3

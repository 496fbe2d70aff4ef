import numpy as np
import pytest
import torch

from stagewise.nn.tiling import tiled
from stagewise.tasks.xpoint.field.frame import Grid
from stagewise.tasks.xpoint.model.marking import UNet, peaks, target
from stagewise.tasks.xpoint.model.method import Model

# Rounding in float32 reaches 6e-5, and a halo that is one cell short leaves a seam of 3e-3.
ROUNDING = 2e-4


def noise(shape):
    return np.random.default_rng(0).standard_normal((3, *shape), dtype="f4")


def network(depth=3, denoising=4):
    torch.manual_seed(0)
    settings = Model(width=4, depth=depth, denoising=denoising, winding=bool(denoising))
    return UNet(settings).eval().requires_grad_(False)


@pytest.mark.parametrize("shape", [(4, 5), (33, 150), (131, 97)])
@pytest.mark.parametrize("depth", [1, 3])
def test_tiles_give_what_one_pass_over_the_frame_gives(shape, depth):
    inputs, model = noise(shape), network(depth)
    whole = model(torch.from_numpy(inputs)[None])[0]
    logits = tiled(model, inputs, (False, False), tile=30)
    np.testing.assert_allclose(logits, whole, atol=ROUNDING)


def test_a_periodic_frame_has_no_edge():
    inputs, periodic = noise((64, 40)), (True, False)
    moved = tiled(network(), np.roll(inputs, 20, axis=1), periodic)
    np.testing.assert_allclose(
        moved, np.roll(tiled(network(), inputs, periodic), 20, 0), atol=ROUNDING
    )


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_no_cell_acts_beyond_the_networks_reach(depth):
    model, farthest = network(depth, denoising=0), 0
    for row in range(96, 96 + model.stride):
        inputs = torch.zeros(1, 3, 200, 16)
        inputs[0, :, row] = torch.nan  # which spreads whatever the weights are
        farthest = max(farthest, (model(inputs)[0, :, 0].isnan().nonzero() - row).abs().max())
    assert farthest == model.reach


def test_a_field_of_zeros_gives_finite_logits():
    assert network()(torch.zeros(1, 3, 16, 16)).isfinite().all()


@pytest.mark.parametrize(("kind", "within"), [("heatmap", 0.02), ("mask", 0.51)])
def test_a_perfect_picture_gives_its_points_back(kind, within):
    grid, settings = Grid((60, 50), periodic=(True, False)), Model(target=kind)
    points = np.array([[20.5, 10.5], [35.25, 37.8], [59.7, 25.0]])
    found, scores = peaks(target(points, grid, settings), grid, settings)
    assert len(found) == 3
    assert np.abs(grid.offsets(found[:, None], points)).max(axis=2).min(axis=0).max() < within
    assert scores.min() > 0.8


def test_a_mask_is_a_square_on_the_nearest_cell_that_wraps_only_where_periodic():
    mask = target(
        np.array([[0.4, 1.6]]), Grid((20, 20), periodic=(True, False)), Model(target="mask")
    )
    expected = np.zeros((20, 20))
    expected[np.arange(-4, 5), :7] = 1
    np.testing.assert_array_equal(mask, expected)

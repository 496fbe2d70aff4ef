"""The loss, the metrics, the threshold and the tiles, against independent answers."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn import metrics

from stagewise.nn.unet import ResidualUNet
from stagewise.tasks.masks.inference import THRESHOLDS, Segmenter, network_segmenter
from stagewise.tasks.masks.metrics import count_outcomes, foreground_metric
from stagewise.tasks.masks.store import Scaling
from stagewise.tasks.masks.task import SMOOTH, Model, PatchDataset, dice_and_entropy_loss
from tests.masks.pictures import labels, save

PLAIN = Scaling([0.0], [1.0])
FACTS = {"scaling": vars(PLAIN), "size": 32, "classes": ["rest", "cell"]}
SKLEARN = {"dice": metrics.f1_score, "iou": metrics.jaccard_score}
SKLEARN |= {"precision": metrics.precision_score, "recall": metrics.recall_score}


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("metric", SKLEARN)
def test_the_metrics_are_scikit_learns_over_the_foreground(metric, classes):
    true, found = np.random.default_rng(0).integers(min(classes, 4), size=(2, 40, 40), dtype="u1")
    true[:5], found[found == 3] = 255, 1  # class 3 is never found, and class 4 is nowhere
    options = {"labels": range(1, min(classes, 4)), "average": "macro", "zero_division": 0}
    expected = SKLEARN[metric](true[5:].ravel(), found[5:].ravel(), **options)
    assert foreground_metric(metric, classes).of(
        count_outcomes(found, true, classes)
    ) == pytest.approx(expected)


def test_the_loss_is_cross_entropy_and_dice_and_ignored_pixels_teach_nothing():
    logits = torch.randn(1, 2, 12, 12, generator=torch.manual_seed(0), requires_grad=True)
    true = (torch.rand(1, 12, 12) < 0.3).long()
    true[:, :3] = 255
    chance, known = logits.softmax(1)[0, 1, 3:], true[0, 3:]
    dice = (2 * (chance * known).sum() + SMOOTH) / (chance.sum() + known.sum() + SMOOTH)
    entropy = torch.nn.functional.cross_entropy(logits, true, ignore_index=255)
    (loss := dice_and_entropy_loss(logits, true)).backward()
    torch.testing.assert_close(loss, entropy + 1 - dice)
    assert not logits.grad[..., :3, :].any()


def test_the_threshold_is_the_best_by_scikit_learns_f1():
    rng = np.random.default_rng(0)
    true = (rng.random((60, 60)) < 0.1).astype(np.uint8)
    logits = rng.normal(3 * true + 1.0, 1)[None]
    model = Segmenter(
        lambda inputs: torch.tensor(np.concatenate([0 * inputs, inputs])), PLAIN, 1, 0
    )
    scores = [metrics.f1_score(true.ravel(), logits.ravel() >= level) for level in THRESHOLDS]
    best = model.choose_threshold([(logits, true)], 2)
    assert best == pytest.approx(expit(THRESHOLDS[np.argmax(scores)]), abs=1e-6)
    assert metrics.f1_score(true.ravel(), model.labels(logits, best).ravel()) == max(scores)


@pytest.mark.parametrize("depth", [1, 4, 5])
def test_tiles_leave_no_seam(depth):
    torch.manual_seed(0)
    network, pixels = ResidualUNet(1, 2, 2, depth).eval(), torch.randn(1, 1061, 531)
    tiled = network_segmenter(network, FACTS).foreground_logits(pixels.numpy())
    stitched = np.full(pixels.shape[1:], np.nan)
    with torch.no_grad():
        for tile, logits, _ in tiled:
            stitched[tile.core] = logits
        whole = network(pixels[None])[0].diff(dim=0)[0]
    np.testing.assert_allclose(stitched, whole, atol=2e-6)


@pytest.mark.parametrize("shape", [(1, 1), (20, 33), (32, 32), (49, 1025)])
def test_a_network_that_takes_only_patches_gives_what_one_pass_would(shape):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(1, 2, 17 if min(shape) >= 32 else 1, padding="same")
    # This would fail on any other size than that of a patch.
    network = torch.nn.Sequential(layer, torch.nn.Flatten(2), torch.nn.Unflatten(2, (32, 32)))
    pixels, stitched = torch.randn(1, *shape), np.full(shape, np.nan)
    with torch.no_grad():
        for tile, logits, _ in network_segmenter(network, FACTS).foreground_logits(pixels.numpy()):
            stitched[tile.core] = logits
        np.testing.assert_allclose(stitched, layer(pixels).diff(dim=0)[0], atol=1e-5)


@pytest.mark.parametrize(("flips", "turns", "ways"), [(1, 1, 8), (1, 0, 4), (0, 1, 4), (0, 0, 1)])
def test_a_mask_turns_with_its_picture_and_a_small_one_gets_an_ignored_rim(
    stage, flips, turns, ways
):
    save("in/a.npy", labels(0).astype(float))
    save("in/a_mask.png", labels(0))
    stage("masks.convert", source="in")
    changes = Model(flips=bool(flips), turns=bool(turns))
    patches = PatchDataset([[0, 0, 0]], 40, PLAIN, changes)
    drawn = [patches.sample(0, np.random.default_rng(seed)) for seed in range(60)]
    assert len({mask.tobytes() for _, mask in drawn}) == ways
    assert len({patch.max() for patch, _ in drawn}) == 60
    for (pixels,), true in drawn:
        assert (true == 255).sum() == 4 * 40
        np.testing.assert_array_equal((pixels > pixels.min())[true < 255], true[true < 255])

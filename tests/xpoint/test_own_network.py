"""A project's own nn.Module, which has none of the stock networks' attributes."""

import numpy as np
import pytest
import torch

import stagewise
from stagewise.nn.tiling import tiled
from stagewise.tasks.xpoint.augmentation import Noise
from tests.fields import turbulence, with_noise

TASK = """
import torch
from torch import nn

from stagewise.tasks.xpoint.task import XPoints


class Correction(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(6, 3, 3, padding=1)

    def forward(self, bands, conditions, error):
        error, change = error[:, None, None, None], self.layer(bands)
        return torch.cat([bands[:, :2] + error * change[:, :2], error.log() + change[:, 2:]], 1)


class Mine(XPoints):
    def build_model(self):
        if self.settings.target == "field":
            return Correction()
        return nn.Sequential(nn.Conv2d(3, 1, 3, padding=1), nn.Flatten(1, 2))


TASK = Mine
"""


@pytest.mark.slow
@pytest.mark.parametrize(("target", "weight"), [("field", "layer.weight"), ("heatmap", "0.weight")])
def test_it_trains_is_scored_and_predicts(project, target, weight, monkeypatch):
    monkeypatch.setattr("stagewise.tasks.xpoint.model.restoring.MOST_DRAWS", 2)  # to save time
    (project.root / "stages/xpoint/task.py").write_text(TASK)
    settings = {"model.target": target, "train.max_steps": 3, "train.optimizer": "adamw"}
    for key, value in (settings | {"runtime.workers": 0, "evaluate.rival": False}).items():
        project.set(key, value)
    project.run_here("train")
    project.run_here("evaluate")
    assert project.json("metrics/eval.json")["loss"] > 0

    model = stagewise.load(project.root / "models/model.pt", project=project.root)
    assert list(model.module.state_dict()) == [weight, weight.replace("weight", "bias")]
    noisy = with_noise(turbulence(80), Noise(), 0.1)
    assert len(model.predict(*noisy, threshold=0)) > 0


def test_its_tiles_have_no_seams_though_it_pools():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.AvgPool2d(4),
        torch.nn.Conv2d(3, 1, 9, padding=4),
        torch.nn.Upsample(scale_factor=4),
        torch.nn.Flatten(1, 2),
    ).requires_grad_(False)
    inputs = np.random.default_rng(0).standard_normal((3, 300, 200), dtype="f4")
    logits = tiled(model, inputs, (False, False), tile=50)
    np.testing.assert_allclose(logits, model(torch.from_numpy(inputs)[None])[0], atol=1e-5)

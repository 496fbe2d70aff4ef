"""The trainer, on a toy task whose answer is known."""

import numpy as np
import pytest
import torch
from torch import nn

from stages.console import UserError
from stages.engine.fit import fit
from stages.engine.model_file import weights_sha256
from stages.engine.options import Train
from stages.engine.runtime import Runtime
from stages.engine.sampling import loader

SLOPES = np.array([2.0, -1.0], dtype=np.float32)


class Line:
    def __init__(self, count, slopes):
        self.count, self.slopes = count, slopes

    def __len__(self):
        return self.count

    def sample(self, index, rng):
        x = rng.standard_normal(2, dtype=np.float32)
        return x, x @ self.slopes, index


class Toy:
    def __init__(self, valid_slopes=SLOPES, dropout=0.0, scale=1.0):
        self.valid_slopes, self.dropout, self.scale = valid_slopes, dropout, scale
        self.dtypes, self.weights = set(), []

    def dataset(self, split):
        return Line(50, SLOPES) if split == "train" else Line(21, self.valid_slopes)

    def collate(self, samples):
        return [torch.tensor(np.array(column)) for column in zip(*samples, strict=True)]

    def build_model(self):
        line = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(line.weight)
        return nn.Sequential(nn.Dropout(self.dropout), line)

    def loss(self, model, batch):
        x, y, _ = batch
        predicted = model(x)[:, 0]
        self.dtypes.add(predicted.dtype)
        if model.training:
            self.weights.append(slopes(model))
        return self.scale * (predicted.float() - y).square().sum(), len(y)


def slopes(model):
    return model[1].weight.detach().cpu().numpy()[0].copy()


def train(task, dtype="float32", seed=0, workers=0, accelerator="cpu", **options):
    options = Train(**{"batch_size": 8, "lr": 0.1, "max_epochs": 20, **options})
    return fit(task, options, dtype, Runtime(accelerator=accelerator, workers=workers), seed)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_it_learns_the_line_in_the_dtype_asked_for(dtype, accelerator):
    task = Toy()
    fitted = train(task, dtype, accelerator=accelerator)
    np.testing.assert_allclose(slopes(fitted.model), SLOPES, atol=0.05)
    assert task.dtypes == {getattr(torch, dtype)}


def test_float16_has_a_scaler_that_skips_overflows_and_saves_tiny_gradients():
    large = Toy(scale=100)
    train(large, "float16")
    assert not large.weights[2].any()
    assert np.isfinite(large.weights).all()
    assert slopes(train(Toy(scale=1e-8), "float16").model)[0] > 1


def test_the_weights_depend_on_the_seed_and_not_on_the_workers():
    first, with_workers, reseeded = (
        weights_sha256(train(Toy(dropout=0.2), max_epochs=3, **options).model)
        for options in ({}, {"workers": 2}, {"seed": 1})
    )
    assert first == with_workers != reseeded


def test_an_epoch_has_every_sample_once_augmented_whatever_the_batch_size():
    def epoch(number, batch_size):
        batches = loader(Line(50, SLOPES), Toy().collate, batch_size, seed=3, workers=0)
        batches.sampler.set_epoch(number)
        x, _, order = map(torch.cat, zip(*batches, strict=True))
        return order.tolist(), x[order.argsort()].tolist()

    assert sorted(epoch(0, 8)[0]) == list(range(50))
    assert epoch(1, 8) == epoch(1, 7)
    assert all(a != b for a, b in zip(epoch(0, 8), epoch(1, 8), strict=True))


def test_valid_loss_is_a_mean_over_samples_not_over_batches():
    fitted = train(Toy(), max_steps=3)
    x, y, _ = next(iter(loader(Line(21, SLOPES), Toy().collate, 21, seed=None, workers=0)))
    expected = np.mean((x.numpy() @ slopes(fitted.model) - y.numpy()) ** 2)
    assert [(e.step, e.valid_loss) for e in fitted.history] == [(3, pytest.approx(expected))]


@pytest.mark.parametrize("load_best", [True, False])
def test_it_stops_early_and_keeps_the_best_weights(load_best):
    # Validation wants smaller slopes, so it improves and then gets worse.
    task = Toy(valid_slopes=SLOPES / 3)
    fitted = train(task, lr=0.03, warmup=0, early_stopping_patience=2, load_best=load_best)
    best = min(fitted.history, key=lambda epoch: epoch.valid_loss)
    assert len(fitted.history) == best.epoch + 2 < 20
    assert np.array_equal(slopes(fitted.model), task.weights[best.step]) == load_best


def test_early_stopping_can_be_off_or_demanding():
    assert len(train(Toy(valid_slopes=-SLOPES), early_stopping=None).history) == 20
    assert len(train(Toy(), early_stopping_min_delta=99, early_stopping_patience=1).history) == 2


@pytest.mark.parametrize("schedule", ["cosine", "constant"])
def test_the_rate_warms_up_and_follows_its_schedule(schedule):
    history = train(
        Toy(), batch_size=50, warmup=0.2, schedule=schedule, early_stopping=None
    ).history
    falling = (1 + np.cos(np.linspace(0, np.pi, 17)[:-1])) / 2
    shares = [0.2, 0.4, 0.6, 0.8, *(falling if schedule == "cosine" else np.ones(16))]
    np.testing.assert_allclose([epoch.lr for epoch in history], 0.1 * np.array(shares))


def test_weight_decay_shrinks_the_weights():
    assert slopes(train(Toy(), weight_decay=2, load_best=False).model)[0] < 0.6


def test_clipping_bounds_the_gradient():
    # Adam ignores a gradient's size until it falls below Adam's epsilon.
    assert abs(slopes(train(Toy(), gradient_clip_val=1e-12).model)).max() < 0.01


def test_a_run_that_only_diverges_is_an_error():
    with pytest.raises(UserError, match=r"diverged.*lower train\.lr"):
        train(Toy(scale=np.nan))

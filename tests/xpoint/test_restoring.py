"""`model.target: field`, with the tiny project's model."""

import contextlib

import numpy as np
import pytest
from scipy.special import expit
from torch.utils.data import default_collate

from stagewise.tasks.xpoint.augmentation import PARTICLE_IN_CELL, Noise
from stagewise.tasks.xpoint.field.frame import Grid, divergence
from stagewise.tasks.xpoint.field.paths import PATCHES
from stagewise.tasks.xpoint.field.spectrum import RINGS, Solenoidal
from stagewise.tasks.xpoint.labels.denoising import NoiseFloor
from stagewise.tasks.xpoint.model.method import Model
from stagewise.tasks.xpoint.model.restorer import network_inputs
from stagewise.tasks.xpoint.model.restoring import fit_weights, probability
from stagewise.tasks.xpoint.model.samples import FieldSamples, Recipe, Smoothing
from stagewise.tasks.xpoint.patches import PatchStore
from tests.fields import f1_between, only_frame, turbulence, with_noise
from tests.projects import stagewise, table


@pytest.fixture
def run(tiny, tmp_path):
    """Runs `predict` or `find` on a field, and gives its rows."""

    def run(command, field, *flags, **axes):
        np.savez(tmp_path / "a.npz", bx=field[0], by=field[1], **axes)
        model = [tiny.root / "models/model.pt"] * (command == "predict")
        return table(stagewise(command, *model, "a.npz", *flags, cwd=tmp_path).stdout)

    return run


@pytest.mark.parametrize("flags", [[], ["--min-depth", 0.01]])
def test_a_clean_frame_gives_the_finders_own_points(run, flags):
    predicted = run("predict", turbulence(), "--kinds", "XO", *flags)
    assert list(predicted[0])[10:] == ["score", "depth"][: 1 + bool(flags)]
    assert {row.pop("score") for row in predicted} == {"1"}
    assert predicted == run("find", turbulence(), *flags)


@pytest.mark.parametrize("size", [96, 192, 768])
@pytest.mark.parametrize("noise", [Noise(), PARTICLE_IN_CELL], ids=["white", "particle-in-cell"])
def test_noisy_points_are_found_at_any_resolution(run, size, noise):
    clean = turbulence(size)
    found, true = run("predict", with_noise(clean, noise, 0.1)), run("find", clean)
    assert {row["kind"] for row in found} == {"X"}
    assert f1_between(found, true, size, radius=size / 40) > 0.8


def test_walls_oblong_cells_and_units_are_allowed_for(run):
    clean, axis = turbulence(384)[:, :300, :300:2] * np.float32(1e-9), np.arange(300.0)
    axes = {"x": axis, "y": axis[::2]}
    found = run("predict", with_noise(clean, Noise(), 0.1), **axes)
    assert f1_between(found, run("find", clean, **axes), np.inf, radius=5) > 0.8


def test_the_stored_frame_is_the_restored_one_that_the_points_come_from(run, tmp_path):
    clean = turbulence()
    noisy = with_noise(clean, Noise(), 0.15)
    rows = run("predict", noisy, "--out", "restored.h5", "--kinds", "XO", "--threshold", 0)
    frame = only_frame(tmp_path / "restored.h5")
    assert np.std([frame.bx, frame.by] - clean) < np.std(noisy - clean) / 3
    again = table(stagewise("find", tmp_path / "restored.h5").stdout)
    assert [{name: row[name] for name in again[0]} for row in rows] == again


def test_a_higher_threshold_drops_the_less_likely_points(tiny, run):
    noisy = with_noise(turbulence(), PARTICLE_IN_CELL, 0.3)
    every, metrics = run("predict", noisy, "--threshold", 0), tiny.json("metrics/eval.json")
    for least, flags in [(metrics["threshold"], []), (0.8, ["--threshold", 0.8])]:
        kept = run("predict", noisy, *flags)
        assert kept == [row for row in every if float(row["score"]) >= least]
    assert 0 < len(kept) < len(every)


def test_zoom_is_accepted_and_changes_nothing(run):
    noisy = with_noise(turbulence(), Noise(), 0.15)
    assert run("predict", noisy, "--zoom", 0.5) == run("predict", noisy)


@pytest.mark.parametrize("shape", [(4, 5), (17, 300)])
@pytest.mark.parametrize("strength", [0, 1])
def test_a_tiny_frame_of_nothing_or_of_noise_has_only_finite_points(run, shape, strength):
    rows = run("predict", strength * np.random.default_rng(0).standard_normal((2, *shape)))
    assert all(0 <= float(row["score"]) <= 1 and np.isfinite(float(row["psi"])) for row in rows)
    assert strength or not rows


def test_fitted_scores_are_the_probabilities_that_the_points_were_drawn_with():
    rng = np.random.default_rng(0)
    evidences = rng.normal(0, 2, (20_000, 3))
    chances = expit(0.5 + 2 * evidences[:, 0]) * expit(2 + evidences[:, 1])
    weights = fit_weights(evidences, rng.random(len(chances)) < chances)
    assert np.abs(probability(weights, evidences) - chances).mean() < 0.01


def test_particle_noise_has_no_divergence_and_falls_as_the_square_of_k():
    grid = Grid((512, 512), periodic=(True, True))
    noise = PARTICLE_IN_CELL.draw(grid, np.random.default_rng(0))
    assert np.mean(noise**2) == pytest.approx(1, rel=0.05)
    assert divergence(*noise, grid).std() < 1e-4
    k = np.hypot(*np.meshgrid(*[2 * np.pi * np.fft.fftfreq(512)] * 2))
    power = (np.abs(np.fft.fft2(noise)) ** 2).sum(axis=0)
    near, far = (power[np.abs(k - ring) < 0.05].mean() for ring in (1.4, 2.8))
    assert near / far == pytest.approx(4, rel=0.15)


def finished(samples, indices):
    batch = default_collate([samples.sample(n, np.random.default_rng(n)) for n in indices])
    return list(zip(*(part.numpy() for part in batch.finish_batch()), strict=True))


@pytest.fixture
def with_recipe(tiny, monkeypatch):
    """Makes whole samples, with one kind of noise and cells as wide as the frame's."""
    monkeypatch.setattr("stagewise.tasks.xpoint.model.samples.RIM", 1000)
    monkeypatch.setattr("stagewise.tasks.xpoint.model.samples.CROWDED", 0)
    floor = NoiseFloor(np.full(len(RINGS), 0.01), 0.1, np.array([0.9, 1.2, 1.6]))

    def make(noise):
        with contextlib.chdir(tiny.root):
            samples = FieldSamples(PatchStore(PATCHES, "train"), Model(symmetries=False))
            samples._recipe = lambda *_: Recipe(Smoothing(None, 2), noise, 0.1, floor)
            return finished(samples, range(200)), floor

    return make


def test_a_batch_is_filtered_as_predict_filters_a_frame(with_recipe):
    drawn, floor = with_recipe(Noise())
    for bands, conditions, error, _ in drawn[:3]:
        noisy = Solenoidal(bands[:2] + bands[4:], 1, Grid(bands.shape[1:]), (1, 1))
        expected = network_inputs(noisy, floor)
        np.testing.assert_allclose(bands, expected.bands, atol=1e-4)
        np.testing.assert_allclose([*conditions, error], [*expected.conditions, expected.error])


@pytest.mark.parametrize("noise", [PARTICLE_IN_CELL, Noise(blur=1, divergence=0)])
def test_a_batch_gets_the_noise_that_whole_frames_get(with_recipe, noise):
    added = np.array([bands[:2] + bands[4:] - clean for bands, *_, clean in with_recipe(noise)[0]])
    grid, rng = Grid(added.shape[2:], periodic=(True, True)), np.random.default_rng(0)
    expected = np.array([0.1 * noise.draw(grid, rng) for _ in added])
    for order in range(3):
        spreads = [np.diff(fields, order).std() for fields in (added, expected)]
        assert spreads[0] == pytest.approx(spreads[1], rel=0.03)


@pytest.mark.parametrize("crowded", [0, 1])
def test_the_noise_of_a_sample_cannot_be_told_by_its_divergence(with_recipe, monkeypatch, crowded):
    monkeypatch.setattr("stagewise.tasks.xpoint.model.samples.CROWDED", crowded)
    drawn, _ = with_recipe(PARTICLE_IN_CELL)
    added = [bands[:2] + bands[4:] - clean for bands, *_, clean in drawn]
    along_x, along_y = np.fft.fft2(added).swapaxes(0, 1)[..., 1:12, 1:12]
    kx, ky = np.mgrid[1:12, 1:12]
    div, curl = kx * along_x + ky * along_y, kx * along_y - ky * along_x
    assert div.std() < 1e-3 * curl.std()


def test_a_sample_does_not_depend_on_its_batch_or_on_those_before_it(tiny):
    with contextlib.chdir(tiny.root):
        one, other = (FieldSamples(PatchStore(PATCHES, "train"), Model()) for _ in range(2))
        for part, alone in zip(finished(one, range(30))[-1], finished(other, [29])[0], strict=True):
            np.testing.assert_allclose(part, alone, atol=1e-5)


def test_a_sample_is_a_noisy_field_with_its_own_clean_one(tiny):
    with contextlib.chdir(tiny.root):
        samples = FieldSamples(PatchStore(PATCHES, "train"), Model(noise=0.1))
        drawn = finished(samples, range(40))
    errors = [np.std(bands[:2] + bands[4:] - clean) for bands, *_, clean in drawn]
    assert 0.001 < min(errors) < max(errors) / 4 < 0.04
    grid = Grid(drawn[0][-1].shape[1:])
    spreads = [
        [divergence(bx, sign * by, grid).std() for sign in (1, -1)] for *_, (bx, by) in drawn
    ]
    # A flip that forgot a sign would give B divergence.
    assert np.quantile(np.divide(*np.transpose(spreads)), 0.8) < 0.3


@pytest.mark.slow
def test_labels_that_are_not_the_nulls_get_a_warning(project, monkeypatch):
    monkeypatch.setattr("stagewise.tasks.xpoint.model.restoring.MOST_DRAWS", 2)  # to save time
    rows = table((project.root / "data/labels/points.csv").read_text())
    lines = (f"{row['file']},{row['i']},{row['j']}\n" for row in rows if row["kind"] == "O")
    (project.root / "data/points/mine.csv").write_text("file,i,j\n" + "".join(lines))
    project.set("train.max_steps", 5)
    project.run_here("xpoint.label")
    project.run_here("xpoint.patchify")
    assert "set model.target: heatmap" in project.run_here("train").stderr
    assert "set model.target: heatmap" not in project.first_run.stderr

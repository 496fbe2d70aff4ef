from pathlib import Path

import numpy as np
import pytest

from stagewise import find
from stagewise.core.console import UserError
from stagewise.tasks.xpoint.augmentation import PARTICLE_IN_CELL, Noise
from stagewise.tasks.xpoint.field.frame import Grid, divergence
from stagewise.tasks.xpoint.field.paths import LABELS
from stagewise.tasks.xpoint.field.points import read_labels
from stagewise.tasks.xpoint.field.spectrum import resampled, resized
from stagewise.tasks.xpoint.labels.denoising import Denoiser, denoised
from stagewise.tasks.xpoint.simulate import Solver, sheets
from tests.fields import (
    box,
    f1_between,
    f1_on_real_noise,
    frame_of,
    mesh,
    only_frame,
    tracked,
    turbulence,
    with_noise,
)
from tests.projects import refusal, stagewise, table

NOISES = {"white": Noise(), "correlated": Noise(blur=1), "particle-in-cell": PARTICLE_IN_CELL}
GRID = box(192, 192)


def error(frame, field):
    return np.sqrt(np.mean((np.stack([frame.bx, frame.by]) - field) ** 2))


def domains():
    field, cell = turbulence(), GRID.spacing
    return {
        "periodic": (field, GRID),
        "walls": (field[:, :150, :120], Grid((150, 120), spacing=cell)),
        "one wall": (field[:, :, :120], Grid((192, 120), spacing=cell, periodic=(True, False))),
        "mean field": (field + np.float32([1, 0.5])[:, None, None], GRID),
        "oblong cells": (turbulence(384)[:, :, ::3], box(384, 128)),
        "tiny units": (field * np.float32(1e-12), GRID),
    }


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("domain", domains())
def test_auto_is_about_as_good_as_the_best_width(domain, noise):
    field, grid = domains()[domain]
    noisy = frame_of(with_noise(field, NOISES[noise], 0.15), grid)
    best = min(error(denoised(noisy, width), field) for width in np.geomspace(2, 16, 13))
    assert error(denoised(noisy, "auto"), field) < min(1.1 * best, 0.8 * error(noisy, field))


@pytest.mark.parametrize("domain", domains())
def test_auto_leaves_a_clean_frame_as_it_is(domain):
    frame = frame_of(*domains()[domain])
    assert denoised(frame, "auto") is frame


@pytest.mark.parametrize(("size", "wavenumber"), [(32, 3), (64, 6)])
def test_a_coarse_random_field_is_not_taken_for_noise(size, wavenumber):
    solver = Solver(size, 0)
    for seed in range(30):
        field = solver.vectors(solver.turbulence(np.random.default_rng(seed), wavenumber))[0]
        frame = frame_of(field, box(size, size))
        assert denoised(frame, "auto") is frame


@pytest.mark.parametrize("seed", range(8))
def test_plasmoids_on_a_coarse_sheet_are_not_taken_for_noise(seed):
    solver, grid = Solver(48, 0.03), box(80, 80)
    field = solver.vectors(solver.advance(sheets(solver, np.random.default_rng(seed)), 0.2), 80)[0]
    clean, noisy = (frame_of(with_noise(field, Noise(), it), grid) for it in (0, 0.15))
    assert denoised(clean, "auto") is clean
    assert error(denoised(noisy, "auto"), field) < error(noisy, field) / 3


@pytest.mark.parametrize("width", ["auto", 3])
@pytest.mark.parametrize("shape", [(4, 4), (5, 64)])
@pytest.mark.parametrize("strength", [0, 1])
def test_a_tiny_or_empty_frame_gives_a_finite_field(shape, strength, width):
    field = strength * np.random.default_rng(0).standard_normal((2, *shape))
    assert error(denoised(frame_of(field, Grid(shape)), width), field) <= 2 * strength


@pytest.mark.parametrize(("waves", "kept"), [(6, 1), (24, 0.5), (72, 0)])
def test_a_wave_of_twice_the_width_keeps_half_its_height(waves, kept):
    x, _ = mesh(GRID)
    field = np.stack([0 * x, np.sin(waves * x)])
    assert error(denoised(frame_of(field, GRID), 4), kept * field) < 0.001


@pytest.mark.parametrize("width", ["auto", 4])
def test_the_fields_own_divergence_stays_and_that_of_the_noise_goes(width):
    x, y = mesh(GRID)
    field = turbulence() + np.stack([0.3 * np.sin(3 * x), 0.3 * np.cos(2 * y)]).astype("f4")
    noisy = frame_of(with_noise(field, Noise(), 0.1), GRID)
    frame, own = denoised(noisy, width), divergence(*field, GRID)
    assert error(frame, field) < 0.03
    assert np.std(divergence(frame.bx, frame.by, GRID) - own) < 0.1 * own.std()


@pytest.mark.parametrize("periodic", [(True, True), (True, False), (False, True), (False, False)])
def test_a_resampled_wave_is_the_same_wave_at_the_new_places(periodic):
    def wave(grid):
        x, y = mesh(grid)
        return np.cos(np.pi * (x + 0.5) / 10) * np.cos(np.pi * (y + 0.5) / 5)

    grid = Grid((40, 30), periodic=periodic)
    for other in (resized(grid, shape) for shape in [(15, 24), (64, 45)]):
        np.testing.assert_allclose(resampled(wave(grid), grid, other), wave(other), atol=1e-9)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("share", [0.05, 0.3])
def test_each_kind_of_noise_is_measured(noise, share):
    frame = frame_of(with_noise(turbulence(), NOISES[noise], share), GRID)
    assert Denoiser(frame).floor.share == pytest.approx(share, rel=0.25)


@pytest.mark.parametrize("periodic", [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("share", [0.005, 0.05, 0.15])
def test_auto_brings_a_field_of_a_few_modes_closer_to_the_truth(share, periodic):
    x, y = mesh(grid := Grid((72, 50), spacing=(2 * np.pi / 72, 2 * np.pi / 50), periodic=periodic))
    for seed in range(10):
        rng, field = np.random.default_rng(seed), np.zeros((2, *grid.shape))
        for kx, ky in rng.integers((1, -3), 4, (3, 2)):
            wave = rng.uniform(0.2, 1) * np.cos(kx * x + ky * y + rng.uniform(0, 7))
            field += np.array([ky * wave, -kx * wave]) / np.hypot(kx, ky)
        noisy = frame_of(with_noise(field, Noise(), share), grid)
        most = 0.2 if all(periodic) else 1
        assert error(denoised(noisy, "auto"), field) <= most * error(noisy, field)


@pytest.mark.parametrize("command", ["find", "predict"])
def test_a_weak_mode_beside_two_strong_ones_stays_in_psi_and_jz(tmp_path, command, request):
    """ψ = cos x + 0.5 cos 2y + 0.3 cos x cos 2y."""
    x, y = mesh(grid := Grid((72, 50), spacing=(2 * np.pi / 72, np.pi / 50)))
    x, y = x - 1, y - 0.7
    field = [-np.sin(2 * y) * (1 + 0.6 * np.cos(x)), np.sin(x) * (1 + 0.3 * np.cos(2 * y))]
    bx, by = with_noise(np.array(field), Noise(), 0.01)
    np.savez(tmp_path / "a.npz", bx=bx, by=by, x=grid.axis(0), y=grid.axis(1))
    flags = []
    if command == "predict":
        flags = [request.getfixturevalue("tiny").root / "models/model.pt", "--kinds=XO"]
    rows = table(stagewise(command, *flags, tmp_path / "a.npz").stdout)
    found = sorted((float(row["psi"]), float(row["jz"])) for row in rows)
    true = [(-1.2, -1.5), (-0.8, -0.5), (0.2, -2.5), (1.8, 4.5)]
    assert (np.abs(np.subtract(found, true)) < (0.02, 0.2)).all()


def test_noise_that_is_louder_in_one_direction_is_not_kept_as_strong_modes():
    x, _ = mesh(grid := Grid((68, 158), spacing=(0.3, 0.1)))
    field = np.stack([0 * x, np.tanh(x - 10)])
    frame = denoised(frame_of(with_noise(field, PARTICLE_IN_CELL, 0.15), grid), "auto")
    assert np.diff(frame.bx, 2, axis=1).std() < 0.002


def noisy_sheet(folder, noise, island=0.05):
    """Six frames with one X-point, at (1, 0), whose island's flux grows by 0.4 times `island`."""
    x, y = mesh(grid := Grid((128, 64), (0, -2), (2 * np.pi / 128, 4 / 63)))
    rng = np.random.default_rng(1)
    for time in range(6):
        wave = island * (1 + 0.2 * time) * np.exp(-(y**2))
        field = np.array([np.tanh(2 * y) - 2 * y * wave * np.cos(x - 1), wave * np.sin(x - 1)])
        bx, by = field + rng.normal(0, noise, field.shape)
        np.savez(folder / f"f{time}.npz", bx=bx, by=by, x=grid.axis(0), y=grid.axis(1), time=time)
    return folder


@pytest.mark.parametrize(("noise", "island"), [(0.05, 0.05), (5e-4, 1e-3)])
def test_a_noisy_sheet_has_one_site_with_its_rate_by_default(tmp_path, noise, island):
    run = noisy_sheet(tmp_path, noise, island)
    sites = [it for it in tracked(run) if it["kind"] == "X"]
    assert [it["track"] for it in sites] == [1] * 6
    np.testing.assert_allclose([it["x"] for it in sites], 1, atol=0.25)
    assert np.mean([it["rate"] for it in sites]) == pytest.approx(0.4 * island, rel=0.15)
    assert "6 O-points in 6 frames; took noise off 6 frames" in stagewise("find", run).stderr
    assert len(table(stagewise("find", run, "--denoise", 0).stdout)) > 30


def test_the_label_stage_denoises_by_default(stage, tmp_path):
    (tmp_path / "run").mkdir()
    stage("xpoint.convert", source=str(noisy_sheet(tmp_path / "run", 0.05)))
    stage("xpoint.label")
    assert [len(it) for it in read_labels(LABELS).values()] == [1] * 6


def test_a_masks_edge_is_not_taken_for_noise():
    x, y = mesh(grid := Grid((24, 31), (-2, -1.5), (4 / 23, 0.1)))
    field = (np.ma.array(it, mask=np.hypot(x, y) > 1.45) for it in (2 * y + 3 * y**2, 0.6 - 2 * x))
    points = find(*field, grid.axis(0), grid.axis(1))
    np.testing.assert_allclose(points[["x", "y"]], [(0.3, -2 / 3), (0.3, 0)], atol=0.006)


def test_find_and_label_denoise_alike_and_the_stored_frames_give_the_same_points(stage):
    for name, (bx, by) in {"a": with_noise(turbulence(), Noise(), 0.1), "b": turbulence()}.items():
        Path(name).mkdir()
        np.savez(f"{name}/f1.npz", bx=bx, by=by)
    flags = "--min-depth", 0.002
    found = table(stagewise("find", "a", *flags, "--out", "smooth.h5").stdout)
    assert f1_between(found, table(stagewise("find", "b").stdout), 192, 5) > 0.85
    assert f1_between(found, table(stagewise("find", "smooth.h5", *flags).stdout), 192, 0) == 1
    assert error(only_frame("smooth.h5"), turbulence()) < 0.03

    stage("xpoint.convert", source="a")
    stage("xpoint.label", min_depth=0.002)
    ours = [[float(it["i"]), float(it["j"])] for it in found if it["kind"] == "X"]
    np.testing.assert_allclose(read_labels(LABELS)["a", 1], ours, atol=1e-3)
    Path("own.csv").write_text("frame,i,j\n1,2,3")
    with pytest.raises(UserError, match="set the finder, but the points come from own"):
        stage("xpoint.label", denoise=2, points="own.csv")


@pytest.mark.parametrize(
    "flag", ["--denoise=soft", "--denoise=-1", "--denoise=nan", "--min-depth=2"]
)
def test_a_bad_value_is_refused(tmp_path, flag):
    assert f"{flag.split('=')[0]} cannot be" in refusal("find", tmp_path, flag)


@pytest.mark.parametrize(("run", "share"), [("ppc1", 32), ("ppc4", 17)])
def test_real_particle_noise_is_measured_and_taken_off(outside, run, share):
    folder = outside / "pic/turbulence" / run
    seen = Denoiser(only_frame(folder, frames="32")).floor.share
    assert 100 * seen == pytest.approx(share, rel=0.3)
    found = table(stagewise("find", folder).stdout)
    assert f1_on_real_noise(found, outside) > 0.94


def test_clean_gkeyll_frames_keep_every_raw_null(outside):
    raw = stagewise("find", outside / "gkeyll/turbulence", "--denoise=0")
    assert stagewise("find", outside / "gkeyll/turbulence").stdout == raw.stdout

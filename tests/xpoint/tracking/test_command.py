"""What `track` writes, and what it refuses."""

import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from stagewise.tasks.xpoint.augmentation import Noise
from stagewise.tasks.xpoint.field.frame import Grid, field_from_flux
from stagewise.tasks.xpoint.labels.finder import nulls_of
from stagewise.tasks.xpoint.plots import separatrices
from tests.fields import box, frame_of, islands, mesh, save_islands, save_run, tracked, with_noise
from tests.projects import call, refusal, stagewise


def growing(t, grid=None):
    return (1 + t) * islands(grid or box(), a=0.3 + t / 10)["psi"]


@pytest.fixture
def run(tmp_path):
    return save_run(tmp_path / "run", box(), range(4), growing)


def test_track_writes_a_table_a_plot_and_a_movie(run, tmp_path):
    flags = "--out", "a.csv", "--plot", "plots", "--movie", "a.gif", "--sample", "psi"
    said = stagewise("track", run, *flags, cwd=tmp_path).stderr
    assert "from t = 0 to 3 its mean rate is 2" in said
    assert "4 tracks in 4 frames, with 0 births and 0 mergers" in said
    assert (tmp_path / "a.csv").read_text().partition("\n")[0] == (
        "file,kind,x,y,i,j,frame,time,psi,jz,depth,track,partner,flux,rate,event,event_with,"
        "sampled_psi"
    )
    assert Image.open(tmp_path / "plots/rates.png").format == "PNG"
    with Image.open(tmp_path / "a.gif") as movie:
        first = np.array(movie.convert("RGB"))
        movie.seek(3)
        assert (movie.n_frames, np.array_equal(first, movie.convert("RGB"))) == (4, False)


@pytest.mark.skipif(not shutil.which("ffprobe"), reason="needs ffmpeg")
def test_an_mp4_has_every_frame_of_runs_of_any_shape(run, tmp_path):
    wide = Grid((48, 40), spacing=(1, 0.3))
    other = save_run(tmp_path / "other", wide, range(2), growing)
    stagewise("track", run, other, "--movie", tmp_path / "-a: b.mp4")
    counting = "-v error -count_frames -show_entries stream=nb_read_frames -of csv=p=0"
    assert call("ffprobe", *counting.split(), tmp_path / "-a: b.mp4").stdout.strip() == "6"


def test_runs_have_tracks_and_plots_of_their_own(tmp_path):
    for name in "ab":
        save_run(tmp_path / "runs" / name / "out", box(), range(2), growing)
    rows = tracked(tmp_path / "runs", "--plot", tmp_path / "plots")
    assert [row["track"] for row in rows] == [1, 2, 3, 4] * 2 + [5, 6, 7, 8] * 2
    assert sorted(path.name for path in tmp_path.glob("plots/*")) == [
        "a_out_rates.png",
        "b_out_rates.png",
    ]
    assert tracked(*sorted(tmp_path.glob("runs/*/out"))) == rows


def test_without_times_the_rate_is_per_frame_number(tmp_path):
    for number in (10, 20):
        np.savez(tmp_path / f"f{number}.npz", psi=growing(number / 10))
    assert "rates are per frame number" in stagewise("track", tmp_path, "--plot", tmp_path).stderr
    assert tracked(tmp_path)[0]["rate"] == pytest.approx(0.2, rel=1e-3)


def test_a_frame_that_a_restart_repeats_is_no_step(tmp_path):
    rows = tracked(save_run(tmp_path, box(), [0, 1, 1, 2], growing))
    np.testing.assert_allclose([row["rate"] for row in rows if row["kind"] == "X"], 2, rtol=1e-3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--movie a.avi", "use .gif or .mp4"),
        ("--movie a.mp4", "needs the program ffmpeg"),
        ("--out a.h5", "track writes CSV"),
        ("--out a.gif --movie a.gif", "is --movie too"),
        ("--threshold 0.5", "the finder has --min-depth"),
        ("--model a.pt --denoise 2", "a model takes the noise off"),
        ("--model a.pt", "a.pt: No such file"),
        ("--out a.csv --movie a.gif --plot p", "f_9.npz: time runs backwards after f_3.npz"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(run, tmp_path, monkeypatch, flags, cause):
    save_islands(run / "f_9.npz", time=1.5)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cause in refusal("track", run, *flags.split(), cwd=tmp_path)
    assert [*tmp_path.iterdir()] == [run]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_run(tmp_path):
    grid, peaks = box(200, 199), []
    run = save_run(tmp_path, grid, np.arange(60) / 10, lambda t: growing(t, grid))
    for last in (3, 14, 59):  # the first is for the imports
        tracemalloc.start()
        stagewise("track", run, "--frames", f"-{last}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 45 * 200 * 200 * 2  # which is half of one array for each frame


def test_a_model_tracks_through_noise(tiny, tmp_path):
    grid = box(80, 80)
    for t in range(6):
        clean = np.array(field_from_flux(growing(t, grid), grid), "f4")
        bx, by = np.roll(with_noise(np.roll(clean, 7 * t, 2), Noise(), 0.1), -7 * t, 2)
        np.savez(tmp_path / f"f{t}.npz", bx=bx, by=by, x=grid.axis(0), y=grid.axis(1), t=t)
    rows = tracked(tmp_path, "--model", tiny.root / "models/model.pt")
    assert len(tracked(tmp_path, "--denoise=0")) > len(rows) == 24
    assert {row["track"] for row in rows if row["score"] > 0.5} == {1, 2, 3, 4}
    assert np.mean([row["rate"] for row in rows if row["kind"] == "X"]) == pytest.approx(
        2, rel=0.05
    )


def test_a_heatmap_cannot_track(marking, run):
    model = marking.root / "models/model.pt"
    assert "model.target: field" in refusal("track", run, "--model", model)


def test_a_separatrix_goes_round_its_own_island_across_the_seam_and_no_other():
    grid = box(120, 100)
    x, y = mesh(grid)
    frame = frame_of(field_from_flux(np.cos(2 * y + 1) + 0.1 * np.cos(x - 1), grid), grid)
    point = min(nulls_of(frame)["X"], key=lambda place: place[1])  # its like lies π beyond
    x, y = grid.coordinates(np.concatenate([*separatrices(frame, point[None])])).T
    np.testing.assert_allclose(np.cos(2 * y + 1) + 0.1 * np.cos(x - 1), -0.9, atol=0.005)
    assert np.ptp(x) > 6.2
    assert np.ptp(y) == pytest.approx(np.arccos(0.8), abs=0.02)

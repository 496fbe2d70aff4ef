import numpy as np
import pytest

from stagewise.tasks.xpoint.field.frame import Grid, field_from_flux, periodic_name
from stagewise.tasks.xpoint.labels.finder import find_nulls
from tests.fields import box, mesh, only_frame, random_flux, read, save_islands

PSI = random_flux((96, 80), seed=0)
CROPS = {"xy": np.s_[:, :], "x": np.s_[:, :60], "y": np.s_[:70, :], "none": np.s_[:70, :60]}


@pytest.mark.parametrize("expected", CROPS)
@pytest.mark.parametrize("given", ["psi", "psi with a mean field", "b", "noisy b"])
def test_periodicity_is_detected_per_axis(tmp_path, expected, given):
    field = np.array(field_from_flux(PSI, Grid(PSI.shape, periodic=(True, True))))
    if given == "noisy b":
        field += 0.15 * field.std() * np.random.default_rng(0).standard_normal(field.shape)
    i, j = np.indices(PSI.shape)
    psi = PSI + (0.02 * i - 0.01 * j) * ("mean" in given)
    arrays = {"psi": psi} if "psi" in given else {"bx": field[0], "by": field[1]}
    np.savez(tmp_path / "a.npz", **{name: a[CROPS[expected]] for name, a in arrays.items()})
    assert periodic_name(only_frame(tmp_path / "a.npz").grid.periodic) == expected


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("gkeyll/gem", {}, "x"),
        ("gkeyll/native", {}, "xy"),
        ("gkeyll/dg", {"subcells": 8}, "xy"),
        ("tokamak", {"order": "xy"}, "none"),
        ("tokamak", {"order": "xy", "periodic": "y"}, "y"),
    ],
)
def test_real_boundaries(outside, name, options, expected):
    runs = read(outside / name, **options).values()
    assert {periodic_name(frame.grid.periodic) for run in runs for frame in run} == {expected}


@pytest.mark.parametrize("keys", [["psi"], ["bx", "by"]])
def test_a_repeated_last_row_is_left_out_so_its_nulls_count_once(tmp_path, keys):
    both_ends = Grid((49, 41), spacing=box().spacing)
    frame = only_frame(save_islands(tmp_path / "a.npz", both_ends, keys, a=0))
    assert (frame.grid.shape, frame.grid.periodic) == ((48, 40), (True, True))
    assert [len(points) for points in find_nulls(frame.bx, frame.by, frame.grid).values()] == [2, 2]


def test_cell_centres_that_mirror_about_the_seam_are_no_repeat(tmp_path):
    path = save_islands(tmp_path / "a.npz", keys=["psi"], a=-np.pi / 48)
    assert only_frame(path).grid == box()


def test_a_plain_first_frame_does_not_hide_a_runs_walls(tmp_path):
    x, y = mesh(box())
    for number in range(5):
        np.savez(tmp_path / f"f{number}.npz", bx=np.sin(y), by=number * x)
    (frames,) = read(tmp_path).values()
    assert {frame.grid.periodic for frame in frames} == {(False, True)}


@pytest.mark.parametrize(("sheets", "expected"), [(1, "x"), (2, "xy")])
def test_a_thin_sheet_on_the_seam_is_no_wall(tmp_path, sheets, expected):
    x, y = mesh(box())
    bx = np.tanh(8 * np.sin(y + 0.08)) if sheets == 2 else np.tanh(8 * (y - 3.06))
    np.savez(tmp_path / "a.npz", bx=bx, by=0.01 * np.sin(x))
    assert periodic_name(only_frame(tmp_path / "a.npz").grid.periodic) == expected

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.ndimage import map_coordinates

from stagewise.tasks.xpoint.field.frame import Grid, field_from_flux
from stagewise.tasks.xpoint.labels.finder import find_nulls
from tests.fields import box, f1_between, islands, mesh, random_flux
from tests.projects import stagewise, table

WALLED = Grid((9, 8))


def counts(bx, by, grid):
    return tuple(len(points) for points in find_nulls(bx, by, grid).values())


@pytest.mark.parametrize("place", [(3.3, 4.6), (3, 4.6), (3.3, 4), (3, 4), (0, 2.5), (8, 7)])
@pytest.mark.parametrize("angle", [0, 0.4, np.pi / 4])
@pytest.mark.parametrize("kind", "XO")
def test_a_null_counts_once_wherever_it_lies(place, angle, kind):
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    hessian = turn @ np.diag([1, -3 if kind == "X" else 3]) @ turn.T
    slope_x, slope_y = np.tensordot(
        hessian, np.subtract(mesh(WALLED), np.reshape(place, (2, 1, 1))), 1
    )
    nulls = find_nulls(slope_y, -slope_x, WALLED)
    np.testing.assert_allclose(nulls.pop(kind), [place], atol=1e-9)
    assert [len(others) for others in nulls.values()] == [0]


@pytest.mark.parametrize("shift", [0, -0.05])
def test_a_null_on_the_periodic_seam_counts_once(shift):
    field = islands(box(), shift, shift)
    found = box().coordinates(find_nulls(field["bx"], field["by"], box())["X"])
    expected = np.add([[0, np.pi], [np.pi, 0]], shift) % (2 * np.pi)
    np.testing.assert_allclose(sorted(found.tolist()), sorted(expected.tolist()), atol=1e-3)


def test_two_nulls_in_one_cell_are_both_found():
    x, y = mesh(WALLED)
    nulls = find_nulls((x - 3) * (y - 4) - 0.16, x + y - 8, WALLED)
    np.testing.assert_allclose([*nulls["X"], *nulls["O"]], [[3.8, 4.2], [3.2, 4.8]])


@given(st.integers(0, 10**6), st.integers(2, 20), st.sampled_from([1e-20, 1, 1e20]))
def test_periodic_field_has_as_many_x_points_as_o_points_and_b_vanishes_there(seed, modes, unit):
    field = np.array(field_from_flux(random_flux((48, 40), seed, modes), box()))
    nulls = find_nulls(*(field * unit), box())
    assert len(nulls["X"]) == len(nulls["O"]) >= 2
    for component in field:
        values = map_coordinates(component, nulls["X"].T, order=1, mode="grid-wrap")
        assert np.abs(values).max() < 1e-9


def test_lines_and_regions_of_zero_field_have_no_nulls():
    x, y = mesh(box())
    assert counts(0 * x, 0 * x, box()) == (0, 0)
    assert counts(np.sin(y), 0 * x, box()) == (0, 0)
    sheet = np.sin(x + 2 * y + 0.1)
    assert counts((2 * sheet).astype("f4"), (-sheet / 3).astype("f4"), box()) == (0, 0)
    bx, by = 2 + np.sin(x), 2 + np.cos(3 * y)
    bx[10:20, 10:20] = by[10:20, 10:20] = 0
    assert counts(bx, by, box()) == (0, 0)


def test_a_faint_tearing_mode_is_still_found():
    x, y = mesh(box())
    assert counts(np.sin(y - 0.1), 1e-9 * np.sin(x - 0.1), box()) == (2, 2)


def test_a_descending_axis_does_not_swap_the_kinds():
    grid = Grid((9, 8), origin=(4.2, -3.3), spacing=(-1, 1))
    x, y = mesh(grid)
    assert counts(y, x, grid) == (1, 0)


def found(path, *flags):
    return table(stagewise("find", path, *flags).stdout)


def places(rows, kind):
    return np.array([[float(row["x"]), float(row["y"])] for row in rows if row["kind"] == kind])


def assert_same_places(ours, known, within):
    assert len(ours) == len(known)
    assert np.abs(ours[:, None] - known).max(axis=2).min(axis=0).max() < within


def test_gkeyll_turbulence(outside):
    rows = found(outside / "gkeyll/turbulence")
    x_points, o_points = (Counter(r["frame"] for r in rows if r["kind"] == kind) for kind in "XO")
    assert x_points == o_points
    assert x_points.total() == 1122
    theirs = table((outside / "gkeyll/turbulence-points.csv").read_text())
    assert f1_between(rows, theirs, period=256, radius=1.5) >= 0.97


def test_gkeyll_run_folder(outside):
    x_points = Counter(r["frame"] for r in found(outside / "gkeyll/native") if r["kind"] == "X")
    assert list(x_points.items()) == list(zip("234567", [12, 12, 11, 12, 12, 16], strict=True))


@pytest.mark.parametrize(
    ("frame", "x_points", "o_points"),
    [(0, [(0, 0)], [(12.8, 0)]), (6, [(0, 0), (12.8, 0)], [(12.8, 0.55), (12.8, -0.55)])],
)
def test_gem_challenge(outside, frame, x_points, o_points):
    rows = found(outside / f"gkeyll/gem/gem-field_{frame}.gkyl")
    assert_same_places(places(rows, "X"), x_points, within=0.01)
    assert_same_places(places(rows, "O"), o_points, within=0.01)


@pytest.mark.parametrize(("order", "subcells"), [(1, 1), (1, 2), (2, 1), (2, 3)])
def test_modal_gkeyll(outside, order, subcells):
    rows = found(outside / f"gkeyll/dg/dg_p{order}-field_0.gkyl", "--subcells", subcells)
    known = [(3.259, 62.608), (28.859, 11.408), (54.459, 62.608), (80.059, 11.408)]
    assert_same_places(places(rows, "X"), known, within=0.02)


def test_tokamaks(outside):
    asdex, mast = (
        found(outside / f"tokamak/{name}.npz", "--order=xy") for name in ("asdex", "mast")
    )
    assert_same_places(places(asdex, "O"), [(1.658, 0.049)], within=0.001)
    assert_same_places(places(asdex, "X"), [(1.442, -0.924), (1.481, 1.162)], within=0.001)
    plasma = [row for row in mast if 0.5 < float(row["x"]) < 1.2]
    assert_same_places(places(plasma, "O"), [(0.945, 0)], within=0.001)
    assert_same_places(places(plasma, "X"), [(0.699, 1.101), (0.699, -1.101)], within=0.001)


@pytest.mark.parametrize("periodic", [(True, True), (False, True), (True, False)])
def test_no_null_is_lost_or_doubled_between_two_strips(monkeypatch, periodic):
    bx, by = np.random.default_rng(0).standard_normal((2, 21, 30))
    grid = Grid((21, 30), periodic=periodic)
    whole = find_nulls(bx, by, grid)
    monkeypatch.setattr("stagewise.tasks.xpoint.labels.finder.STRIP_CELLS", 100)
    for kind, points in find_nulls(bx, by, grid).items():
        assert len(points) > 50
        np.testing.assert_array_equal(points, whole[kind])

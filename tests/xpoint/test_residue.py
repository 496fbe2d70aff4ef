"""Rounding and a solver's errors are no field, but a weak field is one."""

import numpy as np
import pytest

import stagewise

X1, Y1 = np.linspace(-1, 1, 72), np.linspace(-1, 1, 80)
X, Y = np.meshgrid(X1, Y1, indexing="ij")


def field_of(psi, residue):
    field = np.array([np.gradient(psi, Y1, axis=1), -np.gradient(psi, X1, axis=0)])
    return field + np.random.default_rng(0).normal(0, residue * field.max(), field.shape)


def loop(residue, x=0.1, y=-0.05):
    return field_of(np.maximum(0.4 - np.hypot(X - x, Y - y), 0), residue)


def assert_points(found, kinds, places, error=0.01):
    assert "".join(found["kind"]) == kinds
    np.testing.assert_allclose(found[["x", "y"]], places, atol=error)


@pytest.mark.parametrize("residue", [0, 1e-12, 1e-7, 1e-4, 1e-3])
def test_a_loop_in_empty_space_is_one_o_point(residue):
    assert_points(stagewise.find(*loop(residue), X1, Y1), "O", [(0.1, -0.05)])


def test_the_raw_nulls_include_those_of_the_residue():
    assert len(stagewise.find(*loop(1e-9), X1, Y1, denoise=0)) > 1000


def test_a_model_finds_no_point_in_the_residue(tiny):
    found = stagewise.load(tiny.root / "models/model.pt").predict(*loop(1e-9), X1, Y1, kinds="XO")
    assert_points(found, "O", [(0.1, -0.05)])


def test_a_moving_loop_is_one_track():
    bx, by = np.stack([loop(1e-9, x) for x in (0, 0.05, 0.1)], axis=1)
    found = stagewise.track(bx, by, X1, Y1, time=[0, 1, 2])
    assert_points(found, "OOO", [(0, -0.05), (0.05, -0.05), (0.1, -0.05)])
    assert set(found["track"]) == {1}


def test_the_x_point_between_two_loops_stays():
    psi = sum(np.exp(-((X - at) ** 2 + Y**2) / 0.02) for at in (-0.25, 0.25))
    found = stagewise.find(*field_of(psi, 1e-7), X1, Y1)
    assert_points(found, "XOO", [(0, 0), (-0.25, 0), (0.25, 0)])


def test_a_null_stays_where_a_smooth_field_is_a_millionth_of_its_peak():
    peak = np.exp(-((X + 0.6) ** 2 + Y**2) / 0.01)
    found = stagewise.find(*field_of(peak + 1e-6 * (X - 0.5) * (Y - 0.2), 0), X1, Y1)
    assert_points(found.query("x > 0"), "X", [(0.5, 0.2)])


@pytest.mark.parametrize(("seed", "kinds"), [(0, ""), (1e-7, "XO")])
def test_a_sheet_has_nulls_only_if_it_is_seeded_above_rounding(seed, kinds):
    by = seed * np.sin(3 * X - 1.5) + np.random.default_rng(0).normal(0, 1e-10, X.shape)
    assert "".join(stagewise.find(np.tanh(5 * Y), by, X1, Y1)["kind"]) == kinds

from dataclasses import replace

import gudhi
import numpy as np
import pytest
from hypothesis import given, strategies as st

from stagewise.tasks.xpoint.field.frame import Grid, field_from_flux
from stagewise.tasks.xpoint.labels.depth import basin_pairs, depths
from stagewise.tasks.xpoint.labels.finder import find_nulls
from tests.fields import box, frame_of, hits, mesh, random_flux
from tests.projects import stagewise, table

HARRIS = {
    20: [(3, 32), (253, 96)],
    400: [(49, 32), (192, 32), (251, 32), (8, 96), (54, 96), (222, 96)],
    600: [(247, 32), (12, 96), (71, 96), (206, 96)],
}


def gudhis(heights, periodic):
    """How far each basin but the deepest fills, in rising order."""
    cells = gudhi.PeriodicCubicalComplex(
        top_dimensional_cells=heights, periodic_dimensions=list(periodic)
    )
    lives = [end - start for order, (start, end) in cells.persistence() if order == 0]
    return np.sort(lives)[:-1]


def measured(psi, grid):
    """By kind, rows of i, j, depth and flux."""
    frame = replace(frame_of(field_from_flux(psi, grid), grid), psi=psi.astype("f4"))
    points = find_nulls(frame.bx, frame.by, grid)
    return {kind: np.hstack([points[kind], it]) for kind, it in depths(frame, points).items()}


@given(
    st.tuples(st.integers(4, 30), st.integers(4, 30)),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from([3, 1000]),  # with few levels there are plateaus and ties
    st.integers(0, 10**6),
)
def test_basins_fill_as_far_as_gudhi_says(shape, periodic, levels, seed):
    heights = np.random.default_rng(seed).integers(levels, size=shape).astype(float)
    pairs = basin_pairs(heights, periodic, np.zeros(2))
    ours = np.sort(pairs.heights[~pairs.lasting & (pairs.heights > 0)])
    np.testing.assert_allclose(ours, gudhis(heights, periodic), rtol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_in_a_periodic_box_points_have_gudhis_depths_and_two_of_each_kind_last(seed):
    grid = box(160, 120)
    psi = random_flux(grid.shape, seed)
    lives = np.concatenate([gudhis(sign * psi, grid.periodic) for sign in (1, -1)]) / np.ptp(psi)
    for rows in measured(psi, grid).values():
        ours = np.sort(rows[rows[:, 2] > 0.002, 2])
        np.testing.assert_allclose(ours, [*np.sort(lives[lives > 0.002]), 1, 1], atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_with_a_mean_field_depths_are_gudhis_for_a_period_among_many(seed):
    grid = box(96, 80)
    wave = random_flux(grid.shape, seed)
    psi = wave / wave.std() + 0.8 * mesh(grid)[0]
    ours = measured(psi, grid)["O"]
    unrolled = np.concatenate([psi + 0.8 * 2 * np.pi * turn for turn in range(5)])
    lives = np.concatenate([gudhis(sign * unrolled, (False, True)) for sign in (1, -1)])
    deep = ours[ours[:, 3] > 0.02, 3]
    assert len(deep) > 4
    assert (np.isclose(deep[:, None], lives, atol=1e-4).sum(axis=1) >= 3).all()
    repeated = np.isclose(lives[:, None], lives, atol=1e-4).sum(axis=1) >= 3
    assert np.isclose(lives[repeated & (lives > 0.02), None], deep, atol=1e-4).any(axis=1).all()


@pytest.mark.parametrize("count", [2, 3, 4])
def test_in_a_lattice_every_x_point_is_deep_although_all_have_one_height(count):
    grid = box(128, 96)
    for a, b in np.random.default_rng(count).uniform(0, 1, (6, 2)):
        x, y = mesh(grid)
        found = measured(np.cos(count * (x - a)) + np.cos(count * (y - b)), grid)["X"]
        np.testing.assert_allclose(found[:, 3], [2] * 2 * count**2, atol=0.03)


def test_between_walls_a_plasmoid_has_the_flux_of_its_island():
    grid = Grid((200, 101), (0.0, -3.0), (2 * np.pi / 200, 0.06), (True, False))
    x, y = mesh(grid)
    ripple = 0.2 * np.cos(x + 0.3) + 0.1 * np.cos(2 * x)
    psi = np.log(np.cosh(y)) + ripple * np.exp(-(y**2) / 4)
    along = ripple[:, 0]
    turning = np.sort(along[(along - np.roll(along, 1)) * (along - np.roll(along, -1)) > 0])
    _, low, high, highest = turning
    found = measured(psi, grid)
    fluxes = np.array([high - low, psi[:, 0].max() - highest])  # the main one ends at a wall
    np.testing.assert_allclose(np.sort(found["X"][:, 3]), fluxes, atol=1e-4)
    np.testing.assert_allclose(np.sort(found["X"][:, 2]), fluxes / np.ptp(psi), atol=1e-4)


def test_an_island_that_meets_a_wall_ends_there():
    grid = Grid((81, 61), (-2.0, -1.0), (0.05, 0.05))
    x, y = mesh(grid)
    psi = (x - 0.01) ** 2 - (y - 0.01) ** 2
    ((*_, depth, flux),) = measured(psi, grid)["X"]
    assert flux == pytest.approx(1.01**2, abs=0.01)  # the way down to the nearer wall
    assert depth == pytest.approx(flux / np.ptp(psi), rel=1e-4)


def test_min_depth_adds_a_last_column_and_ranks_and_zero_keeps_every_point(tmp_path):
    grid = box(96, 80)
    np.savez(tmp_path / "a.npz", psi=random_flux(grid.shape, 1, modes=6))
    plain, every, deep = (
        table(stagewise("find", tmp_path / "a.npz", *flags).stdout)
        for flags in ([], ["--min-depth", 0], ["--min-depth", 0.05])
    )
    assert list(every[0]) == [*plain[0], "depth"]
    assert sorted(list(it.values())[:-1] for it in every) == sorted([*it.values()] for it in plain)
    assert deep == [row for row in every if float(row["depth"]) >= 0.05] != every
    ranked = [float(row["depth"]) for row in every if row["kind"] == "X"]
    assert ranked == sorted(ranked, reverse=True)


def test_min_depth_leaves_the_known_sites_of_real_noisy_sheets(outside):
    done = stagewise("find", outside / "pic/harris", "--min-depth", 0.01, "--denoise", 0)
    for step, known in HARRIS.items():
        rows = [it for it in table(done.stdout) if (it["kind"], it["frame"]) == ("X", str(step))]
        found = [(float(it["i"]), float(it["j"])) for it in rows]
        assert len(found) == hits(found, known, np.array([256, 128]), 3) == len(known)

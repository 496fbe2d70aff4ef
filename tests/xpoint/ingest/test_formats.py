"""One field gives the same points, however it was saved."""

from itertools import product

import numpy as np
import pytest

from stagewise.tasks.xpoint.field.frame import Grid
from stagewise.tasks.xpoint.field.points import interpolated
from stagewise.tasks.xpoint.labels.finder import nulls_of
from tests.fields import only_frame
from tests.writers import WRITERS, Saved, Waves

PLANES = "xy", "xz", "yz"


def random_waves(rng):
    """On a grid that is as often square as not, where nothing but B tells the order."""
    nx, ny = rng.integers(64, 90, 2)
    shape = (nx, nx) if rng.random() < 0.5 else (nx, ny)
    grid = Grid(shape, tuple(rng.uniform(-3, 3, 2)), tuple(rng.uniform(0.1, 0.2, 2)))
    return Waves(rng.integers(1000), grid)


def assert_has_its_points(frame, waves):
    """Against the analytic field: two points of each kind, each where Newton's method ends."""
    assert (frame.grid.shape, frame.grid.periodic) == (waves.grid.shape, (True, True))
    for kind, points in nulls_of(frame).items():
        places = frame.grid.coordinates(points)
        exact, kinds = waves.nulls(places)
        assert [*kinds] == [kind] * 2
        np.testing.assert_allclose(places, exact, atol=0.1 * min(waves.grid.spacing))
        psi = waves.at(*places.T)[0]
        np.testing.assert_allclose(interpolated(frame.psi, points), psi, atol=0.03)
        np.testing.assert_allclose(interpolated(frame.samples["rho"], points), 2 + psi, atol=0.03)


@pytest.mark.parametrize("write", WRITERS, ids=lambda it: it.__name__)
def test_every_plane_order_and_staggering_gives_the_same_points(tmp_path, write):
    rng = np.random.default_rng(WRITERS.index(write))
    for n, (plane, swapped, staggered) in enumerate(product(PLANES, *[(False, True)] * 2)):
        saved = Saved(random_waves(rng), plane, swapped, staggered, ghosts=int(rng.integers(3)))
        (tmp_path / str(n)).mkdir()
        frame = only_frame(write(tmp_path / str(n), saved), sample="rho", ghosts=saved.ghosts)
        assert_has_its_points(frame, saved.waves)
        assert (frame.plane, frame.time) == (plane, pytest.approx(saved.time))


@pytest.mark.parametrize(("plane", "swapped"), [*product(PLANES, (False, True))])
def test_without_axes_the_divergence_decides_and_says_so(tmp_path, capsys, plane, swapped):
    saved = Saved(Waves(1, Grid((48, 40))), plane, swapped)
    fields = {name: it for name, it in saved.arrays.items() if np.ndim(it) == 2}
    np.savez(tmp_path / "a.npz", **fields)
    assert_has_its_points(frame := only_frame(tmp_path / "a.npz", sample="rho"), saved.waves)
    assert ("by the divergence of B" in frame.reading) == (saved.order != "xy")
    frame = only_frame(tmp_path / "a.npz", sample="rho", plane=plane, order=saved.order)
    assert_has_its_points(frame, saved.waves)
    assert not capsys.readouterr().err

"""Files that other codes wrote, against their known answers."""

import h5py
import numpy as np
import pytest

from tests.projects import refusal, stagewise, table

WARPX = [("X", -0.01688, 0.00030), ("O", 0.12084, 0.00143)]
ASDEX = [("X", 1.442, -0.924), ("X", 1.481, 1.162), ("O", 1.658, 0.049)]


def found(*arguments, columns="xy"):
    rows = table(stagewise("find", *arguments).stdout)
    return [it["kind"] for it in rows], np.array([[float(it[n]) for n in columns] for it in rows])


@pytest.mark.parametrize(
    ("name", "known", "error"),
    [
        ("pic/warpx/openpmd/openpmd_000600.h5", WARPX, 1e-5),
        ("cases/xz-plane.npz", WARPX, 1e-5),
        ("tokamak/asdex.geqdsk", ASDEX, 1e-3),
        ("tokamak/asdex.npz", ASDEX, 1e-3),
    ],
)
def test_a_file_gives_its_known_points(outside, name, known, error):
    kinds, places = found(outside / name)
    assert kinds == [it[0] for it in known]
    np.testing.assert_allclose(places, [it[1:] for it in known], atol=error)


@pytest.mark.parametrize(
    "name", ["scales-yx", "scales-rz", "packed", "blosc", "column-axes", "fill-value"]
)
def test_a_file_that_describes_itself_gives_its_points_and_their_flux(outside, name):
    square = ["--order=xy"] * (name in ("packed", "blosc", "fill-value"))
    kinds, values = found(outside / f"cases/{name}.h5", *square, columns=("x", "y", "psi"))
    assert kinds == ["X", "O"]
    np.testing.assert_allclose(values, [(1.3, -0.5, 0.12), (1.3, 0.1, 0)], atol=0.004)


@pytest.mark.parametrize("name", ["fortran-order.h5", "staggered.npz"])
def test_the_harris_sheets_are_the_same_from_fortran_and_from_a_yee_grid(outside, name):
    kinds, places = found(outside / "cases" / name, "--denoise=0", columns="ij")
    true_kinds, true = found(outside / "pic/harris/f_0600.npz", "--denoise=0", columns="ij")
    assert kinds == true_kinds == ["X"] * 13 + ["O"] * 13
    np.testing.assert_allclose(places, true, atol=1e-3)


def test_each_run_gets_a_line_on_how_it_was_read(outside):
    said = stagewise("find", outside / "pic/warpx/openpmd", "--min-depth", 0.01).stderr
    assert said.splitlines() == [
        "read openpmd: openPMD, B/x and B/z in the x–z plane, indexed [z, x]; our y is its z; "
        "192×96; periodic axes: x",
        "find: 2 X-points and 2 O-points in 2 frames; took noise off 1 frame",
    ]


def test_a_file_of_particles_is_refused_with_its_arrays(outside):
    assert "pos_data (12×6×2), material_ids (6)" in refusal(
        "find", outside / "cases/other-names.npz"
    )


def test_plutos_field_loop_is_one_o_point(outside):
    kinds, places = found(outside / "pluto/field_loop.0001.vtk")
    assert kinds == ["O"]
    np.testing.assert_allclose(places, 0, atol=0.02)


def test_plutos_blast_wave_converts_to_what_it_holds(outside, tmp_path):
    stagewise("convert", source := outside / "pluto/data.0001.flt.h5", tmp_path / "a.h5")
    with h5py.File(source) as theirs, h5py.File(tmp_path / "a.h5") as ours:
        run = ours["runs/000000"]
        for name, key in {"bx": "Bx1", "by": "Bx2"}.items():
            assert (run[name][0] == theirs[f"Timestep_1/vars/{key}"][()].T).all()
        np.testing.assert_allclose(run["x"], theirs["cell_coords/X"][0], atol=1e-7)
        np.testing.assert_allclose(run["y"], theirs["cell_coords/Y"][:, 0], atol=1e-7)
        assert (run["frame"][0], run["time"][0]) == (1, 0.02)

"""The layouts of particular codes and conventions, each against the field that was written."""

import io
import os
import signal
import subprocess
import sys
import time
from itertools import product

import h5py
import netCDF4
import numpy as np
import psutil
import pytest
from freeqdsk import geqdsk
from vtkmodules.vtkCommonCore import (
    vtkBitArray,
    vtkFloatArray,
    vtkIdTypeArray,
    vtkStringArray,
    vtkVariantArray,
)

from stagewise.core.console import UserError
from stagewise.tasks.xpoint.field.frame import Grid
from tests import writers
from tests.fields import mesh, only_frame, read
from tests.projects import Project, stagewise, table
from tests.writers import Saved, Waves

WAVES = Waves(5, Grid((48, 40), (1.0, -2.0), (0.1, 0.15)))
X, Y = mesh(WAVES.grid)
PSI, BX, BY = WAVES.at(X, Y)


def assert_is_waves(frame, error=1e-5):
    np.testing.assert_allclose([*mesh(frame.grid), frame.bx, frame.by], [X, Y, BX, BY], atol=error)


def athena(path, counts=(3, 2), ghosts=0, coordinates="cartesian", second=1):
    """Blocks in no order. `second` is the direction, 1 or 2, along which the field's y lies."""
    locations = np.random.default_rng(0).permutation([*product(*map(range, counts))])
    size, flat = np.array(X.shape) // counts, 3 - second
    starts = locations * size - ghosts
    faces = [
        WAVES.grid.origin[n]
        + WAVES.grid.spacing[n] * (starts[:, [n]] + np.arange(size[n] + 2 * ghosts + 1) - 0.5)
        for n in (0, 1)
    ]
    x, y = ((it[:, 1:] + it[:, :-1]) / 2 for it in faces)
    x, y = np.broadcast_arrays(x[:, None, :], y[:, :, None])
    psi, *field = WAVES.at(x, y)
    field = [it / x for it in field] if coordinates == "cylindrical" else field
    field.insert(flat, 1 + 0 * psi)
    with h5py.File(path, "w") as file:
        file.attrs.update(
            Coordinates=np.bytes_(coordinates),
            Time=1.5,
            RootGridSize=np.insert(X.shape, flat, 1),
            MeshBlockSize=np.insert(size + 2 * ghosts, flat, 1),
            DatasetNames=np.array([b"prim", b"B"]),
            NumVariables=[2, 3],
            VariableNames=np.array([b"rho", b"press", b"Bcc1", b"Bcc2", b"Bcc3"]),
        )
        file["prim"], file["B"] = (
            np.expand_dims(np.array(it, ">f4"), 4 - flat) for it in ([0 * psi, psi], field)
        )
        file["Levels"] = np.zeros(len(locations), ">i4")
        file["LogicalLocations"] = np.insert(locations, flat, 0, axis=1)
        faces.insert(flat, np.tile([-0.5, 0.5], (len(locations), 1)))
        file.update({f"x{n}f": it.astype(">f4") for n, it in enumerate(faces, 1)})
    return path


@pytest.mark.parametrize(
    ("layout", "plane"),
    [
        ({}, "xy"),
        ({"counts": (1, 1)}, "xy"),
        ({"counts": (2, 4), "ghosts": 2}, "xy"),
        ({"second": 2}, "xz"),
        ({"second": 2, "coordinates": "cylindrical"}, "rz"),
    ],
)
def test_athenas_equal_blocks_are_one_frame(tmp_path, layout, plane):
    frame = only_frame(athena(tmp_path / "a.out1.00007.athdf", **layout).parent, sample="press")
    assert_is_waves(frame)
    np.testing.assert_allclose(frame.samples["press"], PSI, atol=1e-5)
    assert (frame.number, frame.time, frame.plane) == (7, 1.5, plane)


@pytest.mark.parametrize(
    ("key", "cause"), [("Levels", "its mesh is refined"), ("LogicalLocations", "do not fill")]
)
def test_athenas_blocks_are_refused_unless_they_tile_the_frame(tmp_path, key, cause):
    with h5py.File(athena(tmp_path / "a.athdf"), "r+") as file:
        file[key][0] += 1
    with pytest.raises(UserError, match=cause):
        read(tmp_path)


def test_athenas_curved_mesh_is_refused(tmp_path):
    with pytest.raises(UserError, match="has spherical_polar coordinates"):
        read(athena(tmp_path / "a.athdf", coordinates="spherical_polar"))


def osiris(run, average="", folder="MS/FLD/{}", steps=(0, 10)):
    """On Yee's grid, between the corners of the box."""
    field = Saved(WAVES, swapped=True, staggered=True).b
    quantities = {"b1": field["x"], "b2": field["y"], "b3": field["z"], "e3": PSI.T, "psi": BX.T}
    for (name, values), step in product(quantities.items(), steps):
        path = run / folder.format(name + average) / f"{name}{average}-{step:06}.h5"
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            file.attrs.update(TIME=[step / 4], ITER=[step])
            file.update({name: values, "AXIS/AXIS1": [1, 5.8], "AXIS/AXIS2": [-2, 4]})
    return run


@pytest.mark.parametrize("layout", [{}, {"average": "-savg"}, {"folder": "."}])
def test_osiris_files_of_one_step_are_one_frame(tmp_path, layout):
    (frames,) = read(osiris(tmp_path, **layout), sample="e3").values()
    assert [(it.number, it.time) for it in frames] == [(0, 0), (10, 2.5)]
    assert_is_waves(frames[1], 0.02)
    np.testing.assert_allclose(frames[1].samples["e3"], PSI)
    named = stagewise("find", *tmp_path.rglob("b*.h5")).stdout
    assert [it["kind"] for it in table(named)] == [*"XXOO" * 2]


def test_a_missing_component_of_osiris_is_named(tmp_path):
    (osiris(tmp_path) / "MS/FLD/b2/b2-000010.h5").unlink()
    with pytest.raises(UserError, match=r"b2-000010\.h5 is not there"):
        read(tmp_path)


def test_dvc_sees_each_component_of_osiris(tmp_path):
    stagewise("init", tmp_path / "project", "--data", osiris(tmp_path / "run"))
    project = Project(tmp_path / "project")
    assert "2 frames of 1 run" in project.dvc("repro", "convert").stderr
    with h5py.File(tmp_path / "run/MS/FLD/b2/b2-000010.h5", "r+") as file:
        file["b2"][0, 0] = 0
    assert "convert" in project.stale()


@pytest.mark.parametrize(("binary", "version"), [*product((True, False), (42, 51))])
def test_vtks_texts_and_ids_leave_the_field_as_it_is(tmp_path, binary, version):
    def filled(kind, name, values):
        (array := kind()).SetName(name)
        for value in values:
            array.InsertNextValue(value)
        return array

    def annotate(whole, cells):
        texts = ["two words", "", "line\nbreak", "long " * 40, "longer " * 4000]
        whole.AddArray(filled(vtkStringArray, "info", texts))
        whole.AddArray(filled(vtkVariantArray, "mixed", [1, "a b"]))
        whole.AddArray(filled(vtkFloatArray, "empty", []))
        cells.SetGlobalIds(filled(vtkIdTypeArray, "global", range(X.size)))
        cells.SetPedigreeIds(filled(vtkStringArray, "origin", map(str, range(X.size))))
        cells.AddArray(filled(vtkBitArray, "flags", [1] * X.size))
        cells.AddArray(filled(vtkIdTypeArray, "ids", range(X.size)))

    path = writers.vtk(tmp_path, Saved(WAVES), binary=binary, version=version, annotate=annotate)
    assert_is_waves(frame := only_frame(path, sample="ids"))
    assert (frame.time, frame.samples["ids"][5, 1]) == (2.5, 53)


@pytest.mark.parametrize("shape", [(1025, 5), (5, 1025), (129, 65)])
def test_the_sizes_of_an_equilibrium_may_touch(tmp_path, shape):
    psi = np.random.default_rng(0).normal(size=shape)
    numbers = ["rcentr", "rmagx", "zmagx", "simagx", "sibdry", "bcentr", "cpasma", "rleft", "rdim"]
    values = dict.fromkeys([*numbers, "zdim"], 1.0) | {"zmid": -0.5, "nx": shape[0], "ny": shape[1]}
    profiles = dict.fromkeys(["fpol", "pres", "qpsi"], np.ones(shape[0]))
    geqdsk.write({**values, **profiles, "psi": psi}, text := io.StringIO())
    header = f"{'  EFITD    01/02/2003    #123456  1000':48}{3:4}{shape[0]:4}{shape[1]:4}\n"
    (tmp_path / "g123456.01000").write_text(header + text.getvalue().partition("\n")[2])
    np.testing.assert_allclose(only_frame(tmp_path).psi, psi, atol=1e-6)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize(
    ("dtype", "outside", "attributes"),
    [
        ("f4", 99, {"valid_range": np.array([PSI.min(), PSI.max()], "f4")}),
        ("f4", -99, {"valid_min": PSI.min()}),
        ("f8", 1e30, {"valid_max": 5.0}),
        ("i2", 30, {"scale_factor": 1e-3, "valid_range": np.array([-5000, 5000], "i2")}),
        ("i2", 30, {"scale_factor": 1e-3, "valid_range": [-5.0, 5.0]}),
    ],
)
def test_values_outside_the_valid_range_are_masked(tmp_path, kind, dtype, outside, attributes):
    stored = np.where(hole := np.hypot(X - 3, Y) < 0.5, outside, PSI)
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=kind) as file:
        for name, size in zip("xy", X.shape, strict=True):
            file.createDimension(name, size)
        (variable := file.createVariable("psi", dtype, ("x", "y"))).setncatts(attributes)
        variable[:] = stored
    frame = only_frame(tmp_path)
    assert frame.masked[hole].all()
    assert not frame.masked[np.hypot(X - 3, Y) > 0.7].any()
    np.testing.assert_allclose(frame.psi[~hole], PSI[~hole], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("send", "stop"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_a_signal_ends_the_wait_for_the_rest_of_an_adios_file(tmp_path, send, stop):
    writers.adios(tmp_path, Saved(WAVES))
    os.truncate(tmp_path / "run_7.bp/data.0", 100)
    command = [sys.executable, "-m", "stagewise", "find", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as find:
        while not psutil.Process(find.pid).children():
            assert find.poll() is None
            time.sleep(0.05)
        with pytest.raises(subprocess.TimeoutExpired):
            find.wait(2)
        send(find.pid, stop)
        _, said = find.communicate(timeout=15)
    assert find.returncode in (128 + stop, -stop)
    assert b"Traceback" not in said
    with pytest.raises(ProcessLookupError):  # no worker is left
        os.killpg(find.pid, 0)

"""What files say of themselves, what users say of them, and what happens where they disagree."""

import re
import sys
from itertools import product
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
from freeqdsk import geqdsk

from stagewise.core.console import Question, UserError
from stagewise.tasks.xpoint.convert import store_runs
from stagewise.tasks.xpoint.field.frame import Grid
from stagewise.tasks.xpoint.ingest.runs import open_runs
from stagewise.tasks.xpoint.labels.finder import nulls_of
from stagewise.tasks.xpoint.readers.options import Reading
from tests import writers
from tests.fields import box, islands, mesh, only_frame, read, save_islands
from tests.projects import refusal, stagewise, table
from tests.writers import Saved, Waves

WAVES = Waves(3, Grid((64, 56), (1.0, -2.0), (0.1, 0.15)))
X, Y = mesh(WAVES.grid)
PSI, BX, BY = WAVES.at(X, Y)
AXES = {"x": X[:, 0], "y": Y[0]}
POLOIDAL = {"BR": BX / X, "BZ": BY / X, "R": X[:, 0], "Z": Y[0]}


def assert_is_waves(frame, share=1):
    np.testing.assert_allclose(mesh(frame.grid), [X, Y], atol=1e-6)
    found = np.array([frame.psi, frame.bx, frame.by])
    np.testing.assert_allclose(found, share * np.array([PSI, BX, BY]), atol=0.02 * abs(share))


def saved(tmp_path, **arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    return tmp_path / "a.npz"


@pytest.mark.parametrize(
    ("arrays", "flags"),
    [
        ({"Az": PSI, **AXES}, {}),
        ({"A_y": -PSI, "Az": 0 * PSI, "x": X, "z": Y}, {}),
        ({"psi": PSI.T, "R": X.T, "Z": Y.T}, {}),
        (POLOIDAL, {}),
        ({"B": np.stack([BX, BY, 0 * BX], axis=-1), **AXES}, {}),
        ({"B": np.stack([BX, BY]), **AXES}, {}),
        ({"b1": BX, "b2": BY, "psi": 0 * PSI, "x1": X[:, 0], "x2": Y[0]}, {}),  # a cleaning scalar
        ({"bx": BX, "by": BY, "bz": 0.1, "T": X, "r": np.hypot(X, Y), **AXES}, {}),
        ({"B/x": BX, "B/y": BY, "E/x": BY, "E/y": BX, "grid/x": X[:, 0], "grid/y": Y[0]}, {}),
        ({"u": BX, "v": BY, "bx": BY, "by": BX, **AXES}, {"names": "u,v"}),
        ({"Bx": BX, "By": X, "Bz": BY, "x": X[:, 0], "z": Y[0]}, {"names": "bx=Bx, by=Bz"}),
        ({"Bx": BX, "By": X, "Bz": BY, **AXES}, {"plane": "xz"}),
        (
            {"a/flux": PSI.T, "p": X[:, 0], "q": Y[0]},
            {"names": {"psi": "FLUX", "x": "p", "y": "q"}},
        ),
        ({"Bx1": BX / X, "Bx2": BY / X, "Bx3": X, **AXES}, {"plane": "rz"}),
        ({"B": np.stack([BX.T, BY.T])[:, None, None], "x1v": [X[:, 0]], "x2v": [Y[0]]}, {}),
        ({"psi": np.pad(PSI, 3), **AXES}, {"ghosts": 3}),
        ({"psi": np.pad(PSI.T[None], 3), **AXES}, {"ghosts": 3}),
    ],
)
def test_arrays_are_known_by_the_usual_names_or_the_users(tmp_path, capsys, arrays, flags):
    assert_is_waves(only_frame(saved(tmp_path, **arrays), **flags))
    assert not capsys.readouterr().err


def test_the_current_of_an_x_z_plane_is_not_the_files_jz(tmp_path):
    frame = only_frame(saved(tmp_path, Bx=BX, Bz=BY, Jz=0 * X + 7, x=X[:, 0], z=Y[0]))
    np.testing.assert_allclose(frame.jz, only_frame(saved(tmp_path, psi=PSI, **AXES)).jz, atol=0.05)


def test_b_on_all_the_faces_or_the_upper_ones_is_staggered(tmp_path):
    x, y = (np.append(it, it[-1] + step) - step / 2 for it, step in ((X[:, 0], 0.1), (Y[0], 0.15)))
    bx = WAVES.at(*np.meshgrid(x, Y[0], indexing="ij"))[1]
    by = WAVES.at(*np.meshgrid(X[:, 0], y, indexing="ij"))[2]
    for arrays in ({"bx": bx, "by": by, "x": x, "y": y}, {"bx": bx[1:], "by": by[:, 1:], **AXES}):
        assert_is_waves(frame := only_frame(saved(tmp_path, **arrays)))
        assert frame.reading.endswith("staggered")
    corners = WAVES.at(*np.meshgrid(x, y))[0]
    frame = only_frame(saved(tmp_path, bx=bx.T, by=by.T, ez=corners), sample="ez")
    np.testing.assert_allclose([frame.bx, frame.samples["ez"]], [BX, PSI], atol=0.02)


def answered(path, meaning, **flags):
    """Read a file with the flags that its question gives for this meaning."""
    with pytest.raises(Question) as asked:
        read(path, **flags)
    (words,) = (line.split() for said, line in asked.value.args[1].items() if meaning in said)
    given = {flag.removeprefix("--"): it for flag, it in zip(words[::2], words[1::2], strict=True)}
    return only_frame(path, **flags | given)


@pytest.mark.parametrize(
    ("arrays", "flags", "meaning"),
    [
        ({"B1": BY, "B2": BX, **AXES}, {}, "exchanged"),
        ({"u": BY, "v": BX, "p": X[:, 0], "y": Y[0]}, {"names": "bx=u,by=v,x=p"}, "exchanged"),
        ({"bx": BX / X, "by": BY / X, **AXES}, {}, "radius"),
        ({"bx": BX, "by": PSI, "bz": BY, **AXES}, {}, "x–z plane, indexed [x, z]"),
        ({"psi": PSI, "z": Y[0], **AXES}, {}, "x–z"),
    ],
)
def test_arrays_that_make_no_field_stop_with_the_flag_that_does(tmp_path, arrays, flags, meaning):
    assert_is_waves(answered(saved(tmp_path, **arrays), meaning, **flags))


def test_a_user_may_insist_on_a_field_with_divergence(tmp_path):
    frame = answered(saved(tmp_path, bx=BY, by=BX, **AXES), "as they are")
    np.testing.assert_allclose(frame.bx, BY, atol=1e-6)


@pytest.mark.parametrize("factor", [2 * np.pi, 1.4, -1])
@pytest.mark.parametrize("field", [{"bx": BX, "by": BY, **AXES}, POLOIDAL])
def test_psi_comes_from_b_unless_it_is_named(tmp_path, field, factor):
    assert_is_waves(only_frame(path := saved(tmp_path, psi=factor * PSI, **field)))
    assert_is_waves(only_frame(path, names="psi"), factor)


@pytest.mark.parametrize("axes", [{"x": X[:56, 0], "y": Y[0]}, {}])
def test_a_square_psi_stops_until_its_order_is_given(tmp_path, axes):
    for values, meaning in [(PSI[:56], "[x, y]"), (PSI[:56].T, "[y, x]")]:
        frame = answered(saved(tmp_path, psi=values, **axes), meaning)
        np.testing.assert_allclose(frame.psi, PSI[:56], atol=1e-6)


def test_a_square_psi_may_show_its_order_by_its_meshes_or_need_none(tmp_path):
    frame = only_frame(saved(tmp_path, psi=PSI[:56].T, x=X[:56].T, y=Y[:56].T))
    np.testing.assert_allclose(frame.psi, PSI[:56], atol=1e-6)
    symmetric = PSI[:56] + PSI[:56].T
    np.testing.assert_allclose(only_frame(saved(tmp_path, psi=symmetric)).psi, symmetric, atol=1e-6)


@pytest.mark.parametrize("with_scales", [False, True])
def test_misnamed_axes_stop_until_the_order_is_given(tmp_path, with_scales):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(bx=BX[:56].T, by=BY[:56].T, x=X[:56, 0], y=Y[0])
        for name, (n, letter) in product(("bx", "by"), enumerate("xy")):
            file[name].dims[n].label = letter
            if with_scales:
                file[name].dims[n].attach_scale(file[letter])
    frame = answered(tmp_path / "a.h5", "x–y plane, indexed [y, x]")
    found = [*mesh(frame.grid), frame.bx, frame.by]
    np.testing.assert_allclose(found, np.array([X, Y, BX, BY])[:, :56], atol=1e-6)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_an_x_z_plane_whose_second_axis_is_called_y_stops(tmp_path, kind):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=kind) as file:
        for name, values in AXES.items():
            file.createDimension(name, len(values))
            file.createVariable(name, "f8", (name,))[:] = values
        for name, values in {"Bx": BX, "By": PSI, "Bz": BY}.items():
            file.createVariable(name, "f8", ("y", "x"))[:] = values.T
    assert_is_waves(answered(tmp_path / "a.nc", "x–z plane, indexed [z, x]"))


def test_three_components_without_a_time_are_frames_only_if_two_are_named(tmp_path):
    shares = np.arange(1, 6)[:, None, None]
    path = saved(tmp_path, bx=shares * BX, by=shares * BY, bz=shares * PSI, **AXES)
    assert_is_waves(frame := answered(path, "counts frames", frames="2"), 3)
    assert "a stack of 5 frames" in frame.reading


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_dimension_is_known_by_the_coordinate_that_lies_along_it(tmp_path, kind):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=kind) as file:
        for name, dimension, values in [("x", "i", X[:56, 0]), ("y", "j", Y[0]), ("t", "n", Y[0])]:
            file.createDimension(dimension, 56)
            file.createVariable(name, "f8", (dimension,))[:] = values
        file.createVariable("psi", "f8", ("j", "n", "i"))[:] = PSI[:56].T[:, None] * X[:56, :1]
    frame = only_frame(tmp_path / "a.nc", frames="10")
    np.testing.assert_allclose(frame.psi, 2 * PSI[:56], atol=1e-5)
    assert (frame.time, frame.grid.origin) == (-0.5, (1, -2))


def test_a_time_may_be_an_attribute_of_any_name(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["psi"], file.attrs["tt"] = PSI, 4.5
    assert only_frame(tmp_path, names="time=tt").time == 4.5


def test_a_flag_against_the_divergence_stops(tmp_path):
    frame = answered(saved(tmp_path, bx=BX.T, by=BY.T), "indexed [y, x]", order="xy")
    np.testing.assert_allclose(frame.bx, BX, atol=1e-6)


def test_a_plane_that_nothing_shows_stops(tmp_path):
    assert answered(saved(tmp_path, bx=BX, by=BY, bz=BY), "x–z").plane == "xz"


def test_a_plain_first_frame_does_not_hide_a_runs_plane(tmp_path):
    for number in range(3):
        np.savez(tmp_path / f"f{number}.npz", bx=BX * number, by=0 * BX + 1, bz=BY * number)
    assert [frame.plane for frame in read(tmp_path)[tmp_path.name]] == ["xz"] * 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--order yx", "indexed [x, y], and --order is yx"),
        ("--plane xz", "needs bx and bz"),
        ("--names psi=flux", "has no array flux; it holds bx (64×56), by (64×56), x (64), y (56)"),
        ("--names b=flux", "write it like bx=B1,by=B2"),
        ("--sample ez", "has no array ez; it holds bx"),
        ("--sample x", "the grid of x is 64"),
        ("--ghosts 27", "--ghosts 27 leaves too little"),
    ],
)
def test_a_flag_that_does_not_fit_is_refused(tmp_path, flags, cause):
    assert cause in refusal("find", saved(tmp_path, bx=BX, by=BY, **AXES), *flags.split())


def test_a_stack_may_have_its_time_last(tmp_path):
    path = saved(tmp_path, psi=PSI.T[..., None] * [1, 2, 3, 4, 5], t=[2, 3, 5, 7, 11], **AXES)
    frame = only_frame(path, frames="2")
    assert_is_waves(frame, 3)
    assert frame.time == 5


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("s_%T.h5", None), ("s.h5", None), ("s.bp", "group_based"), ("s.bp5", "variable_based")],
)
def test_openpmds_steps_are_the_frames(tmp_path, name, encoding):
    writers.openpmd(tmp_path, Saved(WAVES, "xz", True), name, (7, 14, 140), encoding=encoding)
    for source in filter(Path.exists, (tmp_path, tmp_path / name)):
        (frames,) = read(source).values()
        assert [(it.number, it.time) for it in frames] == [(7, 2.5), (14, 5), (140, 50)]
        assert_is_waves(frames[1], 2)


def test_smileis_scalar_records_are_read_although_it_states_no_units(tmp_path):
    stated = Saved(WAVES, staggered=True)
    with h5py.File(tmp_path / "Fields0.h5", "w") as file:
        file.attrs.update(openPMD=b"1.0.0", basePath=b"/data/%T/", meshesPath=b"")
        file.create_group("data/0000000000")  # a step without fields
        (step := file.create_group("data/0000000040")).attrs.update(time=3.0, timeUnitSI=np.inf)
        for name, letter in {"Bx_m": "x", "By_m": "y", "Jz": "z"}.items():
            step[name] = stated.b[letter]
            step[name].attrs.update(
                axisLabels=np.array([b"x", b"y"]),
                gridSpacing=WAVES.grid.spacing,
                gridGlobalOffset=WAVES.grid.origin,
                gridUnitSI=np.inf,
                unitSI=0.0,
                position=stated.offsets[letter],
            )
        (constant := step.create_group("Rho")).attrs.update(step["Jz"].attrs)
        constant.attrs.update(value=4.0, shape=X.shape)
    assert_is_waves(frame := only_frame(tmp_path, sample="rho"))
    assert (frame.number, frame.time, frame.samples["rho"].min()) == (40, 3, 4)
    assert frame.jz.min() < 0  # which the file's own is not


def test_without_the_extra_adios_says_what_to_install(tmp_path, monkeypatch):
    writers.adios(tmp_path, Saved(WAVES))
    monkeypatch.setitem(sys.modules, "openpmd_api", None)
    with pytest.raises(UserError, match=r"run_7\.bp: reading ADIOS2 needs .* pip install openpmd"):
        read(tmp_path)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize(("names", "fill"), [("psi", None), ("bx by", -999.0), ("bx by", np.nan)])
def test_masked_cells_hold_no_points_and_leave_the_rest_as_it_is(tmp_path, kind, names, fill):
    whole = only_frame(saved(tmp_path, psi=PSI, **AXES))
    lost, *kept = np.concatenate([*nulls_of(whole).values()])
    cells = np.moveaxis(np.indices(X.shape), 0, -1)
    hole = np.linalg.norm(whole.grid.offsets(lost, cells), axis=-1) < 12
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=kind) as file:
        for name, values in AXES.items():
            file.createDimension(name, len(values))
            file.createVariable(name, "f8", (name,))[:] = values
        for name in names.split():
            values = np.ma.array({"psi": PSI, "bx": BX, "by": BY}[name], mask=hole).T
            file.createVariable(name, "f4", ("y", "x"), fill_value=fill)[:] = values
    store_runs(open_runs([tmp_path / "a.nc"], Reading(periodic="xy")), tmp_path / "store.h5")
    frame = only_frame(tmp_path / "store.h5")
    np.testing.assert_allclose(np.concatenate([*nulls_of(frame).values()]), kept, atol=0.1)
    assert np.ptp((frame.psi - PSI)[~frame.masked]) < 0.01 * np.ptp(PSI)


def test_a_virtual_data_set_needs_its_sources(tmp_path, capsys):
    layout = h5py.VirtualLayout(PSI.shape, float)
    for n, half in enumerate((slice(32), slice(32, 64))):
        with h5py.File(tmp_path / f"rank{n}.h5", "w") as file:
            file["block"] = PSI[half]
        layout[half] = h5py.VirtualSource(f"rank{n}.h5", "block", PSI[half].shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("psi", layout)
        file.update(AXES)
    assert_is_waves(only_frame(tmp_path))
    assert not capsys.readouterr().err
    h5py.File(tmp_path / "rank1.h5", "w").close()
    for _ in range(2):
        with pytest.raises(UserError, match=r"a\.h5: psi is virtual, .*rank1\.h5:block is gone"):
            read(tmp_path / "a.h5")
        (tmp_path / "rank1.h5").unlink(missing_ok=True)


def test_an_equilibrium_is_known_by_its_content_and_numbered_by_its_time(tmp_path):
    numbers = dict.fromkeys(
        ["rcentr", "rmagx", "zmagx", "simagx", "sibdry", "bcentr", "cpasma"], 1.0
    )
    box = {"rleft": 1.0, "rdim": np.ptp(X), "zmid": Y.mean(), "zdim": np.ptp(Y), "nx": 64, "ny": 56}
    profiles = dict.fromkeys(["fpol", "pres", "qpsi"], np.ones(64))
    for share, name in enumerate(("g1234.00900", "g1234.01000"), 1):
        with (tmp_path / name).open("w", newline="\r\n") as stream:
            geqdsk.write({**numbers, **box, **profiles, "psi": share * PSI}, stream)
    assert_is_waves(only_frame(tmp_path, frames="1"), 2)


def test_an_npy_file_without_a_name_is_a_field_only_as_a_last_resort(tmp_path):
    np.save(tmp_path / "frame_1.npy", PSI)
    np.save(tmp_path / "frame_2.npy", np.stack([BX, BY]))
    for name, values in AXES.items():
        np.save(tmp_path / f"{name}.npy", values)
    for number in "12":
        assert_is_waves(only_frame(tmp_path, frames=number))
    save_islands(tmp_path / "more" / "f_1.npz")
    assert only_frame(tmp_path).file == "more/f_1.npz"


def test_copies_and_leftovers_in_other_formats_leave_a_run_as_it_is(tmp_path, capsys):
    for write in (writers.npz, writers.vtk, writers.mat):
        write(tmp_path, Saved(WAVES))
    (tmp_path / "broken.mat").write_text("MATLAB")
    assert only_frame(tmp_path).file == "a.npz"
    assert "2 files named as another format's: a.mat, a.vtk" in capsys.readouterr().err


@pytest.mark.parametrize("write", writers.WRITERS, ids=lambda it: it.__name__)
def test_a_file_that_is_cut_off_is_refused_by_name(tmp_path, write):
    source = write(tmp_path, Saved(WAVES))
    files = [it for it in tmp_path.rglob("*") if it.is_file() and "rho" not in it.name]
    largest = max(files, key=lambda it: (it.stat().st_size, "Bx" in it.name))
    # ADIOS2 would wait for the rest of its data, and crashes on the rest of this.
    largest = source / "run_7.bp/mmd.0" if write is writers.adios else largest
    data, named = largest.read_bytes(), largest.relative_to(tmp_path).parts[0]
    for kept in (0.6, 0.1, 0.001):
        largest.write_bytes(data[: int(kept * len(data))])
        with pytest.raises(UserError, match=re.escape(named)):
            read(source if source.is_file() else tmp_path / named, sample="rho")


def test_samples_reach_the_table_and_the_store(tmp_path):
    ez = np.where(islands(box())["psi"] > 1, np.nan, mesh(box())[0])
    path = save_islands(tmp_path / "a.npz", Ez=ez, jz=np.full(ez.shape, 3))
    direct = stagewise("find", path, "--sample", "ez,jz").stdout
    assert direct.partition("\n")[0].endswith("psi,jz,ez,sampled_jz")
    found = [float(it["ez"] or "nan") for it in table(direct)]
    np.testing.assert_allclose(found, [0.3, 0.3 + np.pi, np.nan, 0.3 + np.pi], atol=0.01)
    stagewise("convert", path, tmp_path / "all.h5", "--sample", "Ez")
    assert stagewise("find", tmp_path / "all.h5", "--sample=ez", "--sample=jz").stdout == direct
    assert "again with --sample Ex" in refusal("find", tmp_path / "all.h5", "--sample", "Ex")
    assert "leave --plane out" in refusal("find", tmp_path / "all.h5", "--plane", "xz")

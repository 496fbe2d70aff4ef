"""Reading users' files and folders."""

import re

import h5py
import numpy as np
import pytest

from stagewise.core.console import UserError
from stagewise.tasks.xpoint.convert import store_runs
from stagewise.tasks.xpoint.field.store import FrameStore
from stagewise.tasks.xpoint.ingest.runs import open_runs
from stagewise.tasks.xpoint.readers.options import Reading
from tests.fields import box, gkyl_bytes, islands, mesh, only_frame, read, save_cache, save_islands

FIELD = islands(box())
AXES = {"x": box().axis(0), "y": box().axis(1)}


def save(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def assert_is_islands(frame, grid=None):
    for name, values in islands(grid or box()).items():
        np.testing.assert_allclose(getattr(frame, name), values, atol=0.02)


def numbers(runs):
    return {name: [frame.number for frame in frames] for name, frames in runs.items()}


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("keys", ["psi", "PSI", "Bx By", "psi bx BY Jz", "fields/bx fields/by"])
def test_whatever_is_missing_is_derived(tmp_path, suffix, keys):
    arrays = {key: FIELD[key.split("/")[-1].lower()] for key in keys.split()}
    frame = only_frame(save(tmp_path / f"a{suffix}", {**arrays, **AXES, "Time": 1.5}))
    assert_is_islands(frame)
    assert frame.time == 1.5


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_a_stack_is_a_run_and_stacks_continue_one_another(tmp_path, suffix):
    for part in (0, 1):
        scales = np.arange(1, 4) + 3 * part
        stack = {"psi": scales[:, None, None] * FIELD["psi"], "time": scales / 10}
        save(tmp_path / f"part_{part}{suffix}", stack | AXES)
    (frames,) = read(tmp_path, frames="1-4").values()
    assert [(f.number, f.time) for f in frames] == [(1, 0.2), (2, 0.3), (3, 0.4), (4, 0.5)]
    np.testing.assert_allclose(
        [f.psi.max() / FIELD["psi"].max() for f in frames], [2, 3, 4, 5], 1e-6
    )


def test_coordinates_may_be_meshes_or_cell_edges_and_a_flat_third_axis_is_dropped(tmp_path):
    edges = (np.arange(41) - 0.5) * box().spacing[1]
    arrays = {"psi": FIELD["psi"][..., None], "x": mesh(box())[0], "y": edges}
    frame = only_frame(save(tmp_path / "a.npz", arrays))
    assert_is_islands(frame)
    np.testing.assert_allclose(frame.grid.origin, 0, atol=1e-12)


def test_sub_folders_are_runs_of_any_size_in_order_and_other_files_get_a_note(tmp_path, capsys):
    for number in (10, 9, 100):
        save_islands(tmp_path / "run2" / f"frame_{number}.npz")
        save_islands(tmp_path / "run10" / f"out{number}_32x32.npz", box(32, 32))
    (tmp_path / "run2" / "log.txt").write_text("started")
    (tmp_path / "run2" / "._frame_9.npz").write_text("left by macOS")
    np.savez(tmp_path / "run2" / "energy_1.npz", energy=np.ones(5))
    runs = read(tmp_path)
    assert list(numbers(runs).items()) == [("run2", [9, 10, 100]), ("run10", [9, 10, 100])]
    assert runs["run10"][0].file == "run10/out9_32x32.npz"
    assert (
        "passed over 2 files with no frame: run2/energy_1.npz, run2/log.txt"
        in capsys.readouterr().err
    )
    assert numbers(read(tmp_path, pattern="frame_*", frames="10-")) == {"run2": [10, 100]}
    assert numbers(read(tmp_path, pattern="run10/*", frames="-10")) == {"run10": [9, 10]}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("t0.25 t0.5 t1.0 t10.5", [0, 1, 2, 3]),
        ("B_t7.50e-01 B_t2.50e+00 B_t5.00e+00 B_t1.00e+01", [0, 1, 2, 3]),
        ("step002_dt0.03 step004_dt0.02 step006_dt0.03", [2, 4, 6]),
        ("run1.1 run1.2 run1.10", [1, 2, 10]),
        ("frame_5_t200 frame_6_t240", [5, 6]),
        ("turb_3_256x256 turb_20_256x256", [3, 20]),
        ("f_2 f_3 final initial", [2, 3, 4, 5]),
    ],
)
def test_one_run_stays_one_however_it_is_named_or_listed(tmp_path, names, expected):
    paths = [save_islands(tmp_path / f"{name}.npz") for name in names.split()]
    for sources in ([tmp_path], paths[::-1]):
        (run,) = open_runs(sources, Reading(frames=f"{expected[1]}-"))
        found = [(frame.file, frame.number) for frame in run.frames()]
        assert found == [(p.name, n) for p, n in zip(paths, expected, strict=True)][1:]


def test_other_groups_of_an_hdf5_file_are_not_mistaken_for_the_fields(tmp_path):
    arrays = {"fields/bx": FIELD["bx"], "fields/by": FIELD["by"], "particles/x": np.ones(999)}
    arrays |= {"ions/jz": 0 * FIELD["jz"], "initial/psi": 0 * FIELD["psi"]}
    arrays |= {f"the/grid/{name}": values for name, values in AXES.items()}
    assert_is_islands(only_frame(save(tmp_path / "a.h5", arrays)))


def test_time_that_runs_backwards_stops_the_conversion(tmp_path):
    for number, time in enumerate([5.0, 1.0]):
        save_islands(tmp_path / f"in/f{number}.npz", time=time)
    with pytest.raises(UserError, match=r"f1\.npz: time runs backwards after f0\.npz"):
        store_runs(open_runs([tmp_path / "in"], Reading()), tmp_path / "all.h5")
    assert not (tmp_path / "all.h5").exists()


def test_two_simulations_in_one_folder_are_two_runs(tmp_path):
    for name in ("cold_1", "cold_2", "hot_1"):
        save_islands(tmp_path / f"{name}.npz")
    assert list(numbers(read(tmp_path)).values()) == [[1, 2], [1]]


def test_a_broken_frame_outside_the_range_is_no_obstacle(tmp_path):
    save_islands(tmp_path / "frame_1.npz")
    (tmp_path / "frame_2.npz").write_bytes(b"PK")
    assert only_frame(tmp_path, frames="-1").number == 1


def test_a_cache_folder_is_read_with_jz_in_our_convention(tmp_path, capsys):
    for number in (2, 11):
        save_cache(tmp_path, number, box(40, 40), [[1, 24]])
    (frames,) = read(tmp_path).values()
    assert [frame.number for frame in frames] == [2, 11]
    assert_is_islands(frames[1], box(40, 40))
    assert "passed over" not in capsys.readouterr().err


def test_only_a_gkeyll_runs_field_files_are_frames(tmp_path):
    values = np.zeros((48, 40, 8))
    values[..., 3], values[..., 4] = FIELD["bx"], FIELD["by"]
    for name in ("a-field_1", "a_field_2", "a-field_ext_em_3", "a-ion_4"):
        (tmp_path / f"{name}.gkyl").write_bytes(gkyl_bytes(values, upper=[2 * np.pi] * 2))
    (frames,) = read(tmp_path).values()
    assert [frame.number for frame in frames] == [1, 2]
    assert_is_islands(frames[0])


@pytest.mark.parametrize("keys", [("polyOrder", "basisType"), ("poly_order", "basis_type")])
def test_a_modal_file_may_spell_its_basis_in_two_ways(tmp_path, keys):
    values, metadata = np.zeros((48, 40, 8, 9)), dict(zip(keys, (2, "tensor"), strict=True))
    values[..., 3, 0], values[..., 4, 0], values[..., 2, 0] = 2 * FIELD["bx"], 2 * FIELD["by"], 6
    path = tmp_path / "a-field_0.gkyl"
    path.write_bytes(gkyl_bytes(values.reshape(48, 40, -1), [2 * np.pi] * 2, metadata))
    assert_is_islands(frame := only_frame(path, sample="ez"))
    assert (frame.samples["ez"] == 3).all()


def test_a_modal_file_that_states_no_basis_needs_the_parameter(tmp_path):
    values = np.zeros((48, 40, 8, 9))
    values[..., 3, 0], values[..., 4, 0] = 2 * FIELD["bx"], 2 * FIELD["by"]
    path = tmp_path / "old_field_0.gkyl"
    path.write_bytes(gkyl_bytes(values.reshape(48, 40, -1), upper=[2 * np.pi] * 2))
    with pytest.raises(UserError, match="--basis tensor --poly-order 2"):
        read(tmp_path)
    assert_is_islands(only_frame(path, basis="tensor", poly_order=2))


@pytest.mark.parametrize(("order", "error"), [(1, 2e-3), (2, 5e-5)])
def test_sub_cell_points_follow_the_field_that_gkeyll_projected(outside, order, error):
    frame = only_frame(outside / f"gkeyll/dg/dg_p{order}-field_0.gkyl", subcells=3)
    x, y = np.array(mesh(frame.grid)) * 2 * np.pi / 102.4
    np.testing.assert_allclose(frame.bx, -0.1 * np.sin(y - 0.7), atol=error)
    np.testing.assert_allclose(frame.by, 0.1 * np.sin(2 * x - 0.4), atol=error)


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"bx": np.ones((8, 8)), "by": np.ones((8, 7))}, "bx is 8×8 but by is 8×7"),
        ({"psi": np.ones((8, 8)), "x": np.arange(5)}, "x has 5 values"),
        (dict.fromkeys(["bx", "by", "bz"], np.ones((5, 8, 6))), "3-D field"),
        ({"B": np.ones((5, 8, 6, 3))}, "3-D field"),
        ({"bx": np.eye(8), "by": np.eye(8), "x": range(8), "z": range(8)}, "choose with --plane"),
        ({"bx": np.eye(8), "bz": np.eye(8), "x": range(8), "y": range(8)}, "choose with --plane"),
        ({"psi": np.ones((8, 8)), "x": np.arange(8) ** 2}, "x is not evenly spaced"),
        (
            {"psi": np.diag([1, 1, np.inf, 1])},
            "NaN or infinite at 1 of 16 samples, first at [2, 2]",
        ),
        ({"psi": np.ones((8, 8, 8))}, "3-D field"),
        ({"psi": np.ones((8, 6, 5)), "z": np.arange(5)}, "3-D field"),
        ({"psi": np.ones((2, 8, 6, 5)), "time": [0, 1]}, "3-D field"),
        ({"psi": np.ones((8, 6, 5)), "time": 3.5}, "3-D field"),
        ({"psi": np.ones((8, 8, 5))}, "3-D field"),
        ({"psi": np.ones((8, 2))}, "needs 4 samples"),
        ({"psi": np.ones((8, 1))}, "needs 4 samples"),
        ({"psi": np.ones((8, 8), complex)}, "not real numbers"),
        ({"psi": np.eye(8) * 1e60}, "float32's range"),
        ({"bx": np.ones((8, 8))}, "only one of bx and by"),
        ({"density": np.ones((8, 8))}, "it holds density (8×8)"),
    ],
)
def test_a_bad_field_is_refused_with_its_file_and_cause(tmp_path, suffix, arrays, cause):
    with pytest.raises(UserError, match=rf"bad\{suffix}: .*{re.escape(cause)}"):
        read(save(tmp_path / f"bad{suffix}", arrays))


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_truncated_frame_stops_its_folder(tmp_path, suffix, kept):
    save_islands(tmp_path / "frame_1.npz")
    data = save(tmp_path / f"frame_2{suffix}", FIELD).read_bytes()
    (tmp_path / f"frame_2{suffix}").write_bytes(data[: int(kept * len(data))])
    with pytest.raises(UserError, match=rf"frame_2\{suffix}: (is truncated|cannot be read)"):
        read(tmp_path)


def test_hdf5_that_claims_more_than_it_holds_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("psi", (1000, 1000), "f8", chunks=(8, 8))[0, 0] = 1
    with pytest.raises(UserError, match=r"a\.h5: psi is declared .* not all"):
        read(tmp_path)


def test_a_3d_gkeyll_field_is_refused(tmp_path):
    (tmp_path / "a-field_0.gkyl").write_bytes(gkyl_bytes(np.ones((6, 5, 4, 8))))
    with pytest.raises(UserError, match=r"a-field_0\.gkyl: is a 3-D field"):
        read(tmp_path)


def test_an_empty_folder_or_choice_says_so(tmp_path):
    with pytest.raises(UserError, match="holds no frames"):
        read(tmp_path)
    save_islands(tmp_path / "frame_1.npz")
    with pytest.raises(UserError, match="no frame that is in the range 5-9"):
        read(tmp_path, frames="5-9")


def test_the_store_describes_itself_and_gives_the_frames_back(tmp_path):
    save_islands(tmp_path / "in/a/f3.npz", time=0.5)
    save_islands(tmp_path / "in/b/f4.npz", box(300, 20))
    store_runs(open_runs([tmp_path / "in"], Reading()), tmp_path / "all.h5")
    with FrameStore(tmp_path / "all.h5") as store:
        assert_is_islands(store.frame("a", 3))
        assert (store.frame("a", 3).time, store.frame("a", 3).grid) == (0.5, box())
    with h5py.File(tmp_path / "all.h5") as file:
        assert (file.attrs["format"], file.attrs["format_version"]) == ("stagewise.frames", 1)
        run = file["runs/000001"]
        assert (run.attrs["name"], run.attrs["periodic"], run["file"][0]) == (
            "b",
            "xy",
            b"b/f4.npz",
        )
        assert (run["psi"].shape, run["psi"].chunks) == ((1, 300, 20), (1, 150, 20))


@pytest.mark.parametrize(
    ("name", "grid", "cause"),
    [("f2.npz", box(32, 32), "its grid .* is not that of f1.npz"), ("f01.npz", box(), "and so is")],
)
def test_a_run_needs_one_grid_and_distinct_numbers(tmp_path, name, grid, cause):
    save_islands(tmp_path / "in/f1.npz")
    save_islands(tmp_path / "in" / name, grid)
    with pytest.raises(UserError, match=cause):
        store_runs(open_runs([tmp_path / "in"], Reading()), tmp_path / "all.h5")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]

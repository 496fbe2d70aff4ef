"""LAMMPS dumps and XYZ files, from the readers through convert to predict."""

import gzip
import json
import shutil
from xml.etree import ElementTree

import meshio
import numpy as np
import pytest
import torch

from stagewise.core.console import UserError
from stagewise.core.task import Request
from stagewise.tasks.particles.features import Features
from stagewise.tasks.particles.predict import predict_files
from stagewise.tasks.particles.readers import read_trajectories
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.settings import Model, choose
from stagewise.tasks.particles.trajectories import Store
from tests.particles.layouts import dump_frames, gas, load_npz, save_dump, save_npz, wrapped
from tests.projects import stagewise

GAS = gas(0)
INSIDE = wrapped(GAS)
FRAMES = dump_frames(INSIDE)


def read(path):
    (trajectory,) = read_trajectories(path)
    return trajectory


@pytest.fixture
def read_text(tmp_path):
    def run(frames, name="dump.run"):
        (tmp_path / name).write_text("".join(frames))
        return read(tmp_path / name)

    return run


@pytest.mark.parametrize("name", ["column", "lj"])
def test_what_lammps_wrote_is_the_start_of_the_sorted_arrays(outside, name):
    folder = outside / "lammps" / name
    stated = json.loads((folder / "gns/metadata.json").read_text())
    runs = list(read_trajectories(folder / "native"))
    for run, (true, *_) in zip(runs, load_npz(folder / "gns/test.npz")[:2], strict=True):
        assert np.array_equal(run.positions.astype(true.dtype), true[:25])
        assert run.box.bounds.tolist() == stated["bounds"]
        assert run.box.periodic.tolist() == stated["periodic_boundary_conditions"]
        assert list(run.properties) == (["radius"] if name == "column" else [])


def test_the_period_is_found_although_atoms_lie_outside_it(outside, source, converted):
    shutil.copyfile(outside / "lammps/lj/gns/test.npz", source / "train.npz")
    assert np.diff(converted()["bounds"]) == pytest.approx((256 / 0.8) ** (1 / 3), abs=1e-3)


@pytest.mark.parametrize(
    ("style", "values"),
    [
        ("x y z", INSIDE),
        ("xu yu zu", GAS),
        ("xs ys zs", (INSIDE + 1) / 4),
        ("xsu ysu zsu", (GAS + 1) / 4),
    ],
)
def test_every_style_of_coordinates_gives_the_same_positions(read_text, style, values):
    assert np.allclose(read_text(dump_frames(values, style)).positions, INSIDE)


def test_extended_xyz_gives_its_box_species_times_and_properties(read_text):
    header = (
        'Lattice="4 0 0 0 4 0 0 0 4" Origin="-1 -1 -1" pbc="T T F" Time={} '
        "Properties=species:S:1:pos:R:3:velo:R:3:masses:R:1"
    )
    rows = "Kr {} {} {} 0 0 0 84\n", "Ar {} {} {} 0 0 0 40\n"
    run = read_text(
        [
            f"2\n{header.format(step / 2)}\n" + "".join(rows[n].format(*frame[n]) for n in (0, 1))
            for step, frame in enumerate(GAS)
        ],
        "a.xyz",
    )
    assert np.array_equal(run.positions, GAS[:, :2])
    assert (run.box.boundary, run.box.bounds.tolist(), run.dt) == ("pp pp ff", [[-1, 3]] * 3, 0.5)
    assert [run.type_names[number - 1] for number in run.types] == ["Kr", "Ar"]
    assert {name: list(values) for name, values in run.properties.items()} == {"masses": [84, 40]}


def test_a_restart_and_a_last_frame_cut_anywhere_leave_the_whole_frames(read_text):
    assert np.array_equal(read_text(FRAMES[:8] + FRAMES[5:]).positions, INSIDE)
    assert np.array_equal(read_text([*FRAMES[:-1], FRAMES[-1][:-1]]).positions[:11], INSIDE[:11])
    for end in (*range(1, 130, 3), -70, -30, -8):
        assert np.array_equal(read_text([*FRAMES[:2], FRAMES[2][:end]]).positions, INSIDE[:2])


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([FRAMES[0].replace("pp pp pp", "xy xz yz pp pp pp").replace("3.0\n", "3 1\n")], "tilted"),
        ([*FRAMES[:3], dump_frames(INSIDE, side=4.01)[3]], "the box changes"),
        ([*FRAMES[:3], dump_frames(INSIDE[:, 1:])[3]], "timestep 30 has 191 atoms"),
        ([*FRAMES[:3], dump_frames(INSIDE, type=2)[3]], "change their type"),
        (FRAMES[:3] + FRAMES[4:], "not evenly spaced.* from 20 to 40"),
        (FRAMES + dump_frames(gas(1)), "timestep 0 follows 110"),
        (dump_frames(INSIDE, id=None), "rows change their order"),
        (dump_frames(np.array([gas(0)[0], gas(1)[0]]), id=None), "has no ids"),
        (dump_frames(INSIDE, "vx vy vz"), "has no numbers for x"),
    ],
)
def test_a_dump_that_is_no_steady_run_is_refused(read_text, frames, message):
    with pytest.raises(UserError, match=message):
        read_text(frames)


def test_arrays_whose_rows_change_their_order_once_are_refused(tmp_path):
    swapped = INSIDE.copy()
    swapped[7:, :20] = swapped[7:, 19::-1]
    save_npz(tmp_path / "a.npz", [(swapped, 1)])
    with pytest.raises(UserError, match="step 7: particles trade places"):
        read(tmp_path / "a.npz")


def test_a_folder_has_runs_in_any_form_beside_other_files(source, converted, tmp_path):
    runs = [wrapped(gas(seed)) for seed in range(4)]
    save_dump(source / "train/a.lammpstrj", runs[0])
    (source / "train/b.dump.gz").write_bytes(gzip.compress("".join(dump_frames(runs[1])).encode()))
    save_dump(source / "valid.dump", runs[2])
    (source / "test").mkdir()
    for step, text in enumerate(dump_frames(runs[3])):
        (source / f"test/dump.{10 * step}").write_text(text)
    (source / "train/log.lammps").write_text("LAMMPS (29 Aug 2024)\n")
    (source / "dump.in").write_text("units lj\n")
    (source / "final.dump").write_text(FRAMES[0])
    converted()
    stores = (
        Store(tmp_path / f"data/trajectories/{split}.h5") for split in ("train", "valid", "test")
    )
    stored = [store[name].frames() for store in stores for name in sorted(store.steps)]
    assert np.array_equal(stored, runs)
    assert "4 trajectories" in stagewise("convert", source, tmp_path / "all.h5").stderr
    stagewise("init", tmp_path / "project", "--task", "particles", "--data", source)
    save_dump(source / "train/c.dump", runs[0], every=20)
    with pytest.raises(UserError, match=r"c has 20 timesteps between frames, but .* has 10"):
        converted()


def test_each_run_is_measured_in_its_own_box(source, converted):
    sides = {"train_1": 3, "train_2": 4, "valid": 2, "test": 5}
    for name, side in sides.items():
        save_dump(source / f"{name}.dump", wrapped(gas(0, side), side), side=side)
    steps = np.concatenate([np.diff(gas(0, side)[::2], axis=0) for side in (3, 4)], axis=1)
    scene = converted(stride=2)
    assert scene["vel_std"] == pytest.approx(steps.std(axis=(0, 1)))
    assert (scene["timesteps_per_frame"], scene["boxes_vary"]) == (20, True)


def test_only_types_that_never_move_are_prescribed_and_open_sides_are_trains(source, converted):
    for seed, split in enumerate(("train", "valid", "test")):
        positions = gas(seed)[..., :2] * [0.5, 1]
        positions[:, ::2] = positions[0, ::2]
        options = {"style": "x y", "sides": "ff fs pp", "side": 4 + seed, "type": [1, 3]}
        save_dump(source / f"{split}.dump", positions, radius=[1, 2], mol=[1, 2], c_k=7, **options)
    scene = Scene.from_values(converted())
    assert (scene.prescribed_types, scene.properties) == ([1], {"radius": [1.5, 0.5]})
    box = scene.box_of(read(source / "test.dump"))
    assert box.walls.tolist() == [[-1, 5], [-1, np.inf]]
    assert box.upper[1] == read(source / "train.dump").positions[..., 1].max()
    assert converted(properties=["c_k"])["constants"] == {"c_k": 7}


@pytest.fixture
def coast(source, converted, tmp_path):
    """Predicts with a model of a gas in a box of side 4, under which particles coast."""

    def train(stride=1, **columns):
        for seed, split in enumerate(("train", "valid", "test")):
            save_dump(source / f"{split}.dump", wrapped(gas(seed, steps=24)), **columns)
        scene = Scene.from_values(converted(stride=stride) | {"acc_mean": [0, 0, 0]})
        model = torch.nn.Module()
        model.forward = lambda graph: torch.zeros(len(graph.nodes), 3)

        def predict(path, out="out.h5", **options):
            request = Request([path], tmp_path / out, None, {"steps": 20, **options})
            predict_files(model, Features(scene, choose(Model(history=5), scene)), request)
            return None if out.endswith(".pvd") else read(tmp_path / out)

        return predict

    return train


def coasted(true):
    return true[5] + 20 * (true[5] - true[4])


@pytest.mark.parametrize("side", [3, 4.4, 8])
def test_another_periodic_box_is_used_if_it_is_stated_and_else_refused(coast, tmp_path, side):
    predict, true = coast(), gas(5, side)
    inside, end = wrapped(true, side), wrapped(coasted(true), side)
    dump = save_dump(tmp_path / "new/a.dump", inside, side=side)
    assert np.allclose(predict(dump.parent, "out.lammpstrj").positions[-1], end)

    arrays, bounds = tmp_path / "a.npz", [[-1, side - 1]] * 3
    for positions in (inside, true[:6]):  # with particles that wrap, and without
        save_npz(arrays, [(positions, 0)])
        with pytest.raises(UserError, match=r"(?s)its box is not.*--bounds"):
            predict(arrays)
    assert np.allclose(predict(arrays, bounds=str(bounds)).positions[-1], end)
    (tmp_path / "metadata.json").write_text(json.dumps({"bounds": bounds}))
    assert np.allclose(predict(arrays).positions[-1], end)


def test_the_stride_is_applied_once_and_another_interval_is_matched_or_refused(coast, tmp_path):
    predict, true = coast(stride=2), gas(2, steps=24)
    save_npz(tmp_path / "raw.npz", [(wrapped(true), 1)])
    predict(tmp_path / "raw.npz", "own.npz")
    coarse = save_dump(tmp_path / "coarse.dump", wrapped(true[::2]), every=20)
    for path in ("source/test.dump", "data/trajectories/test.h5", "raw.npz", "own.npz", coarse):
        assert np.allclose(predict(tmp_path / path).positions[-1], wrapped(coasted(true[::2])))
    with pytest.raises(UserError, match=r"has 15 timesteps between its frames, and .* 20"):
        predict(save_dump(tmp_path / "odd.dump", INSIDE, every=15))


def test_names_and_properties_must_mean_what_they_did_in_train(coast, tmp_path):
    columns = {"type": ["Kr", "Ar"], "radius": 0.5, "q": [-1, 1]}
    predict = coast(**columns)

    def changed(**changes):
        return predict(save_dump(tmp_path / "a.dump", INSIDE, **columns | changes))

    assert set(changed(type="Kr", mass=3).types) == {2}
    for changes, message in (
        ({"type": "Xe"}, "never saw particles of type Xe; it knows Ar, Kr"),
        ({"type": [1, 2]}, "numbers its types"),
        ({"radius": 0.6}, "another radius than 0.5"),
        ({"q": None}, "has no q property"),
        ({"sides": "pp pp ff"}, "has the boundary pp pp ff"),
    ):
        with pytest.raises(UserError, match=message):
            changed(**changes)


def test_paraview_gets_times_velocities_and_displacements_across_periodic_sides(coast, tmp_path):
    timed = [f"ITEM: TIME\n{3 + step / 2}\n{text}" for step, text in enumerate(FRAMES)]
    (tmp_path / "a.dump").write_text("".join(timed))
    coast()(tmp_path / "a.dump", "out.pvd")
    *_, last = ElementTree.parse(tmp_path / "out.pvd").iter("DataSet")
    values = meshio.read(tmp_path / last.get("file")).point_data
    assert float(last.get("timestep")) == 3 + 25 / 2
    assert np.allclose(values["displacement"], coasted(GAS) - GAS[0])
    assert np.allclose(values["velocity"], 2 * (GAS[5] - GAS[4]))

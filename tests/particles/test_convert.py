import json
import re
import shutil
import tracemalloc

import h5py
import numpy as np
import pytest

from stagewise.core.console import UserError
from stagewise.tasks.particles.readers import read_trajectories
from stagewise.tasks.particles.trajectories import Store, write_hdf5
from tests.particles.layouts import (
    GRAVITY,
    load_as_gns_does,
    objects,
    save_hdf5,
    save_npz,
    thrown,
)
from tests.projects import refusal, stagewise

RUNS = [thrown(seed) for seed in range(12)]
LAYOUTS = {
    "members.npz": save_npz,
    "compressed.npz": lambda path, runs: save_npz(path, runs, np.savez_compressed),
    "python_integers.npz": lambda path, runs: save_npz(
        path, [(x, types.astype(object), material[0]) for x, types, material in runs]
    ),
    "tuples_in_one.npz": lambda path, runs: np.savez(path, gns_data=objects(*runs)),
    "table_in_one.npz": lambda path, runs: np.savez(
        path, gns_data=np.stack([objects(*parts) for parts in runs])
    ),
    "gns.h5": save_hdf5,
}


def fill(source, **splits):
    for split, runs in {
        "train": RUNS[:8],
        "valid": RUNS[8:10],
        "test": RUNS[10:],
        **splits,
    }.items():
        if runs:
            save_npz(source / f"{split}.npz", runs)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_trajectories(tmp_path, name):
    LAYOUTS[name](tmp_path / name, RUNS)
    for run, parts in zip(read_trajectories(tmp_path / name), RUNS, strict=True):
        assert all(
            map(np.array_equal, (run.positions, run.types, run.properties["material"]), parts)
        )


def test_the_command_writes_what_gns_loads(tmp_path, outside):
    save_npz(tmp_path / "a.npz", [(x.astype("f4"), 6) for x, *_ in RUNS[:2]])
    assert "2 trajectories" in stagewise("convert", "a.npz", "a.h5", cwd=tmp_path).stderr
    for (x, types, material), (true, *_) in zip(
        load_as_gns_does(tmp_path / "a.h5"), RUNS[:2], strict=True
    ):
        assert np.array_equal(x, true.astype("f4"))
        assert (types.tolist(), material.tolist()) == (x.shape[1] * [6], x.shape[1] * [0])
    assert [run.properties for run in read_trajectories(tmp_path / "a.h5")] == [{}, {}]
    assert "--frames does not" in refusal("convert", "a.npz", "b.h5", "--frames=1", cwd=tmp_path)

    stagewise("convert", outside / "lennard-jones/test.h5", tmp_path / "b.h5")
    with (
        h5py.File(outside / "lennard-jones/test.h5") as given,
        h5py.File(tmp_path / "b.h5") as made,
    ):
        assert np.array_equal(made["00000/positions"], given["00000/position"])
        assert made["00000/positions"].chunks


def test_converting_holds_one_trajectory_at_a_time(tmp_path):
    runs = [thrown(seed, particles=1000) for seed in range(40)]
    save_npz(tmp_path / "a.npz", runs)
    tracemalloc.start()
    write_hdf5(tmp_path / "a.h5", read_trajectories(tmp_path / "a.npz"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * runs[0][0].nbytes


def spoiled(step, particle):
    positions = RUNS[0][0].copy()
    positions[step:, particle, 1] = np.nan
    return positions, *RUNS[0][1:]


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (spoiled(17, 4), r"test\.npz: run_1, step 17: particle 4 is at \[.*nan\]"),
        ((RUNS[0][0][0], 5, 1), r"shape \(20, 2\); expected \(steps, particles"),
        ((RUNS[0][0].swapaxes(0, 1), *RUNS[0][1:]), "one for each of the 30 particles"),
        ((RUNS[0][0], 5.5, 1), "whole numbers"),
        ((RUNS[0][0], 5, np.inf), "not finite"),
        ((RUNS[0][0],), r"expected \(positions, types\)"),
        (RUNS[0][:2], "run_1 has no property, but .*run_0 has material"),
        ((np.zeros((9, 4, 3)), 5, 1), "is 3-D"),
    ],
)
def test_a_bad_trajectory_is_named_and_leaves_the_earlier_output(source, converted, run, message):
    fill(source)
    converted()
    output = source.with_name("data") / "trajectories/test.h5"
    before = output.read_bytes()
    converted()
    fill(source, test=[RUNS[11], run])
    with pytest.raises(UserError, match=message):
        converted()
    assert output.read_bytes() == before


def test_statistics_come_from_the_free_particles_of_train(source, converted, capsys):
    rng = np.random.default_rng(0)
    walks = [
        rng.normal(1e-3, 1e-3, (20 + n, 30, 2)).cumsum(0) + rng.random((30, 2)) for n in range(4)
    ]
    train = [(x, np.arange(30) % 4, n) for n, x in enumerate(walks)]
    fill(source, train=train)
    with pytest.raises(
        UserError, match=r"valid: run_.: has particles of type 5, 6, and train has none"
    ):
        converted()
    fill(source, train=train, valid=[(RUNS[8][0], 0, 1)], test=[(RUNS[9][0], 0, 1)])
    scene, free = converted(), np.arange(30) % 4 != 3
    for name, order in (("vel", 1), ("acc", 2)):
        values = np.concatenate([np.diff(x[:, free], order, axis=0) for x in walks]).reshape(-1, 2)
        assert scene[f"{name}_mean"] == pytest.approx(values.mean(axis=0))
        assert scene[f"{name}_std"] == pytest.approx(values.std(axis=0))
    assert scene["properties"]["material"] == pytest.approx((1.5, 1.25**0.5))
    assert scene["gravity"] == [0, 0]
    said = capsys.readouterr().err
    assert "it is proposed" in said
    distances = np.linalg.norm(walks[0][0] - walks[0][0][:, None], axis=-1)
    assert 4 < (distances < scene["default_connectivity_radius"]).sum(axis=1).mean() - 1 < 8


def test_metadata_is_used_where_it_fits_and_doubted_where_not(source, converted, capsys):
    fill(source)
    scene = converted()
    assert scene["gravity"] == pytest.approx(GRAVITY)
    true = {key: scene[key] for key in ("dim", "vel_mean", "vel_std", "sequence_length")}
    true |= {
        "periodic_boundary_conditions": [False] * 3,
        "bounds": [[0, 1], [0, 1]],
        "default_connectivity_radius": 0.1,
    }

    def said(metadata):
        (source / "metadata.json").write_text(json.dumps(metadata))
        capsys.readouterr()
        return converted(), capsys.readouterr().err

    for metadata in (
        true,
        {"train": true, "rollout": {**true, "sequence_length": None}},
        {**true, "sequence_length": 29},
    ):
        scene, messages = said(metadata)
        assert (scene["bounds"], scene["default_connectivity_radius"]) == (true["bounds"], 0.1)
        assert "warning" not in messages
    for key, wrong, message in (
        ("sequence_length", 28, "sequence_length is 28, but train has 30"),
        ("dim", 3, "dim is 3"),
        ("vel_std", [1, 1], "vel_std is [1, 1], but train has"),
        ("bounds", [[0, 1]], "needs 2×2 numbers"),
        ("default_connectivity_radius", 0.001, "would be usual"),
        ("default_connectivity_radius", "wide", "needs a number"),
    ):
        doubted, messages = said({**true, key: wrong})
        assert message in messages
        assert doubted["vel_std"] == scene["vel_std"]
    with pytest.raises(UserError, match=r"bounds in y are \[0.6, 1\], but particles span"):
        said({**true, "bounds": [[0, 1], [0.6, 1]]})
    assert converted(bounds=[[0, 1], [0.6, 1]])["bounds"] == [[0, 1], [0.6, 1]]
    (source / "metadata.json").write_text("{")
    with pytest.raises(UserError, match=r"metadata\.json: is not valid JSON"):
        converted()


def test_lennard_jones_is_measured_across_its_periodic_sides_with_or_without_metadata(
    outside, source, converted, capsys
):
    for path in (outside / "lennard-jones").iterdir():
        shutil.copyfile(path, source / path.name)
    stated, scene = json.loads((source / "metadata.json").read_text()), converted()
    # Its stated deviations are not those of its train.h5, which starts with 22 frames twice each.
    doubted = re.findall(r"warning: .*json: (\w+)", capsys.readouterr().err)
    assert doubted == ["vel_std", "acc_std", "sequence_length_train"]
    with h5py.File(source / "train.h5") as file:
        once = np.delete(file["00000/position"][()], range(1, 44, 2), axis=0)
    unwrapped = np.unwrap(once.astype(float), period=5, axis=0)
    (source / "metadata.json").unlink()
    guessed = converted()
    assert guessed["periodic_boundary_conditions"] == [True] * 3
    assert np.diff(guessed["bounds"]) == pytest.approx(np.diff(stated["bounds"]), abs=0.01)
    for key, order in (("vel_std", 1), ("acc_std", 2)):
        assert scene[key] == pytest.approx(np.diff(unwrapped, order, axis=0).std(axis=(0, 1)))
        assert guessed[key] == pytest.approx(scene[key], rel=0.05)
    with pytest.raises(UserError, match="which is no period of the box"):
        converted(bounds=[[0, 5.1]] * 3)
    assert converted(periodic=[False] * 3)["periodic_boundary_conditions"] == [False] * 3


def test_missing_splits_come_from_train_and_never_overlap(tmp_path, source, converted, capsys):
    def stored(**settings):
        converted(**settings)
        folder = tmp_path / "data/trajectories"
        return [Store(folder / f"{split}.h5").steps for split in ("train", "valid", "test")]

    fill(source, valid=None)
    train, valid, test = stored()
    assert sorted([*train, *valid]) == [f"run_{n}" for n in range(8)]
    assert (len(valid), len(test)) == (1, 2)
    save_hdf5(tmp_path / "one.h5", [thrown(0, steps=120)])
    assert stored(source=str(tmp_path / "one.h5"), bounds=[[0, 1], [-1, 1]]) == [
        {"00000_from_0": 76},
        {"00000_from_86": 12},
        {"00000_from_108": 12},
    ]
    far = [(100 * RUNS[1][0], 5, 1)]
    fill(source, train=[thrown(0, steps=120)], valid=None, test=far)
    with pytest.raises(UserError, match=r"test: run_0: particles span .* far outside the walls"):
        converted()
    fill(source, train=[thrown(0, steps=120)], valid=None, test=RUNS[1:2])
    assert stored()[:2] == [{"run_0_from_0": 98}, {"run_0_from_108": 12}]
    fill(source, test=RUNS[:1])
    train, _, test = stored()
    assert (sorted(train), list(test)) == ([f"run_{n}" for n in range(1, 8)], ["run_0"])
    assert "left out 1 trajectory with a twin" in capsys.readouterr().err
    fill(source, train=RUNS[:1], test=RUNS[:1])
    with pytest.raises(UserError, match="every trajectory is in valid or test too"):
        converted()


def test_a_force_file_is_named_and_never_run(source, converted, tmp_path, capsys):
    fill(source)
    (source / "force.py").write_text("open('ran', 'w')")
    assert converted()["force_varies"]
    assert re.search(r"note: .*force\.py: is never run", capsys.readouterr().err)
    assert not (tmp_path / "ran").exists()

"""The particles pipeline with real dvc, and `predict`."""

import json
from xml.etree import ElementTree

import meshio
import numpy as np
import pytest
import torch
from PIL import Image

from stagewise import load
from tests.particles.layouts import load_as_gns_does, load_npz, save_hdf5, save_npz
from tests.projects import Project, refusal, stages_run, stagewise

TEST = "data/simulated/test.npz"


def predict(project, *arguments, run=stagewise):
    return run("predict", "models/model.pt", *arguments, cwd=project.root)


def test_the_metrics_are_those_of_what_predict_writes(collapsed, tmp_path):
    predict(collapsed, TEST, "--out", tmp_path / "rollout.npz")
    true, said = (
        np.concatenate([x for x, *_ in load_npz(path)], axis=1).astype(float)
        for path in (collapsed.root / TEST, tmp_path / "rollout.npz")
    )
    metrics = collapsed.json("metrics/eval.json")
    assert np.array_equal(said[:6], true[:6])
    assert metrics["rollout_mse"] == pytest.approx(np.square(said - true)[6:].mean(), rel=1e-3)
    time = np.arange(1, 35)[:, None, None]
    fall = true[5] + (true[5] - true[4]) * time + [0, -9.81 * 0.008**2] * time * (time + 1) / 2
    still, fallen = (np.square(guess - true[6:]).mean() for guess in (true[5], fall.clip(0, 1)))
    early = min(np.square(guess - true[6:])[:20].mean() for guess in (true[5], fall.clip(0, 1)))
    assert metrics["baseline"] == pytest.approx(
        {"still_mse": still, "free_fall_mse": fallen}
        | {"rollout_mse": min(still, fallen), "horizon_mse": early},
        rel=0.01,
    )
    assert metrics["horizon_mse"] == pytest.approx(np.square(said - true)[6:26].mean(), rel=1e-3)
    assert metrics["rollout_mse"] < metrics["baseline"]["rollout_mse"]
    assert metrics["rival"]["rollout_mse"] < metrics["baseline"]["rollout_mse"]
    assert Image.open(collapsed.root / "metrics/plots/rollout.gif").n_frames == 34

    windows = [
        (x[n : n + 7], *rest) for x, *rest in load_npz(collapsed.root / TEST) for n in range(34)
    ]
    save_npz(tmp_path / "windows.npz", windows)
    predict(collapsed, tmp_path / "windows.npz", "--out", tmp_path / "steps.npz")
    steps = zip(windows, load_npz(tmp_path / "steps.npz"), strict=True)
    errors = np.concatenate([a[0][6] - b[0][6] for a, b in steps])
    assert metrics["one_step_mse"] == pytest.approx(np.square(errors).mean(), rel=1e-3)


@pytest.mark.parametrize("history", [1, 8])
def test_every_model_starts_its_test_at_the_same_frame(collapsed, tmp_path, history):
    project = collapsed.copy(tmp_path / "project")
    project.set("model.history", history)
    project.set("train.max_steps", 2)
    project.set("evaluate.rival", False)
    project.run_here("train")
    project.run_here("evaluate")
    usual, other = (each.json("metrics/eval.json") for each in (collapsed, project))
    assert other["baseline"] == usual["baseline"]
    assert other["rollout_mse"] > usual["rollout_mse"]


def test_a_rollout_of_tensors_has_the_gradients_of_finite_differences(collapsed):
    model = load(collapsed.root / "models/model.pt")
    x, _, material = load_npz(collapsed.root / TEST)[0]

    def width(friction, stretch):
        start = torch.tensor(x[20:26], dtype=torch.float64) * stretch
        return model.predict(start, material=friction, steps=3)[-1, :, 0].std()

    given = torch.tensor([material[0], 1], dtype=torch.float64, requires_grad=True)
    (gradients,) = torch.autograd.grad(width(*given), given)
    for gradient, step in zip(gradients, torch.diag(torch.tensor([1e-4, 1e-6])), strict=True):
        change = width(*given.detach() + step) - width(*given.detach() - step)
        slope = (change / step.sum() / 2).item()  # which a kink of a ReLU may lie within
        assert gradient.item() == pytest.approx(slope, rel=0.1, abs=1e-4)
    assert gradients.all()
    assert isinstance(model.predict(x[:6], material=material, steps=1), np.ndarray)


def test_predict_writes_each_format_from_the_first_frames_alone(collapsed, tmp_path):
    x, types, material = load_npz(collapsed.root / TEST)[0]
    np.savez(tmp_path / "a.npz", positions=x[:6], particle_type=types, material_property=material)
    common = tmp_path / "a.npz", "--steps", 4, "--out"
    predict(collapsed, *common, tmp_path / "out.h5", "--plot", tmp_path / "plots")
    predict(collapsed, *common, tmp_path / "out.pvd")
    ((rolled, *_),) = load_as_gns_does(tmp_path / "out.h5")
    assert np.allclose(rolled, x[:10], atol=0.01)
    listed = ElementTree.parse(tmp_path / "out.pvd").iter("DataSet")
    frames = [meshio.read(tmp_path / entry.get("file")).points[:, :2] for entry in listed]
    assert np.array_equal(frames, rolled)
    assert Image.open(tmp_path / "plots/trajectory_0.gif").n_frames == 4
    name = "simulation_trajectory_2"
    predict(collapsed, TEST, "--trajectory", name, "--steps", 3, "--out", tmp_path / "out.gif")
    assert Image.open(tmp_path / "out.gif").n_frames == 3


OWN_NETWORK = """
class PerParticle(nn.Linear):
    def forward(self, graph):
        return super().forward(graph.nodes)


class ProjectParticles("""


def test_a_plain_network_of_the_projects_own_trains_evaluates_and_predicts(collapsed, tmp_path):
    project, file = collapsed.copy(tmp_path / "project"), "stages/particles/task.py"
    project.edit(file, "class ProjectParticles(", OWN_NETWORK)
    sizes = "self.features.per_node, self.features.scene.dim"
    project.edit(file, "super().build_model()", f"PerParticle({sizes})")
    project.set("train.max_steps", 20)
    project.set("runtime.workers", 0)
    project.run_here("train")
    project.run_here("evaluate")
    predict(project, TEST, "--out", tmp_path / "rollout.npz")
    true, said = (
        np.concatenate([x for x, *_ in load_npz(path)], axis=1).astype(float)
        for path in (project.root / TEST, tmp_path / "rollout.npz")
    )
    error = project.json("metrics/eval.json")["rollout_mse"]
    assert error == pytest.approx(np.square(said - true)[6:].mean(), rel=1e-3)
    assert error != collapsed.json("metrics/eval.json")["rollout_mse"]


def test_predict_explains_mistakes(collapsed, tmp_path):
    x, types, material = load_npz(collapsed.root / TEST)[0]
    for parts, message in (
        ((x[:6], types, material), "say how far with --steps"),
        ((x, types), "has no material property"),
        ((x, types + 20, material), "never saw particles of type"),
        ((1000 * x, types, material), "far outside the walls"),
    ):
        save_npz(tmp_path / "a.npz", [parts])
        assert message in predict(
            collapsed, tmp_path / "a.npz", "--out", tmp_path / "b.h5", run=refusal
        )
    (tmp_path / "metadata.json").write_text('{"bounds": [[2, 0], [0, 1]]}')
    save_npz(tmp_path / "a.npz", [(x, types, material)])
    stop = predict(collapsed, tmp_path / "a.npz", "--out", tmp_path / "b.h5", run=refusal)
    assert "each must be [lower, upper]; mend or remove that key" in stop
    assert "needs --out" in predict(collapsed, TEST, run=refusal)
    assert not (tmp_path / "b.h5").exists()


@pytest.mark.slow
def test_hdf5_in_another_order_trains_to_the_same_weights_as_npz(collapsed, source, tmp_path):
    sand = collapsed.copy(tmp_path / "project")
    for split in ("train", "valid", "test"):
        save_hdf5(source / f"{split}.h5", load_npz(sand.root / f"data/simulated/{split}.npz")[::-1])
    (source / "metadata.json").write_text(json.dumps(sand.json("data/simulated/metadata.json")))
    sand.set("convert.source", str(source))
    assert stages_run(sand.dvc("repro", "train")) == ["convert", "train"]
    trained = (project.json("metrics/train.json") for project in (collapsed, sand))
    assert len({metrics["weights_sha256"] for metrics in trained}) == 1


@pytest.mark.acceptance
def test_three_lennard_jones_particles_beat_coasting_at_first(outside, tmp_path):
    project = Project(tmp_path / "project")
    stagewise("init", project.root, "--data", outside / "lennard-jones", "--task=particles")
    done = project.dvc("repro")
    assert stages_run(done) == ["fingerprint", "convert", "train", "evaluate", "folds"]
    metrics = project.json("metrics/eval.json")
    assert metrics["horizon_mse"] < metrics["baseline"]["horizon_mse"]
    stagewise("report", "--check", cwd=project.root)


@pytest.mark.slow
def test_a_liquid_keeps_its_temperature_and_momentum(outside, tmp_path):
    project, source = Project(tmp_path / "project"), outside / "lammps/lj/gns"
    stagewise(
        "init", project.root, "--data", source, "--task=particles", "--set=train.max_steps=400"
    )
    project.run_here("particles.convert")
    project.run_here("train")
    (true, _), period = load_npz(source / "valid.npz")[0], 6.839903786706787
    said = load(project.root / "models/model.pt").predict(true.astype(float))
    before, last = np.diff(np.unwrap(said, period=period, axis=0), axis=0)[[4, -1]]
    assert np.square(last).mean() == pytest.approx(np.square(before).mean(), rel=0.25)
    assert abs(last.mean(axis=0) - before.mean(axis=0)).max() < 1e-7

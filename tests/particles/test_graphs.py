import pickle
import shutil
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from PIL import Image

from stagewise.core.console import UserError
from stagewise.tasks.particles.box import Box
from stagewise.tasks.particles.checks import checked_trajectory
from stagewise.tasks.particles.drawing import save_animation
from stagewise.tasks.particles.model import (
    Features,
    Model,
    Simulator,
    Windows,
    collate,
    squared_error,
)
from stagewise.tasks.particles.rollout import free_fall, model_rollout
from stagewise.tasks.particles.scene import Scene, read_scene
from stagewise.tasks.particles.trajectories import Store, Trajectory, write_hdf5
from stagewise.training.precision import computing
from stagewise.training.sampling import Batches, Draw, Workers
from tests.particles.layouts import GRAVITY, thrown

SCENE = Scene(
    bounds=[[0, 1], [0, 1]],
    periodic_boundary_conditions=[False, False],
    default_connectivity_radius=0.15,
    vel_mean=[0, -1e-3],
    vel_std=[1e-3, 2e-3],
    acc_mean=[0, -5e-5],
    acc_std=[1e-4, 1e-4],
    gravity=GRAVITY,
    particle_types=[5, 6],
    prescribed_types=[5],
    properties={"material": [0.5, 0.3]},
    dim=2,
    dt=None,
    sequence_length=None,
)
FEATURES = Features(SCENE, Model())
RUNS = [checked_trajectory("", f"run_{seed}", *thrown(seed)) for seed in range(3)]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Simulator(FEATURES, Model())


@given(st.lists(st.booleans(), min_size=2, max_size=3), st.integers(1, 150), st.floats(0.05, 2.5))
def test_neighbours_are_those_of_a_search_of_all_pairs_and_images(periodic, count, radius):
    dim, rng = len(periodic), np.random.default_rng(count)
    lower, sizes = rng.normal(size=dim), rng.uniform(1, 3, dim)
    points = lower + sizes * rng.uniform(-0.2, 1.2, (count, dim))
    points[: count // 4] = np.nextafter(lower, -np.inf)  # a crowd, which wraps onto the far edge
    shifts = (np.indices(dim * [3]).reshape(dim, -1).T - 1) * sizes * periodic
    distances = np.linalg.norm(points - points[:, None] + shifts[:, None, None], axis=-1).min(0)
    expected = np.argwhere((distances <= radius) & ~np.eye(count, dtype=bool))
    found = Box(np.column_stack([lower, lower + sizes]), periodic).neighbours(points, radius)
    assert sorted(found.T.tolist()) == expected.tolist()


def test_true_accelerations_roll_out_to_the_truth_across_periodic_sides(
    tmp_path, outside, source, converted
):
    for path in (outside / "lennard-jones").iterdir():
        shutil.copyfile(path, source / path.name)
    converted()
    scene = read_scene(tmp_path / "data/trajectories/metadata.json")
    (true,) = Store(tmp_path / "data/trajectories/test.h5")
    frames = true.frames(0, 405)
    assert abs(np.diff(frames, axis=0)).max() > 4
    known = iter(np.diff(np.unwrap(frames, period=5, axis=0), 2, axis=0)[4:])
    exact = Features(scene, Model())
    exact.outputs, exact.accelerations = lambda *_: None, lambda _: next(known)
    assert np.allclose([*model_rollout(None, exact, true, 399)], frames[6:])

    features = Features(scene, Model())
    targets = (features.example(window, true, None).targets for window in true.windows(7))
    oracle = torch.nn.Module()
    oracle.forward = lambda _graph: next(targets)
    taught = [*model_rollout(oracle, features, true, 399)]
    assert np.allclose(taught, frames[6:], atol=1e-5)


def test_prescribed_particles_follow_the_data_and_stay_out_of_the_loss(model):
    true, free = RUNS[0], RUNS[0].types == 6
    with torch.no_grad():
        frames = np.array([*model_rollout(model, FEATURES, true, 26)])
    assert np.array_equal(frames[:, ~free], true.positions[[*range(6, 30), 29, 29]][:, ~free])
    assert not np.allclose(frames[:24, free], true.positions[6:, free])
    example = FEATURES.example(true.frames(0, 7), true, None)
    outputs = example.targets + torch.tensor(np.where(free, 2, 100)[:, None])
    assert squared_error(outputs, example) == (pytest.approx(4 * free.sum()), free.sum())


def test_a_network_with_one_number_for_each_particle_is_refused():
    network, graph = torch.nn.Module(), FEATURES.graph(RUNS[0].frames(0, 6), RUNS[0])
    network.forward = lambda graph: graph.nodes[:, :1]  # which would broadcast in the loss
    with pytest.raises(UserError, match=r"gives \(20, 1\); it must give .* shape \(20, 2\)"):
        FEATURES.outputs(network, graph)


def test_noise_is_a_random_walk_that_the_target_undoes():
    true = checked_trajectory("", "many", *thrown(0, particles=6000))
    features = Features(replace(SCENE, default_connectivity_radius=1e-3), Model(noise=2))
    example = features.example(true.frames(0, 7), true, np.random.default_rng(0))
    seen = example.graph.nodes[:, :2].numpy() * features.velocity_scale + SCENE.vel_mean
    velocities, free = np.diff(true.positions, axis=0), true.types == 6
    assert np.allclose(seen + features.accelerations(example.targets), velocities[5], atol=1e-9)
    assert (seen - velocities[4])[free].std() == pytest.approx(2e-4, rel=0.03)
    assert np.allclose(seen[~free], velocities[4][~free], atol=1e-9)
    kicks = example.graph.nodes[free, 2:10:2].numpy()
    assert np.allclose(np.corrcoef(kicks.T), np.eye(4), atol=0.06)


def test_graphs_of_different_sizes_give_together_what_they_give_apart(model):
    lone = checked_trajectory("", "lone", *thrown(0, particles=1))
    examples = [FEATURES.example(run.frames(0, 7), run, None) for run in (*RUNS, lone)]
    apart = torch.cat([model(example.graph) for example in examples])
    assert torch.allclose(model(collate(examples).graph), apart, atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_round_no_position_or_distance(model, dtype):
    far = Features(replace(SCENE, bounds=[[1e6, 1e6 + 1]] * 2), Model())
    graph, seen = far.graph(RUNS[0].frames(0, 6) + 1e6, RUNS[0]), {}
    assert torch.allclose(graph.nodes, FEATURES.graph(RUNS[0].frames(0, 6), RUNS[0])[0], atol=1e-4)
    watched = model.encode_nodes[0], model.encode_edges[0], model.decode, model.rounds[0].of_edge
    for layer in watched:
        layer.register_forward_hook(lambda layer, _, out: seen.update({layer: out.dtype}))
    with computing(dtype, torch.device("cpu")):
        model(graph).sum().backward()
    assert list(map(seen.get, watched)) == [*3 * [torch.float32], getattr(torch, dtype)]


def test_sixteen_bits_meet_few_sizes_of_graph_and_give_the_same_answer(model):
    runs = [checked_trajectory("", "run", *thrown(0, particles=count)) for count in range(1, 65, 3)]
    graphs = [FEATURES.graph(run.frames(0, 6), run) for run in runs]
    exact, sizes = torch.cat([model(graph) for graph in graphs]), set()
    model.rounds[0].of_sender.register_forward_hook(lambda _, rows, out: sizes.add(len(out)))
    with computing("float16", torch.device("cpu")):
        rounded = torch.cat([model(graph) for graph in graphs])
    assert torch.allclose(rounded, exact, atol=5e-3)
    assert {size for size in sizes if size > 32} <= set(range(36, 73, 4))


def test_a_rollout_in_three_dimensions_is_drawn_with_its_prescribed_particles(tmp_path):
    true = replace(RUNS[0], positions=RUNS[0].positions[..., [0, 0, 1]])
    scene = replace(SCENE, dim=3, bounds=[[0, 1]] * 3, periodic_boundary_conditions=[False] * 3)
    save_animation(tmp_path / "a.gif", true, true.positions[6:9], range(6, 9), scene)
    assert Image.open(tmp_path / "a.gif").n_frames == 3


def test_the_baseline_falls_freely_until_the_floor():
    frames = np.array([*free_fall(RUNS[0].frames(0, 6), SCENE, np.array(GRAVITY), 150)])
    true = thrown(0, steps=156)[0][6:]
    assert np.allclose(frames, true.clip(0, 1))
    assert not frames[-1, :, 1].any()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_the_windows_of_a_store_that_their_parent_has_open(
    tmp_path, monkeypatch, method
):
    write_hdf5(tmp_path / "a.h5", RUNS)
    windows = Windows(Store(tmp_path / "a.h5"), Features(SCENE, Model(noise=0)))
    assert len(windows) == 3 * 24
    direct = [windows.sample(n, None).graph.nodes for n in range(len(windows))]
    assert len({pickle.dumps(nodes.numpy()) for nodes in direct}) == len(windows)
    draws = [[Draw((0,), [n])] for n in range(len(windows))]
    started = partial(torch.utils.data.DataLoader, multiprocessing_context=method)
    monkeypatch.setattr("stagewise.training.sampling.DataLoader", started)
    with closing(Workers(Batches(windows, collate), draws, 2, pinned=False)) as batches:
        assert all(
            torch.equal(a, b.graph.nodes) for a, [(b, _)] in zip(direct, batches, strict=True)
        )


def test_only_with_the_position_is_a_force_along_a_periodic_axis_learned():
    """Particles at rest and far apart, pushed one way in each half, as in Poiseuille's flow."""
    scene = replace(SCENE, periodic_boundary_conditions=[True, True], properties={})
    scene = replace(scene, default_connectivity_radius=1e-4, acc_mean=[0, 0])
    frames = np.tile(np.random.default_rng(0).random((200, 2)), (7, 1, 1))
    frames[-1, :, 0] += 1e-4 * np.sign(frames[0, :, 1] - 0.5)
    run = Trajectory("a", frames, np.full(200, 6))

    def unexplained(position):
        features = Features(scene, Model(position=position))
        graph, targets, _ = features.example(frames, run, None)
        assert graph.nodes.shape[1] == features.per_node
        assert torch.allclose(features.graph(frames[:-1] + 1, run).nodes, graph.nodes, atol=1e-5)
        fit = np.linalg.lstsq(graph.nodes.numpy(), targets[:, 0].numpy(), rcond=1e-4)[0]
        return np.var(graph.nodes.numpy() @ fit - targets[:, 0].numpy()) / targets[:, 0].var()

    assert unexplained(position=False) > 0.95
    assert unexplained(position=True) < 0.15

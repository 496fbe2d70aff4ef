"""The fitted pair force, what convert learns from it, and the scores of a rollout."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import wasserstein_distance_nd

from stagewise.tasks.particles.box import Box
from stagewise.tasks.particles.checks import without_repeats
from stagewise.tasks.particles.pair_force import PairForce, sample_frames
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.scoring import ROLLOUT_METRICS, Scorer
from stagewise.tasks.particles.settings import Model, choose
from stagewise.tasks.particles.trajectories import Store, Trajectory
from tests.particles.layouts import save_npz, thrown
from tests.particles.test_graphs import SCENE

SIDE, TYPES = 6, np.arange(36) % 2


def repulsion(position):
    """The force of soft discs of diameter 1.2, in a periodic square."""
    apart = (position[:, None] - position + SIDE / 2) % SIDE - SIDE / 2
    distance = np.linalg.norm(apart, axis=2, keepdims=True) + np.eye(len(apart))[..., None]
    return 0.02 * (np.maximum(1.2 - distance, 0) ** 2 * apart / distance).sum(axis=1)


def discs(seed, masses=(1, 1), kicks=0.0):
    rng = np.random.default_rng(seed)
    position = np.indices([SIDE, SIDE]).reshape(2, -1).T + rng.uniform(0.3, 0.7, (36, 2))
    velocity, frames = rng.normal(0, 0.02, (36, 2)), []
    for _ in range(60):
        frames.append(position % SIDE)
        velocity = velocity + repulsion(position) / np.take(masses, TYPES)[:, None]
        velocity = velocity + rng.normal(0, kicks, (36, 2))
        position = position + velocity
    return np.array(frames), TYPES


@pytest.fixture
def scene_of(source, converted):
    def convert(**options):
        save_npz(source / "train.npz", [discs(seed, **options) for seed in range(6)])
        return Scene.from_values(converted(bounds=[[0, SIDE]] * 2, periodic=[True, True]))

    return convert


def test_least_squares_finds_the_force_and_the_masses_of_soft_discs(scene_of, tmp_path):
    scene = scene_of(masses=(1, 3))
    assert (scene.conserves_momentum, scene.gravity) == (True, [0, 0])
    assert scene.type_masses == pytest.approx([0.5, 1.5])
    samples = sample_frames(Store(tmp_path / "data/trajectories/train.h5"), scene)
    force = PairForce(samples, scene, scene.default_connectivity_radius)
    unseen = Trajectory("unseen", *discs(99, masses=(1, 3)))
    found = force.accelerations(unseen, unseen.frame(30), np.zeros((36, 2)))
    true = repulsion(unseen.frame(30)) / np.take([1, 3], TYPES)[:, None]
    assert np.allclose(found, true, atol=0.02 * true.std())


def test_noise_and_rounds_follow_what_a_pair_force_leaves_unexplained(scene_of):
    exact = choose(Model(), scene_of())
    assert (exact.steps, exact.history, exact.noise < 1e-3) == (1, 1, True)
    scene = scene_of(kicks=2e-3)
    kicked = choose(Model(), scene)
    assert scene.unexplained == pytest.approx(4e-6 / np.mean(np.square(scene.acc_std)), rel=0.1)
    assert (kicked.steps, kicked.history, kicked.noise > 0.1) == (4, 2, True)
    assert not scene.conserves_momentum
    given = choose(Model(steps=2, history=3, noise=0, pushforward=0), scene)
    assert (given.steps, given.history, given.noise, given.pushforward) == (2, 3, 0, 0)


def test_frames_that_were_written_twice_are_left_out_and_a_rest_is_not():
    moving = thrown(0)[0]
    assert np.array_equal(without_repeats("a", moving[[0, 0, 1, 2, 2, 3]]), moving[:4])
    resting = moving[[0, 1, 1, 1, 2, 3, 3]]
    assert np.array_equal(without_repeats("a", resting), resting)


def scores(predicted, true):
    scene = replace(SCENE, prescribed_types=[])
    counts = Scorer(scene, 2, 3, len(true.positions) - 2).counts(predicted[2:], true)
    return {name: metric.of(counts) for name, metric in ROLLOUT_METRICS.items()}


def test_each_score_sees_its_own_fault_and_the_truth_has_none():
    lattice = 0.1 + 0.1 * np.indices([4, 5]).reshape(2, -1).T
    time = np.arange(10)[:, None, None]
    true = Trajectory("a", lattice + time * [0.01, 0], np.full(20, 6))
    assert set(scores(true.positions, true).values()) == {0}

    slow = scores(true.positions[1] + (time - 1) * [0.005, 0], true)
    assert slow["horizon_mse"] == pytest.approx(0.005**2 * (1 + 4 + 9) / 3 / 2)
    assert (slow["energy_error"], slow["momentum_drift"]) == pytest.approx((0.75, 0.5))
    assert (slow["overlap"], slow["escaped"]) == (0, 0)

    broken = true.positions.copy()
    broken[-1, 0], broken[-1, 7] = broken[-1, 1] + 0.001, [0.5, -0.01]
    faults = scores(broken, true)
    assert (faults["overlap"], faults["escaped"]) == (2 / 20 / 8, 1 / 20)
    distance = wasserstein_distance_nd(broken[-1], true.positions[-1])
    assert faults["wasserstein"] == pytest.approx(distance)

    swapped = scores(true.positions[:, ::-1], true)
    assert swapped["wasserstein"] == 0 < swapped["rollout_mse"]


def test_a_run_is_scored_in_its_own_periodic_box():
    frames = np.arange(10)[:, None, None] * [0.1, 0] + [[2.5, 1], [0.5, 2]]
    true = Trajectory("a", frames % 3, np.full(2, 6), box=Box([[0, 3]] * 2, [True, True]))
    assert max(scores(frames, true).values()) < 1e-12

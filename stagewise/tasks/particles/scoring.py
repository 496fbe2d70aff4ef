"""Comparing a rollout with the truth: its errors of position, and what a physicist would check."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from stagewise.core.scores import Counts, Ratio, mean_of
from stagewise.tasks.particles.box import Array, Box
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.trajectories import Trajectory

CLOSEST = 1  # the percentile of the true distances to the nearest neighbour that counts as touching
OVERLAP = 0.9  # of that distance
MATCHED = 1000  # particles at most, as the time to match them grows with the cube
MATCHINGS = 10  # frames of a rollout

ROLLOUT_METRICS = {
    "horizon_mse": Ratio({"horizon_sum": 1}, {"horizon_count": 1}, "lower"),
    "rollout_mse": mean_of("rollout_sum", "lower"),
    "energy_error": Ratio({"energy_error_sum": 1}, {"energy_sum": 1}, "lower"),
    "momentum_drift": Ratio({"drift_sum": 1}, {"speed_sum": 1}, "lower"),
    "overlap": mean_of("overlapping", "lower"),
    "escaped": Ratio({"outside": 1}, {"particles": 1}, "lower"),
    "wasserstein": Ratio({"distance_sum": 1}, {"particles": 1}, "lower"),
}
# What is followed in time. Each is a sum over the particles that are not prescribed.
CURVES = "error", "energy", "true_energy", "drift", "overlapping", "outside", "distance"


@dataclass(frozen=True)
class Scorer:
    """Scores rollouts that are given `start` frames, and take at most `longest` steps."""

    scene: Scene
    start: int
    horizon: int
    longest: int

    def errors(self, frames: Iterable[Array], true: Trajectory) -> Array:
        """Sum the squared errors of each step over the particles, as a mean of the axes."""
        box, free = self.scene.box_of(true), self.scene.free(true.types)
        errors = np.zeros(self.longest)
        for step, frame in enumerate(frames):
            errors[step] = sum_of_mse(box.shortest(frame - true.frame(self.start + step))[free])
        return errors

    def counts(self, frames: Iterable[Array], true: Trajectory) -> Counts:
        """Count what `ROLLOUT_METRICS` need. `curves` and their `weights` are [step, curve]."""
        box, free = self.scene.box_of(true), self.scene.free(true.types)
        steps, particles = len(true.positions) - self.start, int(free.sum())
        masses = self.scene.masses(true)[free]
        touching, sunk = _true_limits(true, box, free)

        rows, speed_sum = np.full((self.longest, len(CURVES)), np.nan), 0.0
        before = true_before = true.frame(self.start - 1)[free]
        for step, frame in enumerate(frames):
            now, true_now = frame[free], true.frame(self.start + step)[free]
            velocity = box.shortest(now - before)
            true_velocity = box.shortest(true_now - true_before)
            energy = masses @ np.square(velocity).sum(axis=1) / 2
            true_energy = masses @ np.square(true_velocity).sum(axis=1) / 2
            is_matched = step == steps - 1 or step % max(self.longest // MATCHINGS, 1) == 0
            rows[step] = (
                sum_of_mse(box.shortest(now - true_now)),
                energy,
                true_energy,
                np.linalg.norm(masses @ (velocity - true_velocity)),
                (_nearest(frame, box)[free] < OVERLAP * touching).sum(),
                (box.to_walls(now) < -sunk).any(axis=1).sum(),
                particles * _wasserstein(now, true_now, box) if is_matched else np.nan,
            )
            speed_sum += np.sqrt(2 * true_energy * masses.sum())  # all moving one way
            before, true_before = now, true_now

        error, energy, true_energy, drift, overlapping, outside, distance = rows[:steps].T
        return {
            "loss_count": steps * particles,
            "rollout_sum": error.sum(),
            "horizon_count": min(steps, self.horizon) * particles,
            "horizon_sum": error[: self.horizon].sum(),
            "energy_error_sum": abs(energy - true_energy).sum(),
            "energy_sum": true_energy.sum(),
            "drift_sum": drift.sum(),
            "speed_sum": speed_sum,
            "particles": particles,
            "overlapping": overlapping.sum(),
            "outside": outside[-1],
            "distance_sum": distance[-1],
            "curves": np.nan_to_num(rows),
            "weights": particles * ~np.isnan(rows),
        }


def sum_of_mse(differences: Array) -> float:
    """Average the squares of [particle, axis] over the axes, and sum them over the particles."""
    return float(np.square(differences).mean(axis=1).sum())


def _true_limits(true: Trajectory, box: Box, free: np.ndarray) -> tuple[float, float]:
    """Measure how close the true particles come, and how far they get beyond a wall."""
    steps = len(true.positions)
    sampled = map(true.frame, range(0, steps, max(steps // MATCHINGS, 1)))
    nearest = np.concatenate([_nearest(frame, box)[free] for frame in sampled])
    touching = np.percentile(nearest, CLOSEST, method="lower") if len(nearest) else 0.0
    sunk = max(box.overshoot(true.frame(step)[free]) for step in range(steps))
    return float(np.nan_to_num(touching, posinf=0)), sunk


def _nearest(frame: Array, box: Box) -> Array:
    tree = box.tree(frame)
    return tree.query(tree.data, [2])[0].ravel()


def _wasserstein(predicted: Array, true: Array, box: Box) -> float:
    """Give the mean distance between the frames' particles, if they are paired to make it least."""
    if not len(true):
        return 0.0
    chosen = np.random.default_rng(0).permutation(len(true))[:MATCHED]
    distances = np.linalg.norm(box.shortest(predicted[chosen, None] - true[chosen]), axis=2)
    return float(distances[linear_sum_assignment(distances)].mean())

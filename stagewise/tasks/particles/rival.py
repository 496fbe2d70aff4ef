"""The rival: a pair force with damping, gravity and walls, fitted on train by least squares."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

import numpy as np

from stagewise.core.scores import Counts
from stagewise.tasks.particles.box import Array
from stagewise.tasks.particles.pair_force import PairForce, sample_frames
from stagewise.tasks.particles.rollout import simple_rollout
from stagewise.tasks.particles.scoring import ROLLOUT_METRICS, Scorer
from stagewise.tasks.particles.trajectories import Store, Trajectory, store_path

RADII = 0.75, 1, 1.3  # times the model's
TRAJECTORIES = 3  # of valid, that are rolled out for each choice
FASTEST = 2  # times the highest speed in train, so that a poor fit does not overflow


class PairForceRival:
    name = "a pair force by least squares"
    metrics: Sequence[str] = tuple(ROLLOUT_METRICS)

    def __init__(self, scorer: Scorer, test: Store) -> None:
        self.scorer, self.scene, self.test = scorer, scorer.scene, test
        self.settings: Mapping[str, Any] = {"start": scorer.start, "horizon": scorer.horizon}

    def fit(self) -> dict[str, Any]:
        """Choose the radius, and whether to damp, by the early and the whole error on valid."""
        samples = sample_frames(Store(store_path("train")), self.scene)
        speeds = (np.linalg.norm(sample.velocity, axis=1).max() for sample in samples)
        self.top_speed = FASTEST * max(speeds)
        frames = self.scorer.start + self.scorer.longest
        valid = [true.cut(0, frames) for true in islice(Store(store_path("valid")), TRAJECTORIES)]

        def cost(force: PairForce) -> float:
            errors = sum(self.scorer.errors(self._rollout(force, true), true) for true in valid)
            return float(np.sum(errors) * np.sum(np.asarray(errors)[: self.scorer.horizon]))

        radii = np.multiply(RADII, self.scene.default_connectivity_radius)
        forces = (PairForce(samples, self.scene, *pair) for pair in product(radii, (True, False)))
        self.force = min(forces, key=cost)
        return {"radius": float(f"{self.force.radius:.3g}"), "damping": self.force.is_damped}

    def score(self, unit: str) -> Counts:
        return self.scorer.counts(self._rollout(self.force, self.test[unit]), self.test[unit])

    def _rollout(self, force: PairForce, true: Trajectory) -> Iterator[Array]:
        def accelerate(position: Array, velocity: Array) -> Array:
            ahead = velocity + force.accelerations(true, position, velocity)
            return ahead.clip(-self.top_speed, self.top_speed) - velocity

        if len(true.positions) > self.scorer.start:
            yield from simple_rollout(accelerate, true, self.scorer.start, self.scene)

"""A made-up cloud of particles, by which a model file checks the code of one step."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from stagewise.core.scores import Evaluation
from stagewise.core.splits import Split
from stagewise.core.task import Request, Task
from stagewise.tasks.particles.graphs import Example, Features, Model, Windows, collate
from stagewise.tasks.particles.network import Simulator, squared_error
from stagewise.tasks.particles.scene import Scene, read_scene
from stagewise.tasks.particles.trajectories import (
    METADATA,
    TRAJECTORIES,
    Array,
    Store,
    Trajectory,
    store_of,
)

PARTICLES = 24
RADII = 2.5  # of the cloud, which lies in a corner, so that it has neighbours and walls


def made_up_cloud(features: Features) -> dict[str, Any]:
    scene, rng = features.scene, np.random.default_rng(0)
    shape = features.history + 1, PARTICLES, scene.dim
    start = scene.box.lower + rng.uniform(0, RADII * scene.default_connectivity_radius, shape[1:])
    velocities = rng.normal(0, features.acceleration_scale, shape).cumsum(axis=0)
    return {
        "positions": scene.box.wrapped(start + velocities.cumsum(axis=0)),
        "types": rng.choice(scene.particle_types, PARTICLES),
        "material": rng.normal(scene.material_mean, scene.material_std, PARTICLES),
    }


def accelerations_of(model: Simulator, features: Features, cloud: dict[str, Any]) -> Array:
    start = Trajectory("example", **{name: it.numpy() for name, it in cloud.items()})
    outputs = model(features.graph(start.frames(), start))
    return features.accelerations(outputs) - features.scene.acc_mean


NUMBERS_PER_THREAD = 250_000  # in the edges' latent vectors, for a thread to be worth waking


class Particles(Task):
    Settings = Model
    train_defaults: ClassVar[Mapping[str, Any]] = {"batch_size": 4, "max_epochs": 3, "lr": 0.003}

    @cached_property
    def features(self) -> Features:
        if not self.facts:
            self.facts["scene"] = asdict(read_scene(TRAJECTORIES / METADATA))
        return Features(Scene(**self.facts["scene"]), self.settings)

    @cached_property
    def train(self) -> Windows:
        return Windows(Store(store_of("train")), self.features)

    def dataset(self, split: Split) -> Windows:
        return self.train if split == "train" else Windows(Store(store_of(split)), self.features)

    def collate(self, samples: list[Example]) -> Example:
        return collate(samples)

    def useful_threads(self, batch_size: int) -> int:
        windows, rng = self.train, np.random.default_rng(0)
        edges = [len(windows.sample(it, rng).graph.edges) for it in rng.choice(len(windows), 16)]
        return int(np.mean(edges) * batch_size * self.settings.latent / NUMBERS_PER_THREAD) or 1

    def build_model(self) -> Simulator:
        return Simulator(self.features.sizes, self.features.scene.dim, self.settings)

    def loss(self, model: Simulator, batch: Example) -> tuple[Tensor, Tensor]:
        return squared_error(model(batch.graph), batch)

    def example_input(self) -> dict[str, Any]:
        return made_up_cloud(self.features)

    def example_output(self, model: Simulator, example: dict[str, Any]) -> np.ndarray:
        return accelerations_of(model, self.features, example)

    def evaluation(self, model: Simulator) -> Evaluation:
        from stagewise.tasks.particles.evaluation import ParticlesEvaluation

        return ParticlesEvaluation(model, self.features, Store(store_of("test")))

    def answer(self, model: Simulator, *data: Any, **options: Any) -> np.ndarray:
        from stagewise.tasks.particles.predict import answer

        return answer(model, self.features, data, options)

    def predict(self, model: Simulator, request: Request) -> None:
        from stagewise.tasks.particles.predict import predict

        predict(model, self.features, request)


TASK = Particles

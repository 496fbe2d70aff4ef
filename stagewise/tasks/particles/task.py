"""The particles task: a graph network that learns to simulate one time step."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from stagewise.core.scores import Counts, Evaluation, Ratio
from stagewise.core.splits import Split
from stagewise.core.task import Request, Task
from stagewise.tasks.particles.features import Features
from stagewise.tasks.particles.model import PairSimulator, Simulator
from stagewise.tasks.particles.scene import Scene, read_scene
from stagewise.tasks.particles.settings import Choices, Model, choose
from stagewise.tasks.particles.trajectories import (
    METADATA,
    TRAJECTORIES,
    Store,
    Trajectory,
    store_path,
)
from stagewise.tasks.particles.windows import (
    Batch,
    Windows,
    collate,
    pushed_forward,
    rollout_error,
    squared_error,
)

PUSH_FROM = 0.3  # of the training, before which the model's own steps lead nowhere useful
NUMBERS_PER_THREAD = 250_000  # in the edges' latent vectors, for a thread to be worth waking
EXAMPLE_PARTICLES = 24
EXAMPLE_RADII = 2.5  # the side of their cloud


class Particles(Task):
    """Learned particle simulation.

    A network takes a `Graph`, on its own device, and gives scaled accelerations [particle, axis].
    """

    Settings = Model
    train_defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 2,
        "max_steps": 8000,
        "max_epochs": 3,
        "optimizer": "muon",
        "lr": 0.007,
        "early_stopping": None,
        "checkpoints": "valid_horizon_mse",
    }
    former_settings: ClassVar[Mapping[str, Any]] = {"architecture": "gns", "pushforward": 0}
    valid_metrics: Mapping[str, Ratio] = {
        "valid_horizon_mse": Ratio({"horizon_sum": 1}, {"horizon_count": 1}, "lower")
    }

    @cached_property
    def features(self) -> Features:
        if not self.facts:
            self.facts["scene"] = asdict(read_scene(TRAJECTORIES / METADATA))
        scene = Scene.from_values(self.facts["scene"])
        choices = self.facts.setdefault("choices", asdict(choose(self.settings, scene)))
        return Features(scene, Choices(**choices))

    @cached_property
    def train_windows(self) -> Windows:
        return Windows(Store(store_path("train")), self.features, is_training=True)

    def dataset(self, split: Split) -> Windows:
        if split == "train":
            return self.train_windows
        return Windows(Store(store_path(split)), self.features, is_training=False)

    def collate(self, samples: list[Batch]) -> Batch:
        return collate(samples)

    def useful_threads(self, batch_size: int) -> int:
        windows, rng = self.train_windows, np.random.default_rng(0)
        samples = [windows.sample(index, rng) for index in rng.choice(len(windows), 16)]
        edges = np.mean([len(sample.example.graph.edges) for sample in samples])
        return int(edges * batch_size * self.settings.latent / NUMBERS_PER_THREAD) or 1

    def build_model(self) -> nn.Module:
        kind = PairSimulator if self.features.choices.decodes_pairs else Simulator
        return kind(self.features, self.settings)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        example, windows = batch
        if (
            model.training
            and self.trained_share >= PUSH_FROM
            and any(each.steps for each in windows)
        ):
            example = pushed_forward(model, self.features, windows)
        return squared_error(self.features.outputs(model, example.graph), example)

    def validate(self, model: nn.Module, batch: Batch) -> Counts:
        rollouts = rollout_error(model, self.features, batch.windows)
        return {**super().validate(model, batch), **rollouts}

    def example_input(self) -> dict[str, Any]:
        """Make up a cloud of particles in a corner, so that they have neighbours and walls."""
        features, scene, rng = self.features, self.features.scene, np.random.default_rng(0)
        shape = features.history + 1, EXAMPLE_PARTICLES, scene.dim
        side = EXAMPLE_RADII * scene.default_connectivity_radius
        start = scene.box.lower + rng.uniform(0, side, shape[1:])
        velocities = rng.normal(0, features.acceleration_scale.numpy(), shape).cumsum(axis=0)
        return {
            "positions": scene.box.wrapped(start + velocities.cumsum(axis=0)),
            "types": rng.choice(scene.particle_types, EXAMPLE_PARTICLES),
            **{
                name: rng.normal(mean, std, EXAMPLE_PARTICLES)
                for name, (mean, std) in scene.properties.items()
            },
        }

    def example_output(self, model: nn.Module, example: dict[str, Any]) -> Tensor:
        features = self.features
        parts = {name: part.numpy() for name, part in example.items()}
        cloud = Trajectory("example", parts.pop("positions"), parts.pop("types"), parts)
        outputs = features.outputs(model, features.graph(example["positions"], cloud))
        return features.accelerations(outputs) - features.acceleration_mean

    def evaluation(self, model: nn.Module) -> Evaluation:
        from stagewise.tasks.particles.evaluation import ParticlesEvaluation

        return ParticlesEvaluation(model, self.features, Store(store_path("test")))

    def answer(self, model: nn.Module, *arrays: Any, **options: Any) -> np.ndarray | Tensor:
        from stagewise.tasks.particles.arrays import predict_in_memory

        return predict_in_memory(model, self.features, arrays, options)

    def predict(self, model: nn.Module, request: Request) -> None:
        from stagewise.tasks.particles.predict import predict_files

        predict_files(model, self.features, request)


TASK = Particles

"""Learned particle simulation, as the engine sees it."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from stages.engine.scores import Evaluation
from stages.engine.splits import Split
from stages.engine.task import Request, Task
from stages.particles.dataset.scene import Scene, read_scene
from stages.particles.dataset.store import METADATA, TRAJECTORIES, Store, store_of
from stages.particles.model.graphs import Example, Features, Model, Windows, collate
from stages.particles.model.network import Simulator, squared_error


class Particles(Task):
    Settings = Model
    train_defaults: ClassVar[Mapping[str, Any]] = {"batch_size": 4, "max_epochs": 3, "lr": 0.003}
    sources = ("particles/model/graphs.py", "particles/model/network.py")

    @cached_property
    def features(self) -> Features:
        if not self.facts:
            self.facts["scene"] = asdict(read_scene(TRAJECTORIES / METADATA))
        return Features(Scene(**self.facts["scene"]), self.settings)

    def dataset(self, split: Split) -> Windows:
        return Windows(Store(store_of(split)), self.features)

    def collate(self, samples: list[Example]) -> Example:
        return collate(samples)

    def build_model(self) -> Simulator:
        return Simulator(self.features.sizes, self.features.scene.dim, self.settings)

    def loss(self, model: Simulator, batch: Example) -> tuple[Tensor, float]:
        return squared_error(model(batch.graph), batch)

    def evaluation(self, model: Simulator) -> Evaluation:
        from stages.particles.scoring.evaluation import ParticlesEvaluation

        return ParticlesEvaluation(model, self.features, Store(store_of("test")))

    def predict(self, model: Simulator, request: Request) -> None:
        from stages.particles.commands.predict import predict

        predict(model, self.features, request)


TASK = Particles

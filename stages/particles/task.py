"""Learned particle simulation, as the engine sees it."""

from dataclasses import asdict
from functools import cached_property

from torch import Tensor

from stages.engine.scores import Evaluation
from stages.engine.splits import Split
from stages.engine.task import Request, Task
from stages.particles.graphs import Example, Features, collate
from stages.particles.network import Simulator, squared_error
from stages.particles.paths import METADATA, TRAJECTORIES, store_of
from stages.particles.scene import Scene, read_scene
from stages.particles.settings import Model
from stages.particles.store import Store
from stages.particles.windows import Windows


class Particles(Task):
    Settings = Model
    sources = ("particles/graphs.py", "particles/network.py")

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
        from stages.particles.evaluation import ParticlesEvaluation

        return ParticlesEvaluation(model, self.features, Store(store_of("test")))

    def predict(self, model: Simulator, request: Request) -> None:
        from stages.particles.predict import predict

        predict(model, self.features, request)


TASK = Particles

"""The X-point task: a U-Net that restores B or marks X-points, learned from noisy patches."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from stagewise.core import params
from stagewise.core.scores import Counts, Evaluation, Ratio
from stagewise.core.splits import Split
from stagewise.core.task import Request, Samples, Task
from stagewise.tasks.xpoint.field.frame import Array
from stagewise.tasks.xpoint.model import marking, restoring
from stagewise.tasks.xpoint.model.matching import share
from stagewise.tasks.xpoint.model.method import Model, frame_of, made_up_field


class XPoints(Task):
    Settings = Model
    train_defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 8,
        "max_epochs": 2,
        "optimizer": "muon",
        "lr": 0.004,
    }
    # The network is too small for a second thread to pay, so a worker takes that core.
    runtime_defaults: ClassVar[Mapping[str, Any]] = {"threads": 1}
    former_settings: ClassVar[Mapping[str, Any]] = {
        "target": "heatmap",
        "dropout": 0.05,
        "denoising": 0,
        "winding": False,
        "heatmap_sigma": 1.5,
        "noise": 0.25,
        "noisy_share": 0.5,
        "correlated_share": 0,
    }
    valid_metrics: Mapping[str, Ratio] = {"valid_f1": share("", 2, "false_alarms", "misses")}

    def __init__(self, settings: Model, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        restores = settings.target == "field"
        self.method: Any = restoring if restores else marking  # two modules of the same functions

    def dataset(self, split: Split) -> Samples:
        return self.method.dataset(split, self.settings)

    def build_model(self) -> nn.Module:
        return self.method.build_model(self.settings)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, float]:
        return self.method.loss(model, batch, self.settings)

    def validate(self, model: nn.Module, batch: list[Tensor]) -> Counts:
        return self.method.validate(model, batch, self.settings)

    def calibrate(self, model: nn.Module) -> None:
        self.facts.update(self.method.calibrate(model, self.settings))

    def example_input(self) -> Array:
        return made_up_field()

    def example_output(self, model: nn.Module, example: Tensor) -> Array:
        return self.method.example_output(model, self.facts, frame_of(example))

    def evaluation(self, model: Any) -> Evaluation:
        from stagewise.tasks.xpoint.scoring.evaluation import XPointEvaluation
        from stagewise.tasks.xpoint.scoring.metrics import Evaluate

        return XPointEvaluation(model, self.facts, params.load("evaluate", Evaluate))

    def answer(self, model: Any, *data: Any, **options: Any) -> Any:
        from stagewise.tasks.xpoint.commands.predict import answer

        return answer(model, self.facts, data, options)

    def predict(self, model: Any, request: Request) -> None:
        from stagewise.tasks.xpoint.commands.predict import predict

        predict(model, self.facts, request)


TASK = XPoints

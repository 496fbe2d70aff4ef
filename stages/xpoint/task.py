"""The X-point task: a U-Net that restores B or marks X-points, learned from noisy patches."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from stages import params
from stages.engine.scores import Counts, Evaluation, Ratio
from stages.engine.splits import Split
from stages.engine.task import Request, Samples, Task
from stages.xpoint.field.frame import Array
from stages.xpoint.model import marking
from stages.xpoint.model.example import frame_of, made_up_field
from stages.xpoint.model.matching import share
from stages.xpoint.model.settings import Model
from stages.xpoint.restoring import method as restoring

MARKING = "dataset/features", "model/cues", "model/denoising", "model/unet", "model/targets"
RESTORING = "labels/noise_floor", "restoring/inputs", "restoring/network", "restoring/confidence"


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
    valid_metrics: Mapping[str, Ratio] = {"valid_f1": share("", 2, "false_alarms", "misses")}

    def __init__(self, settings: Model, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        restores = settings.target == "field"
        self.method: Any = restoring if restores else marking  # two modules of the same functions
        own = [f"xpoint/{name}.py" for name in (RESTORING if restores else MARKING)]
        self.sources = own if restores else [*own, "grids/network/unet.py"]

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
        from stages.xpoint.scoring.evaluation import XPointEvaluation
        from stages.xpoint.scoring.metrics import Evaluate

        return XPointEvaluation(model, self.facts, params.load("evaluate", Evaluate))

    def answer(self, model: Any, *data: Any, **options: Any) -> Any:
        from stages.xpoint.commands.predict import answer

        return answer(model, self.facts, data, options)

    def predict(self, model: Any, request: Request) -> None:
        from stages.xpoint.commands.predict import predict

        predict(model, self.facts, request)


TASK = XPoints

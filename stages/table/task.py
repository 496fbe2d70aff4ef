"""Classification or regression on a table, as the engine sees it."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from stages.engine.scores import Counts, Evaluation
from stages.engine.splits import Split
from stages.engine.task import Request, Task
from stages.table.dataset.rows import FORMAT, MANIFEST, ROWS
from stages.table.model.network import Batch, Batches, Model, ResidualMLP
from stages.table.model.objectives import Classes, Numbers


class Tables(Task):
    Settings = Model
    train_defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 128,
        "max_epochs": 60,
        "max_steps": 20_000,
        "lr": 0.001,
        "early_stopping_patience": 20,
    }
    sources = ("table/model/network.py",)

    def __init__(self, settings: Model, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts or FORMAT.read_json(ROWS / MANIFEST))
        target = self.facts["target"]
        self.objective = Classes(target) if "classes" in target else Numbers(target)
        self.valid_metrics = {f"valid_{n}": it for n, it in self.objective.metrics("").items()}

    def dataset(self, split: Split) -> Batches:
        return Batches(ROWS, split)

    def build_model(self) -> ResidualMLP:
        sizes = self.facts["numbers"], self.facts["categories"], self.objective.outputs
        return ResidualMLP(*sizes, self.settings)

    def loss(self, model: ResidualMLP, batch: Batch) -> tuple[Tensor, float]:
        inputs, answers = batch
        return self.objective.loss(model(inputs), answers), len(answers)

    def validate(self, model: ResidualMLP, batch: Batch) -> Counts:
        """Count for the model, and for the baseline that gives every row the same answer."""
        outputs, answers = model(batch[0]).cpu().double(), batch[1].cpu().double()
        counts: dict[str, Any] = {"loss_count": len(answers)}
        for prefix, said in (
            ("", outputs),
            ("baseline_", self.objective.constant.expand_as(outputs)),
        ):
            counts[f"{prefix}loss_sum"] = self.objective.loss(said.double(), answers).item()
            counts |= {prefix + n: it for n, it in self.objective.count(said, answers).items()}
        return counts

    def evaluation(self, model: ResidualMLP) -> Evaluation:
        from stages.table.scoring.evaluation import TableEvaluation

        return TableEvaluation(self, model, self.dataset("test"), self.objective)

    def predict(self, model: ResidualMLP, request: Request) -> None:
        from stages.table.commands.predict import predict

        predict(model, self.facts, request)


TASK = Tables

"""Classification or regression on a table, as the engine sees it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stages.engine.scores import Counts, Evaluation
from stages.engine.splits import Split
from stages.engine.task import Request, Task
from stages.table.network import ResidualMLP
from stages.table.paths import ROWS
from stages.table.rows import Rows, read_manifest
from stages.table.scoring import Classes, Numbers
from stages.table.settings import Model

Batch = tuple[Tensor, Tensor]  # inputs [row, input], and answers [row]


class Batches(Rows):
    def batch(self, indices: Sequence[int]) -> Batch:
        rows = torch.from_numpy(self.read(indices))
        return rows[:, :-2], rows[:, -2]


class Tables(Task):
    Settings = Model
    sources = ("table/network.py",)

    def __init__(self, settings: Model, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts or read_manifest(ROWS))
        target = self.facts["target"]
        self.scoring = Classes(target) if "classes" in target else Numbers(target)
        self.valid_metrics = {f"valid_{name}": it for name, it in self.scoring.metrics("").items()}

    def dataset(self, split: Split) -> Batches:
        return Batches(ROWS, split)

    def build_model(self) -> ResidualMLP:
        sizes = self.facts["numbers"], self.facts["categories"], self.scoring.outputs
        return ResidualMLP(*sizes, self.settings)

    def loss(self, model: ResidualMLP, batch: Batch) -> tuple[Tensor, float]:
        inputs, answers = batch
        return self.scoring.loss(model(inputs), answers), len(answers)

    def validate(self, model: ResidualMLP, batch: Batch) -> Counts:
        """For the model, and for the baseline that gives every row the same answer."""
        outputs, answers = model(batch[0]).cpu().double(), batch[1].cpu().double()
        counts: dict[str, Any] = {"loss_count": len(answers)}
        for prefix, said in ("", outputs), ("baseline_", self.scoring.constant.expand_as(outputs)):
            counts[f"{prefix}loss_sum"] = self.scoring.loss(said.double(), answers).item()
            counts |= {prefix + name: it for name, it in self.scoring.count(said, answers).items()}
        return counts

    def evaluation(self, model: ResidualMLP) -> Evaluation:
        from stages.table.evaluation import TableEvaluation

        return TableEvaluation(self, model)

    def predict(self, model: ResidualMLP, request: Request) -> None:
        from stages.table.predict import predict

        predict(model, self.facts, request)


TASK = Tables

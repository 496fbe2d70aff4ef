"""Classification or regression on a table, as the engine sees it."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from stagewise.core import params
from stagewise.core.scores import Counts, Evaluation, Rivalled
from stagewise.core.splits import Split
from stagewise.core.task import Request, Task
from stagewise.tasks.table.batches import Batch, Batches, made_up_cells, outputs_for, outputs_of
from stagewise.tasks.table.networks import Ensemble, Model, ResidualMLP, choose_knots
from stagewise.tasks.table.objectives import choose_threshold, counts_of, objective_of
from stagewise.tasks.table.rows import FORMAT, MANIFEST, ROWS

SAMPLED_CELLS = 20_000_000  # of train for the knots, and of valid for the threshold


class Tables(Task):
    Settings = Model
    train_defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 256,
        "max_epochs": 100,
        "max_steps": "auto",
        "optimizer": "muon",
        "lr": 0.004,
        "weight_decay": 0.05,
        "early_stopping_patience": 25,
    }
    former_settings: ClassVar[Mapping[str, Any]] = {
        "network": "mlp",
        "width": 64,
        "dropout": 0.2,
        "threshold": 0.5,
    }

    def __init__(self, settings: Model, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts or FORMAT.read_json(ROWS / MANIFEST))
        self.objective = objective_of(self.facts["target"])
        self.valid_metrics = {f"valid_{n}": it for n, it in self.objective.metrics("").items()}

    def dataset(self, split: Split) -> Batches:
        return Batches(ROWS, split)

    def build_model(self) -> nn.Module:
        numbers, categories = self.facts["numbers"], self.facts["categories"]
        if self.settings.network == "mlp":
            return ResidualMLP(numbers, categories, self.objective.outputs, self.settings)
        if "knots" not in self.facts:
            inputs = self._sample("train")[0][:, :numbers].numpy()
            self.facts["knots"] = choose_knots(inputs, self.settings.bins)
        return Ensemble(self.facts["knots"], categories, self.objective.constant, self.settings)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, float]:
        """Average the loss over an ensemble's members, each of which must answer by itself."""
        inputs, answers = batch
        outputs = model(inputs).reshape(-1, self.objective.outputs)
        members = len(outputs) // len(answers)
        return self.objective.loss(outputs, answers.repeat(members)) / members, len(answers)

    def validate(self, model: nn.Module, batch: Batch) -> Counts:
        return counts_of(self.objective, model(batch[0]), batch[1])

    def calibrate(self, model: nn.Module) -> None:
        if self.objective.outputs == 2:
            (inputs, answers), rule = self._sample("valid"), self.settings.threshold
            outputs, target = outputs_of(model, inputs), self.facts["target"]
            self.facts["threshold"] = choose_threshold(rule, target, outputs, answers)

    def example_input(self) -> dict[str, list[str]]:
        return made_up_cells(self.facts)

    def example_output(self, model: nn.Module, example: dict[str, list[str]]) -> Tensor:
        return outputs_for(model, self.facts, example)

    def evaluation(self, model: nn.Module) -> Evaluation:
        from stagewise.tasks.table.evaluation import TableEvaluation

        return TableEvaluation(model, self.facts, self.settings, params.load("evaluate", Rivalled))

    def answer(self, model: nn.Module, *data: Any, **options: Any) -> Any:
        from stagewise.tasks.table.predict import answer

        return answer(model, self.facts, data, options)

    def predict(self, model: nn.Module, request: Request) -> None:
        from stagewise.tasks.table.predict import predict

        predict(model, self.facts, request)

    def _sample(self, split: Split) -> Batch:
        rows = self.dataset(split)
        return rows.sampled(SAMPLED_CELLS // rows.width)


TASK = Tables

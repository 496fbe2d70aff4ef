"""The task of tagging documents: its data, network, loss and thresholds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stagewise.core import params
from stagewise.core.console import progress
from stagewise.core.scores import Counts, Evaluation, Formula, Ratio
from stagewise.core.splits import Split
from stagewise.core.task import Request, Task
from stagewise.tasks.tags.corpus import TOKENS
from stagewise.tasks.tags.inference import (
    Batch,
    add_scores,
    choose_baseline,
    choose_thresholds,
    collate,
    empty_histogram,
    f1_by_step,
    run_batches,
    squared_hinge,
    to_scores,
)
from stagewise.tasks.tags.networks import BagOfTerms, LabelAttention, Model
from stagewise.tasks.tags.tokens import FORMAT, MANIFEST, Shards, Tokenized, Vocabulary


@dataclass(frozen=True)
class DocumentBatches:
    shards: Shards
    vocabulary: Vocabulary

    def __len__(self) -> int:
        return len(self.shards)

    def batch(self, indices: Sequence[int]) -> Batch:
        return collate([self.shards[index] for index in indices], self.vocabulary)


class Tags(Task):
    """Multi-label classification of texts. A network maps (tokens, counts) to margins."""

    Settings = Model
    train_defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 64,
        "max_epochs": 15,
        "max_steps": "auto",
        "lr": 0.003,
        "weight_decay": 0.2,
        # The loss turns up again epochs before F1 stops rising.
        "early_stopping": "valid_f1",
        "checkpoints": "valid_f1",
    }
    former_settings: ClassVar[Mapping[str, Any]] = {"width": 256, "shrinkage": 0}
    valid_metrics: Mapping[str, Ratio | Formula] = {  # micro, at the best threshold
        "valid_f1": Formula(lambda counts: float(f1_by_step(counts["scores"]).max()), "higher")
    }

    def __init__(self, settings: Model, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        self.is_new = not facts  # and not loaded from a model file

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return FORMAT.read_json(TOKENS / MANIFEST)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if self.is_new:
            self.facts["vocabulary"] = self.manifest["vocabulary"]
        return Vocabulary(**self.facts["vocabulary"])

    def documents(self, split: Split) -> Shards:
        return Shards(TOKENS, split, self.manifest["sizes"][split], self.manifest["dtype"])

    def dataset(self, split: Split) -> DocumentBatches:
        return DocumentBatches(self.documents(split), self.vocabulary)

    def build_model(self) -> nn.Module:
        if self.vocabulary.encoder:
            return LabelAttention(self.vocabulary, self.settings, pretrained=self.is_new)
        return BagOfTerms(self.vocabulary, self.settings)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, float]:
        return squared_hinge(model(batch.tokens, batch.counts), batch.targets), len(batch.tokens)

    def validate(self, model: nn.Module, batch: Batch) -> Counts:
        margins = model(batch.tokens, batch.counts)
        return {
            "loss_sum": squared_hinge(margins, batch.targets).item(),
            "loss_count": len(batch.targets),
            "scores": add_scores(empty_histogram(), to_scores(margins), batch.targets),
        }

    def calibrate(self, model: nn.Module) -> None:
        valid = self.documents("valid")
        histogram = empty_histogram(len(self.vocabulary.labels))
        documents = progress(valid, "thresholds", len(valid), "document")
        for margins, targets in run_batches(model, self.vocabulary, documents):
            add_scores(histogram, to_scores(margins), targets)
        per_label = self.settings.thresholds == "per_label"
        self.facts["threshold"], self.facts["thresholds"] = choose_thresholds(histogram, per_label)
        self.facts["baseline_labels"] = choose_baseline(histogram, len(valid))

    def example_input(self) -> dict[str, Any]:
        """Make up texts, and tokens too, as the model may know none of their words."""
        names = ", ".join(self.vocabulary.labels[:8])
        texts = [f"On {names}\nIt is one of the results, and we think that they matter!", names]
        return {"texts": texts, "tokens": torch.randint(1, self.vocabulary.tokenizer.size, (4, 4))}

    def example_output(self, model: nn.Module, example: dict[str, Any]) -> Tensor:
        tokens = [*map(self.vocabulary.tokenizer, example["texts"]), *example["tokens"].numpy()]
        margins, _ = next(run_batches(model, self.vocabulary, map(Tokenized, tokens)))
        return torch.cat([margins, to_scores(margins)])

    def evaluation(self, model: nn.Module) -> Evaluation:
        from stagewise.tasks.tags.evaluation import Evaluate, TagsEvaluation

        test, settings = self.documents("test"), params.load("evaluate", Evaluate)
        return TagsEvaluation(self, model, self.vocabulary, test, self.manifest, settings)

    def answer(self, model: nn.Module, *data: Any, **options: Any) -> Any:
        from stagewise.tasks.tags.predict import Predictor

        return Predictor(model, self.vocabulary, self.facts["thresholds"]).in_memory(data, options)

    def predict(self, model: nn.Module, request: Request) -> None:
        from stagewise.tasks.tags.predict import Predictor

        Predictor(model, self.vocabulary, self.facts["thresholds"]).from_files(request)


TASK = Tags

"""Tagging documents, as the engine sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from stagewise.core import params
from stagewise.core.console import progress
from stagewise.core.scores import Counts, Evaluation, Formula, Ratio, Rivalled
from stagewise.core.splits import Split
from stagewise.core.task import Request, Task
from stagewise.tasks.tags import networks as taggers
from stagewise.tasks.tags.corpus import TOKENS
from stagewise.tasks.tags.inference import (
    Batch,
    add_scores,
    choose_thresholds,
    collate,
    empty_histogram,
    f1_by_step,
    tagged,
)
from stagewise.tasks.tags.networks import Model, Tagger, scores, squared_hinge
from stagewise.tasks.tags.shards import Shards, Tokenized
from stagewise.tasks.tags.vocabulary import FORMAT, MANIFEST, Vocabulary


@dataclass(frozen=True)
class Batches:
    shards: Shards
    vocabulary: Vocabulary

    def __len__(self) -> int:
        return len(self.shards)

    def batch(self, indices: Sequence[int]) -> Batch:
        return collate([self.shards[index] for index in indices], self.vocabulary)


class Tags(Task):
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
        self.is_new = not facts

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

    def dataset(self, split: Split) -> Batches:
        return Batches(self.documents(split), self.vocabulary)

    def build_model(self) -> Tagger:
        if self.vocabulary.encoder:
            return taggers.LabelAttention(self.vocabulary, self.settings, pretrained=self.is_new)
        return taggers.BagOfTerms(self.vocabulary, self.settings)

    def loss(self, model: Tagger, batch: Batch) -> tuple[Tensor, float]:
        return squared_hinge(model(batch.tokens, batch.counts), batch.targets), len(batch.tokens)

    def validate(self, model: Tagger, batch: Batch) -> Counts:
        margins, true = model(batch.tokens, batch.counts), batch.targets
        return {
            "loss_sum": squared_hinge(margins, true).item(),
            "loss_count": len(true),
            "scores": add_scores(empty_histogram(), scores(margins), true),
        }

    def calibrate(self, model: Tagger) -> None:
        valid, histogram = self.documents("valid"), empty_histogram(len(self.vocabulary.labels))
        places = progress(range(len(valid)), "thresholds", len(valid), "document")
        for _, scored, true in tagged(model, self.vocabulary, map(valid.__getitem__, places)):
            add_scores(histogram, scored, true)
        chosen = choose_thresholds(histogram, self.settings.thresholds == "per_label")
        self.facts["threshold"], self.facts["thresholds"] = chosen
        # The baseline names the most frequent labels, as many as give the best micro F1.
        support = histogram[1].sum(axis=1)
        f1 = support.cumsum() / (len(valid) * np.arange(1, len(support) + 1) + support.sum())
        self.facts["baseline_labels"] = int(f1.argmax()) + 1

    def example_input(self) -> dict[str, Any]:
        """Make up texts, and tokens too, as the model may know none of their words."""
        names = ", ".join(self.vocabulary.labels[:8])
        texts = [f"On {names}\nIt is one of the results, and we think that they matter!", names]
        return {"texts": texts, "tokens": torch.randint(1, self.vocabulary.tokenizer.size, (4, 4))}

    def example_output(self, model: Tagger, example: dict[str, Any]) -> Tensor:
        tokens = [*map(self.vocabulary.tokenizer, example["texts"]), *example["tokens"].numpy()]
        margins, scored, _ = next(tagged(model, self.vocabulary, map(Tokenized, tokens)))
        return torch.cat([margins, scored])

    def evaluation(self, model: Tagger) -> Evaluation:
        from stagewise.tasks.tags.evaluation import TagsEvaluation

        test, options = self.documents("test"), params.load("evaluate", Rivalled)
        return TagsEvaluation(self, model, self.vocabulary, test, self.manifest, options)

    def answer(self, model: Tagger, *data: Any, **options: Any) -> Any:
        from stagewise.tasks.tags.predict import answer

        return answer(model, self.vocabulary, self.facts["thresholds"], data, options)

    def predict(self, model: Tagger, request: Request) -> None:
        from stagewise.tasks.tags.predict import predict

        predict(model, self.vocabulary, self.facts["thresholds"], request)


TASK = Tags

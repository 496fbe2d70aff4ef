"""The masks task: a U-Net that gives each pixel of a picture a class."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from stagewise.core.scores import Counts, Evaluation
from stagewise.core.splits import Split
from stagewise.core.task import Request, Task
from stagewise.io.images.pixels.scaling import Scaling
from stagewise.nn.unet import ResidualUNet
from stagewise.tasks.masks.dataset.files import PATCHES, PATCHES_FORMAT, PICTURES, members
from stagewise.tasks.masks.model.overlap import loss_of, outcomes, overall
from stagewise.tasks.masks.model.samples import Augmentation, Patches
from stagewise.tasks.masks.model.verdicts import segmenter


class Model(Augmentation):
    width: int = Field(8, ge=1, description="Channels for each pixel at the finest level.")
    depth: int | None = Field(
        None, ge=1, le=7, description="Levels of the U-Net; null halves a patch to 4 to 7 pixels."
    )


class Masks(Task):
    Settings = Model
    train_defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 4,
        "max_epochs": 3,
        "optimizer": "muon",
        "lr": 0.006,
        "weight_decay": 0.05,
        "load_best": False,  # few validation patches hold a rare class, so their loss is noisy
    }
    # The network is too small for a second thread to pay, so a worker takes that core.
    runtime_defaults: ClassVar[Mapping[str, Any]] = {"threads": 1}

    def __init__(self, settings: Model, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts or PATCHES_FORMAT.read_json(PATCHES)["facts"])
        self.classes, self.scaling = len(self.facts["classes"]), Scaling(**self.facts["scaling"])
        self.valid_metrics = {"valid_dice": overall("dice", self.classes)}

    def dataset(self, split: Split) -> Patches:
        places = PATCHES_FORMAT.read_json(PATCHES)[split]
        changes = self.settings if split == "train" else None
        return Patches(places, self.facts["size"], self.scaling, changes)

    def build_model(self) -> ResidualUNet:
        depth = self.settings.depth or max(self.facts["size"].bit_length() - 2, 1)
        model = ResidualUNet(len(self.scaling.mean), self.classes, self.settings.width, depth)
        for norm in (it for it in model.modules() if isinstance(it, torch.nn.BatchNorm2d)):
            norm.momentum = 0.02  # the usual 0.1 would remember only some forty patches
        return model

    def loss(self, model: ResidualUNet, batch: list[Tensor]) -> tuple[Tensor, float]:
        return loss_of(model(batch[0]), batch[1]), len(batch[0])

    def validate(self, model: ResidualUNet, batch: list[Tensor]) -> Counts:
        logits, true = model(batch[0]), batch[1]
        counts = outcomes(logits.argmax(1).cpu().numpy(), true.cpu().numpy(), self.classes)
        return {"loss_sum": loss_of(logits, true).item(), "loss_count": len(true), **counts}

    def calibrate(self, model: ResidualUNet) -> None:
        valid = PICTURES.read(members("valid"))
        self.facts["threshold"] = segmenter(model, self.facts).best_threshold(valid, self.classes)

    def example_input(self) -> Tensor:
        return torch.randn(len(self.scaling.mean), 40, 40).double()

    def example_output(self, model: ResidualUNet, example: Tensor) -> Tensor:
        pixels = (example.numpy().T * self.scaling.spread + self.scaling.mean).T
        return segmenter(model, self.facts).logits(self.scaling(pixels))

    def evaluation(self, model: ResidualUNet) -> Evaluation:
        from stagewise.tasks.masks.scoring.evaluation import MaskEvaluation

        return MaskEvaluation(segmenter(model, self.facts), self.facts)

    def answer(self, model: ResidualUNet, picture: Any, **options: Any) -> np.ndarray:
        from stagewise.tasks.masks.commands.predict import answer

        return answer(segmenter(model, self.facts), self.facts, picture, options)

    def predict(self, model: ResidualUNet, request: Request) -> None:
        from stagewise.tasks.masks.commands.predict import predict

        predict(segmenter(model, self.facts), self.facts, request)


TASK = Masks

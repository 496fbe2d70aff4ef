"""Patches, cut from the store as they are asked for, and changed at random for training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from stagewise.core.params import Section
from stagewise.core.scores import Counts, Evaluation
from stagewise.core.splits import Split
from stagewise.core.task import Request, Task
from stagewise.io.images.stacks import IGNORED
from stagewise.nn.unet import ResidualUNet
from stagewise.tasks.masks.inference import segmenter
from stagewise.tasks.masks.metrics import loss_of, outcomes, overall
from stagewise.tasks.masks.scaling import Scaling
from stagewise.tasks.masks.store import PATCHES, PATCHES_FORMAT, PICTURES, members


class Augmentation(Section):
    flips: bool = Field(True, description="Flip at random; not if the direction has a meaning.")
    turns: bool = Field(True, description="Turn by a random number of right angles.")
    brightness: float = Field(
        0.3, ge=0, description="How far brightness and contrast change, in standard deviations."
    )


@dataclass(frozen=True)
class Patches:
    places: list[list[int]]  # each a picture, and the row and column of a corner
    size: int
    scaling: Scaling
    changes: Augmentation | None

    def __len__(self) -> int:
        return len(self.places)

    def sample(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return pixels (channels, size, size) and labels. A small picture gets an ignored rim."""
        number, *corner = self.places[index]
        ((pixels, labels),) = PICTURES.read([number], *(slice(it, it + self.size) for it in corner))
        rim = [(0, self.size - it) for it in labels.shape]
        inputs = np.pad(self.scaling(pixels), [(0, 0), *rim], mode="symmetric")
        patch = np.concatenate([inputs, np.pad(labels, rim, constant_values=IGNORED)[None]])
        if changes := self.changes:
            patch = np.flip(patch, tuple(it for it in (1, 2) if changes.flips and rng.integers(2)))
            patch = np.rot90(patch, int(rng.integers(4)) * changes.turns, (1, 2))
            contrast, shift = rng.normal(0, changes.brightness, 2).tolist()
            patch[:-1] = patch[:-1] * 2**contrast + shift
        return patch[:-1].copy(), patch[-1].astype(np.int64, order="C")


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
        from stagewise.tasks.masks.evaluation import MaskEvaluation

        return MaskEvaluation(segmenter(model, self.facts), self.facts)

    def answer(self, model: ResidualUNet, picture: Any, **options: Any) -> np.ndarray:
        from stagewise.tasks.masks.predict import answer

        return answer(segmenter(model, self.facts), self.facts, picture, options)

    def predict(self, model: ResidualUNet, request: Request) -> None:
        from stagewise.tasks.masks.predict import predict

        predict(segmenter(model, self.facts), self.facts, request)


TASK = Masks

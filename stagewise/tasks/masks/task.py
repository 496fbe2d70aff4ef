"""The masks task: a U-Net that gives each pixel of a picture a class."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from stagewise.core.params import Section
from stagewise.core.scores import Counts, Evaluation
from stagewise.core.splits import Split
from stagewise.core.task import Request, Task
from stagewise.nn.unet import ResidualUNet
from stagewise.tasks.masks.inference import network_logits, network_segmenter, padded_to
from stagewise.tasks.masks.metrics import count_outcomes, foreground_metric
from stagewise.tasks.masks.store import IGNORED, PATCHES, PATCHES_FORMAT, PICTURES, Scaling, members

SMOOTH = 20  # pixels, so that a patch without a class has a Dice that can be raised


class Model(Section):
    flips: bool = Field(True, description="Flip at random; not if the direction has a meaning.")
    turns: bool = Field(True, description="Turn by a random number of right angles.")
    brightness: float = Field(
        0.3, ge=0, description="How far brightness and contrast change, in standard deviations."
    )
    width: int = Field(8, ge=1, description="Channels for each pixel at the finest level.")
    depth: int | None = Field(
        None, ge=1, le=7, description="Levels of the U-Net; null halves a patch to 4 to 7 pixels."
    )


@dataclass(frozen=True)
class PatchDataset:
    """Patches, cut from the store as they are asked for, and changed at random for training."""

    places: list[list[int]]  # each a picture's number, and the row and column of a corner
    size: int
    scaling: Scaling
    augmentation: Model | None

    def __len__(self) -> int:
        return len(self.places)

    def sample(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return pixels (channels, size, size) and labels. A small picture gets an ignored rim."""
        picture, row, column = self.places[index]
        window = slice(row, row + self.size), slice(column, column + self.size)
        ((pixels, labels),) = PICTURES.read([picture], *window)
        inputs = padded_to(self.scaling(pixels), self.size)
        rim = [(0, self.size - side) for side in labels.shape]
        labels = np.pad(labels, rim, constant_values=IGNORED)
        if self.augmentation:
            inputs, labels = _augment(inputs, labels, self.augmentation, rng)
        return inputs.copy(), labels.astype(np.int64, order="C")


def _augment(
    inputs: np.ndarray, labels: np.ndarray, settings: Model, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    for axis in (-2, -1):
        if settings.flips and rng.integers(2):
            inputs, labels = np.flip(inputs, axis), np.flip(labels, axis)
    turns = int(rng.integers(4))
    if settings.turns:
        inputs, labels = np.rot90(inputs, turns, (1, 2)), np.rot90(labels, turns)
    contrast, shift = rng.normal(0, settings.brightness, 2).tolist()
    return inputs * 2**contrast + shift, labels


def dice_and_entropy_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Sum over the patches their mean cross-entropy, and 1 less the foreground's soft Dice.

    `logits` is (patches, classes, height, width), and `labels` (patches, height, width).
    """
    classes = torch.arange(logits.shape[1], device=labels.device)
    one_hot = labels[:, None] == classes[:, None, None]
    labelled = (labels != IGNORED)[:, None]
    log_probabilities = logits.contiguous().log_softmax(1)
    entropy = -(log_probabilities * one_hot).sum((1, 2, 3)) / labelled.sum((1, 2, 3)).clamp(min=1)

    found, true = (log_probabilities.exp() * labelled)[:, 1:], one_hot[:, 1:]
    dice = (2 * (found * true).sum((2, 3)) + SMOOTH) / ((found + true).sum((2, 3)) + SMOOTH)
    return (entropy + 1 - dice.mean(1)).sum()


class Masks(Task):
    """Semantic segmentation.

    A network takes scaled pixels (batch, `channels`, `size`, `size`), and gives logits (batch,
    `classes`, `size`, `size`). Class 0 is the background.
    """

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
        self.scaling = Scaling(**self.facts["scaling"])
        self.channels = self.scaling.channels
        self.classes = len(self.facts["classes"])
        self.size: int = self.facts["size"]
        self.valid_metrics = {"valid_dice": foreground_metric("dice", self.classes)}

    def dataset(self, split: Split) -> PatchDataset:
        places = PATCHES_FORMAT.read_json(PATCHES)[split]
        augmentation = self.settings if split == "train" else None
        return PatchDataset(places, self.size, self.scaling, augmentation)

    def build_model(self) -> nn.Module:
        depth = self.settings.depth or max(self.size.bit_length() - 2, 1)
        model = ResidualUNet(self.channels, self.classes, self.settings.width, depth)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 0.02  # the usual 0.1 would remember only some forty patches
        return model

    def loss(self, model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, float]:
        inputs, labels = batch
        logits = network_logits(model, inputs, self.classes)
        return dice_and_entropy_loss(logits, labels), len(labels)

    def validate(self, model: nn.Module, batch: list[Tensor]) -> Counts:
        inputs, labels = batch
        logits = network_logits(model, inputs, self.classes)
        loss = dice_and_entropy_loss(logits, labels).item()
        counts = count_outcomes(logits.argmax(1).cpu().numpy(), labels.cpu().numpy(), self.classes)
        return {"loss_sum": loss, "loss_count": len(labels), **counts}

    def calibrate(self, model: nn.Module) -> None:
        segmenter, valid = network_segmenter(model, self.facts), PICTURES.read(members("valid"))
        self.facts["threshold"] = segmenter.choose_threshold(valid, self.classes)

    def example_input(self) -> Tensor:
        return torch.randn(self.channels, 40, 40).double()

    def example_output(self, model: nn.Module, example: Tensor) -> Tensor:
        # The example is put into the pictures' units, so that the scaling is checked too.
        pixels = (example.numpy().T * self.scaling.spread + self.scaling.mean).T
        return network_segmenter(model, self.facts).logits(self.scaling(pixels))

    def evaluation(self, model: nn.Module) -> Evaluation:
        from stagewise.tasks.masks.evaluation import MaskEvaluation

        return MaskEvaluation(network_segmenter(model, self.facts), self.facts)

    def answer(self, model: nn.Module, picture: Any, **options: Any) -> np.ndarray:
        from stagewise.tasks.masks.predict import predict_in_memory

        return predict_in_memory(model, self.facts, picture, options)

    def predict(self, model: nn.Module, request: Request) -> None:
        from stagewise.tasks.masks.predict import predict_files

        predict_files(model, self.facts, request)


TASK = Masks

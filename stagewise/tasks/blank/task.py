"""A task to edit. This one reads the frequency off a synthetic, noisy oscillation."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

from stagewise import Regression, Section


class Model(Section):
    width: int = Field(64, ge=1, description="Units in the hidden layer.")


class Signals(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, split: str) -> None:
        self.count = 4000 if split == "train" else 400

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        frequency, phase = 1 + 4 * torch.rand(()), torch.rand(())
        signal = torch.sin(2 * torch.pi * frequency * torch.linspace(0, 1, 64) + phase)
        return signal + 0.2 * torch.randn(64), frequency


class Blank(Regression):
    Settings = Model

    def dataset(self, split: str) -> Dataset[tuple[Tensor, Tensor]]:
        if self.fold:  # of a cross-validation, which divides the samples anew
            signals = Signals("train")
            return Subset(signals, self.fold.indices(split, groups=range(len(signals))))
        return Signals(split)

    def build_model(self) -> nn.Module:
        width = self.settings.width
        return nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 1))


TASK = Blank

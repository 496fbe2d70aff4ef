"""The U-Net that marks X-points, as a heatmap or a mask."""

import torch
from torch import Tensor, nn

from stagewise.nn.unet import ResidualUNet
from stagewise.tasks.xpoint.model import cues
from stagewise.tasks.xpoint.model.settings import Model

RARE = -5.0  # the logit that the output starts at, as few cells are near an X-point


class UNet(ResidualUNet):
    """From features (batch, 3, nx, ny), to which it adds the cues, to logits (batch, nx, ny)."""

    def __init__(self, settings: Model) -> None:
        inputs = cues.channels(settings)
        super().__init__(inputs, 1, settings.width, settings.depth, settings.dropout)
        nn.init.constant_(self.get_parameter("head.bias"), RARE)
        self.settings = settings
        self.reach += cues.reach(settings)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # the cues divide by small numbers
            x = cues.with_cues(x, self.settings)
        return super().forward(x)[:, 0]

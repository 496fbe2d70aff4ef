"""A residual U-Net that takes frames of any size."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.xpoint.model import cues
from stages.xpoint.model.settings import Model

RARE = -5.0  # the logit that the output starts at, as few cells are near an X-point


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        same = inputs == outputs
        self.shortcut = nn.Identity() if same else nn.Conv2d(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.body(x) + self.shortcut(x), inplace=True)


class UNet(nn.Module):
    """A residual U-Net from features (batch, 3, nx, ny) to logits (batch, nx, ny).

    `stride` is the side of a cell at the coarsest level, and `reach` how far an input cell can be
    from an output cell that it affects.
    """

    def __init__(self, settings: Model) -> None:
        super().__init__()
        self.settings, width, depth = settings, settings.width, settings.depth
        widths = [width * 2**level for level in range(depth)]
        pairs = pairwise([cues.channels(settings), *widths])
        self.down = nn.ModuleList(ResidualBlock(*pair) for pair in pairs)
        self.dropout = nn.Dropout2d(settings.dropout)
        self.narrow = nn.ModuleList(nn.Conv2d(2 * w, w, 1) for w in widths[-2::-1])
        self.up = nn.ModuleList(ResidualBlock(w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, 1, 1)
        nn.init.constant_(self.get_parameter("head.bias"), RARE)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

        self.stride = 2 ** (depth - 1)
        # Two cells per block at its level's scale, down and up, and the play that pooling has.
        self.reach = cues.reach(settings) + 2 * (2 * self.stride - 1) + 3 * (self.stride - 1)

    def forward(self, features: Tensor) -> Tensor:
        # The cues divide by small numbers, and 16-bit logits would flatten a peak into ties.
        float32 = torch.autocast(features.device.type, enabled=False)
        with float32:
            x = cues.with_cues(features, self.settings)
            x = x.contiguous(memory_format=torch.channels_last)
        skips = []
        for level, block in enumerate(self.down):
            x = block(functional.max_pool2d(x, 2, ceil_mode=True) if level else x)
            skips.append(x)
        x = self.dropout(skips.pop())
        for narrow, block, skip in zip(self.narrow, self.up, reversed(skips), strict=True):
            enlarged = functional.interpolate(narrow(x), scale_factor=2)
            x = block(skip + enlarged[..., : skip.shape[2], : skip.shape[3]])
        with float32:
            logits: Tensor = self.head(x.float())
        return logits[:, 0]

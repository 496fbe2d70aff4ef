"""A residual U-Net that takes frames or pictures of any size."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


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


class ResidualUNet(nn.Module):
    """Maps (batch, inputs, nx, ny) to float32 logits (batch, outputs, nx, ny).

    `stride` is the side of a cell at the coarsest level, and `reach` how far an input cell can be
    from an output cell that it affects.
    """

    def __init__(
        self, inputs: int, outputs: int, width: int, depth: int, dropout: float = 0
    ) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(depth)]
        self.down = nn.ModuleList(ResidualBlock(*pair) for pair in pairwise([inputs, *widths]))
        self.dropout = nn.Dropout2d(dropout)
        way_up = widths[-2::-1]
        self.narrow = nn.ModuleList(nn.Conv2d(2 * channels, channels, 1) for channels in way_up)
        self.up = nn.ModuleList(ResidualBlock(channels, channels) for channels in way_up)
        self.head = nn.Conv2d(width, outputs, 1)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

        self.stride = 2 ** (depth - 1)
        # Two cells per block at its level's scale, down and up, and the play that pooling has.
        self.reach = 2 * (2 * self.stride - 1) + 3 * (self.stride - 1)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        skips = []
        for level, block in enumerate(self.down):
            x = block(functional.max_pool2d(x, 2, ceil_mode=True) if level else x)
            skips.append(x)
        x = self.dropout(skips.pop())
        for narrow, block, skip in zip(self.narrow, self.up, reversed(skips), strict=True):
            enlarged = functional.interpolate(narrow(x), scale_factor=2)
            x = block(skip + enlarged[..., : skip.shape[2], : skip.shape[3]])
        with torch.autocast(x.device.type, enabled=False):  # 16 bits would flatten a peak into ties
            return self.head(x.float())

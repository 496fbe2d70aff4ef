"""The residual U-Net that corrects the classical filter, and its loss."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from stagewise.tasks.xpoint.model.settings import Model
from stagewise.tasks.xpoint.restoring.inputs import CHANNELS, CONDITIONS

BAND_SCALES = 0.25, 0.25, 0.6, 0.6  # that bring the bands to about 1, in units of the error
WEAK_FIELD = 0.4  # of the frame's rms: the loss counts mostly below it, where the nulls are
ROUNDED = 0.1  # of the squared error; below it the loss is quadratic, and above it linear


class Block(nn.Module):
    """Two residual steps. Batch normalisation would hide how strong the noise is."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.second = nn.ModuleList(_faint(nn.Conv2d(width, width, 3, padding=1)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        for first, second in zip(self.first, self.second, strict=True):
            x = x + second(functional.relu(first(x), inplace=True))
        return x


class Restorer(nn.Module):
    """From a batch of `Inputs` to (batch, 3, nx, ny): Bx, By, and the logarithm of their error.

    It has no layers at full resolution: each 2×2 cells are one place of four times the width.
    """

    scales: Tensor

    def __init__(self, settings: Model) -> None:
        super().__init__()
        levels = max(1, settings.depth - 1)
        widths = [(4 + 2 * level) * settings.width for level in range(levels)]
        self.stride = 2**levels
        self.register_buffer("scales", torch.tensor(BAND_SCALES)[:, None, None], persistent=False)
        self.stem = nn.Conv2d(CHANNELS, widths[0], 4, stride=2, padding=1)
        self.condition = nn.Sequential(
            nn.Linear(CONDITIONS, 32), nn.SiLU(), _faint(nn.Linear(32, widths[0]))
        )
        self.down = nn.ModuleList(map(Block, widths))
        self.pool = nn.ModuleList(nn.Conv2d(*pair, 2, stride=2) for pair in pairwise(widths))
        self.dropout = nn.Dropout2d(settings.dropout)
        self.spread = nn.ModuleList(nn.Conv2d(b, 4 * a, 1) for a, b in pairwise(widths))
        self.up = nn.ModuleList(map(Block, widths[:-1]))
        self.head = _faint(nn.Conv2d(widths[0], 4 * 3, 1))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, bands: Tensor, conditions: Tensor, error: Tensor) -> Tensor:
        (nx, ny), error = bands.shape[2:], error[:, None, None, None]
        ripples = bands[:, 2:] * (self.scales / error)
        x = torch.cat([bands[:, :2].clamp(-4, 4), ripples * torch.rsqrt(1 + ripples**2 / 25)], 1)
        x = functional.pad(x, (0, -ny % self.stride, 0, -nx % self.stride))
        x = self.stem(x.contiguous(memory_format=torch.channels_last))
        x, skips = x + self.condition(conditions)[..., None, None], []
        for level, block in enumerate(self.down):
            skips.append(x := block(self.pool[level - 1](x) if level else x))
        x = self.dropout(x)
        for level in reversed(range(len(self.up))):
            x = self.up[level](skips[level] + functional.pixel_shuffle(self.spread[level](x), 2))
        # Only the correction passes through 16 bits, so their rounding is small beside the noise.
        change = functional.pixel_shuffle(self.head(x), 2)[..., :nx, :ny].float()
        return torch.cat([bands[:, :2] + error * change[:, :2], error.log() + change[:, 2:]], 1)


def _faint(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    """Start a layer small, so that the untrained network is nearly the filter."""
    with torch.no_grad():
        for weights in layer.parameters():
            weights.mul_(0.2)
    return layer


def weak_field_weights(clean: Tensor) -> Tensor:
    return 1 / (1 + clean.square().sum(-3) / WEAK_FIELD**2)


def restoring_loss(output: Tensor, filtered: Tensor, error: Tensor, clean: Tensor) -> Tensor:
    """Compute each sample's error over that of the filter, so that 1 is no gain.

    The network's estimate of its own error learns alongside, by a likelihood that adds nothing to
    the value of the loss.
    """
    weights, floor = weak_field_weights(clean), ROUNDED * error[:, None, None] ** 2
    ours, theirs = (
        ((field - clean).square().sum(1) + floor).sqrt() for field in (output[:, :2], filtered)
    )
    likelihood = 0.1 * (output[:, 2] + ours.detach() * torch.exp(-output[:, 2]))
    doubt = (weights * likelihood).sum((1, 2)) / weights.sum((1, 2))
    return (weights * ours).sum((1, 2)) / (weights * theirs).sum((1, 2)) + doubt - doubt.detach()

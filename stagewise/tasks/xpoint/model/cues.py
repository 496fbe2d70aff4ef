"""Fixed, local functions of B that the network gets beside its features.

A null is where B is small, which says little to a convolution until it has learned to divide.
These do the dividing, and save most of the training time.
"""

import torch
from torch import Tensor
from torch.nn import functional

from stagewise.tasks.xpoint.model import denoising
from stagewise.tasks.xpoint.model.settings import Model

SMOOTHING = 1.5  # sigma, in cells
SMOOTHING_REACH = 4
WEAK_FIELD = 0.02  # in units of the frame's rms, like the next
QUIET = 0.03  # the noise at which unsmoothed cues have faded to half
NEAR = 1.5  # cells


def reach(settings: Model) -> int:
    return max(SMOOTHING_REACH, denoising.reach(settings.denoising)) + 1


def channels(settings: Model) -> int:
    return 13 + settings.winding


def with_cues(features: Tensor, settings: Model) -> Tensor:
    """Add the cues to the features, from (batch, 3, nx, ny) to (batch, channels, nx, ny).

    The cues come twice: from the smoothed field, and from the field as it is. The second set tells
    close nulls apart, and fades out where noise would fill it with false ones.
    """
    field, current = features[:, :2], features[:, 2:]
    ripple = field.diff(n=2, dim=-1).diff(n=2, dim=-2) / 6  # leaves white noise its variance
    noise = ripple.square().mean(1, keepdim=True)
    if settings.denoising:
        smooth = denoising.denoised(field, settings.denoising)
        noise = torch.maximum(noise, _divergence(field).square())  # shows smooth noise too
    else:
        smooth = _smoothed(field)
    trust = 1 / (1 + _smoothed(_extended(noise, 1)) / QUIET**2)
    sharp = [_null_cues(field), *([_turns(field)] if settings.winding else [])]
    return torch.cat([field, 3 * current, _null_cues(smooth), *(trust * it for it in sharp)], 1)


def _divergence(field: Tensor) -> Tensor:
    """Compute the divergence of B, without the outermost cells."""
    bx, by = field.split(1, dim=1)
    return (bx[..., 2:, 1:-1] - bx[..., :-2, 1:-1] + by[..., 1:-1, 2:] - by[..., 1:-1, :-2]) / 2


def _turns(field: Tensor) -> Tensor:
    """Count how often B turns along each cell's rim: −1 around an X-point, 1 around an O-point."""
    wide = functional.pad(field, (0, 1, 0, 1), mode="replicate")
    angle = torch.atan2(wide[:, 1:], wide[:, :1]) / (2 * torch.pi)
    # Along an edge B turns by less than half, so the rest of a difference is the angle's own jump.
    along_x, along_y = (angle.diff(dim=axis).round() for axis in (-2, -1))
    return along_x.diff(dim=-1) - along_y.diff(dim=-2)


def _null_cues(field: Tensor) -> Tensor:
    """Return B's direction, and the kind and offset of any nearby null of its tangent plane."""
    direction = field * torch.rsqrt(field.square().sum(1, keepdim=True) + WEAK_FIELD**2)
    wide = _extended(field, 1)
    along_x = (wide[..., 2:, 1:-1] - wide[..., :-2, 1:-1]) / 2
    along_y = (wide[..., 1:-1, 2:] - wide[..., 1:-1, :-2]) / 2
    # One Newton step by Cramer's rule is (u, v) / determinant; these forms of it stay within ±1.
    determinant = NEAR * _cross(along_x, along_y)
    step = torch.cat([_cross(field, along_y), _cross(along_x, field)], 1)
    scale = torch.rsqrt(determinant.square() + step.square().sum(1, keepdim=True) + 1e-20)
    nearness = determinant * scale
    return torch.cat([direction, nearness, 2 * nearness * step * scale], 1)


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a[:, :1] * b[:, 1:] - a[:, 1:] * b[:, :1]


def _smoothed(values: Tensor) -> Tensor:
    offsets = torch.arange(-SMOOTHING_REACH, SMOOTHING_REACH + 1, device=values.device)
    channels = values.shape[1]
    kernel = torch.softmax(-((offsets / SMOOTHING) ** 2) / 2, 0).expand(channels, 1, 1, -1)
    rows = functional.conv2d(_extended(values, SMOOTHING_REACH), kernel, groups=channels)
    return functional.conv2d(rows, kernel.transpose(2, 3), groups=channels)


def _extended(values: Tensor, cells: int) -> Tensor:
    return functional.pad(values, (cells,) * 4, mode="replicate")

"""Fixed, local functions of B that the marking network gets beside Bx, By and Jz.

A null is where B is small, which says little to a convolution until it has learned to divide.
These features do the dividing, and save most of the training time.
"""

import math
from functools import lru_cache

import torch
from scipy.fft import next_fast_len
from torch import Tensor, fft
from torch.nn import functional

from stagewise.tasks.xpoint.model.method import Model

SMOOTHING = 1.5  # sigma, in cells
SMOOTHING_REACH = 4
WEAK_FIELD = 0.02  # in units of the frame's rms, like the next
QUIET = 0.03  # the noise at which the unsmoothed features have faded to half
NEAR = 1.5  # cells
FILTER_ORDER = 3  # the steepness of its cut


def feature_reach(settings: Model) -> int:
    """Count the cells over which a sample of B can affect the derived features."""
    return max(SMOOTHING_REACH, filter_reach(settings.denoising)) + 1


def feature_channels(settings: Model) -> int:
    return 13 + settings.winding


def with_derived_features(features: Tensor, settings: Model) -> Tensor:
    """Extend Bx, By and Jz (batch, 3, nx, ny) to (batch, feature_channels, nx, ny).

    The derived features come twice: from the smoothed field, and from the field as it is. The
    second set tells close nulls apart, and fades out where noise would fill it with false ones.
    """
    field, current = features[:, :2], features[:, 2:]
    ripple = field.diff(n=2, dim=-1).diff(n=2, dim=-2) / 6  # leaves white noise its variance
    noise = ripple.square().mean(1, keepdim=True)
    if settings.denoising:
        smooth = denoised(field, settings.denoising)
        noise = torch.maximum(noise, _divergence(field).square())  # shows smooth noise too
    else:
        smooth = _smoothed(field)
    trust = 1 / (1 + _smoothed(_padded(noise, 1)) / QUIET**2)
    channels = [field, 3 * current, _null_features(smooth), trust * _null_features(field)]
    if settings.winding:
        channels.append(trust * _winding(field))
    return torch.cat(channels, 1)


def _divergence(field: Tensor) -> Tensor:
    """Compute the divergence of B, without the outermost cells."""
    bx, by = field.split(1, dim=1)
    return (bx[..., 2:, 1:-1] - bx[..., :-2, 1:-1] + by[..., 1:-1, 2:] - by[..., 1:-1, :-2]) / 2


def _winding(field: Tensor) -> Tensor:
    """Count how often B turns along each cell's rim: −1 around an X-point, 1 around an O-point."""
    wide = functional.pad(field, (0, 1, 0, 1), mode="replicate")
    angle = torch.atan2(wide[:, 1:], wide[:, :1]) / (2 * torch.pi)
    # Along an edge B turns by less than half, so the rest of a difference is the angle's own jump.
    along_x, along_y = angle.diff(dim=-2).round(), angle.diff(dim=-1).round()
    return along_x.diff(dim=-1) - along_y.diff(dim=-2)


def _null_features(field: Tensor) -> Tensor:
    """Return B's direction, and the kind and offset of any nearby null of its tangent plane."""
    direction = field * torch.rsqrt(field.square().sum(1, keepdim=True) + WEAK_FIELD**2)
    wide = _padded(field, 1)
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
    rows = functional.conv2d(_padded(values, SMOOTHING_REACH), kernel, groups=channels)
    return functional.conv2d(rows, kernel.transpose(2, 3), groups=channels)


def _padded(values: Tensor, cells: int) -> Tensor:
    return functional.pad(values, (cells,) * 4, mode="replicate")


def filter_reach(width: float) -> int:
    return math.ceil(3 * width)


def denoised(field: Tensor, width: float) -> Tensor:
    """Filter B (batch, 2, nx, ny). Waves shorter than about 2.3 × `width` cells keep under half.

    Half of any noise lies in the part of B that has divergence, which can go at no cost to the
    field. The other part is kept whole up to a wavenumber and cut off steeply there, where a
    Gaussian would also flatten the eddies and so move their nulls.
    """
    cells, (nx, ny) = filter_reach(width), field.shape[-2:]
    shape = tuple(next_fast_len(size + 2 * cells, real=True) for size in (nx, ny))
    modes = fft.rfft2(_padded(field, cells), shape)
    response = _response(width, shape, field.device)
    filtered: Tensor = fft.irfft2(modes[:, :1] * response[0] + modes[:, 1:] * response[1], shape)
    return filtered[..., 2 * cells : 2 * cells + nx, 2 * cells : 2 * cells + ny]


@lru_cache(maxsize=16)
def _response(width: float, shape: tuple[int, int], device: torch.device) -> Tensor:
    """Return the modes (2, 2, …) of a kernel that ends at its reach, so tiles show no seams."""
    axis = 2 * math.pi * fft.fftfreq(2 * filter_reach(width) + 1)
    k = width / math.sqrt(2) * torch.stack(torch.meshgrid(axis, axis, indexing="ij"))
    k2, identity = k.square().sum(0), torch.eye(2)[..., None, None]
    # For the part without divergence, the start of exp(k²)'s series undoes the Gaussian.
    series = sum(k2**power / math.factorial(power + 1) for power in range(FILTER_ORDER))
    gain = torch.exp(-k2) * (identity + series * (identity * k2 - k * k[:, None]))
    kernel = fft.fftshift(fft.ifft2(gain).real, dim=(-2, -1))
    response: Tensor = fft.rfft2(kernel, shape).to(device)
    return response

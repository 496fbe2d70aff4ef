"""A fixed filter that takes noise off B, knowing that B has no divergence.

Half of any noise lies in the part of B that has divergence, which can go at no cost to the field.
The other part is kept whole up to a wavenumber and cut off steeply there, where a Gaussian would
also flatten the eddies and so move their nulls.
"""

import math
from functools import lru_cache

import torch
from scipy.fft import next_fast_len
from torch import Tensor, fft
from torch.nn import functional

ORDER = 3  # the steepness of the cut


def reach(width: float) -> int:
    return math.ceil(3 * width)


def denoised(field: Tensor, width: float) -> Tensor:
    """Filter B (batch, 2, nx, ny). Waves shorter than about 2.3 × `width` cells keep under half."""
    cells, (nx, ny) = reach(width), field.shape[-2:]
    shape = tuple(next_fast_len(size + 2 * cells, real=True) for size in (nx, ny))
    modes = fft.rfft2(functional.pad(field, (cells,) * 4, mode="replicate"), shape)
    response = _response(width, shape, field.device)
    filtered: Tensor = fft.irfft2(modes[:, :1] * response[0] + modes[:, 1:] * response[1], shape)
    return filtered[..., 2 * cells : 2 * cells + nx, 2 * cells : 2 * cells + ny]


@lru_cache(maxsize=16)
def _response(width: float, shape: tuple[int, int], device: torch.device) -> Tensor:
    """Return the modes (2, 2, …) of a kernel that ends at `reach`, so that tiles show no seams."""
    axis = 2 * math.pi * fft.fftfreq(2 * reach(width) + 1)
    k = width / math.sqrt(2) * torch.stack(torch.meshgrid(axis, axis, indexing="ij"))
    k2, identity = k.square().sum(0), torch.eye(2)[..., None, None]
    # For the part without divergence, the start of exp(k²)'s series undoes the Gaussian.
    series = sum(k2 ** (n - 1) / math.factorial(n) for n in range(1, ORDER + 1))
    gain = torch.exp(-k2) * (identity + series * (identity * k2 - k * k[:, None]))
    kernel = fft.fftshift(fft.ifft2(gain).real, dim=(-2, -1))
    response: Tensor = fft.rfft2(kernel, shape).to(device)
    return response

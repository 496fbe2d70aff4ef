"""Applying a network to whole frames or pictures of any size, in bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

TILE = 512
# For a user's network that states neither: five halvings, and the side of a usual patch.
USUAL_STRIDE, USUAL_REACH = 32, 64


def stride_of(network: nn.Module) -> int:
    """Give the side of the network's coarsest cell."""
    stride = getattr(network, "stride", None)  # a lone convolution has a tuple of that name
    return stride if isinstance(stride, int) else USUAL_STRIDE


def reach_of(network: nn.Module) -> int:
    """Give how far an input cell can be from an output cell that it affects."""
    return getattr(network, "reach", USUAL_REACH)


def device_of(network: nn.Module) -> torch.device:
    return next(network.parameters()).device


@dataclass(frozen=True)
class Tile:
    read: tuple[NDArray[np.intp], NDArray[np.intp]]  # its rows and columns, with the surroundings
    core: tuple[slice, slice]  # the cells that it decides
    inner: tuple[slice, slice]  # where those lie among the cells that it reads

    def cut(self, inputs: NDArray[Any]) -> NDArray[Any]:
        """Copy the tile and its surroundings out of (channels, nx, ny)."""
        rows, columns = self.read
        return np.ascontiguousarray(inputs[:, rows[:, None], columns])


def tiles(
    shape: Sequence[int],
    stride: int,
    reach: int,
    periodic: Sequence[bool] = (False, False),
    tile: int = TILE,
) -> Iterator[Tile]:
    """Cover a grid with tiles that start at multiples of `stride`, the network's coarsest cell.

    Each gets `reach` cells of surroundings. If that is all that the network can see, the result is
    that of one pass over the whole, and has no seams.
    """
    halo = math.ceil(reach / stride) * stride
    side = math.ceil(tile / stride) * stride
    spans = [_spans(size, wraps, side, halo) for size, wraps in zip(shape, periodic, strict=True)]
    for down, across in product(*spans):
        yield Tile((down.read, across.read), (down.core, across.core), (down.inner, across.inner))


def tiled(
    network: Callable[[Tensor], Tensor],
    inputs: NDArray[Any],
    cover: Iterator[Tile],
    device: torch.device,
) -> NDArray[Any]:
    """Compute the output (…, nx, ny) for inputs (channels, nx, ny), in the network's own type."""
    outputs = np.empty(0)
    for tile in cover:
        batch = torch.from_numpy(tile.cut(inputs))[None].to(device)
        core = network(batch)[0, ..., *tile.inner].cpu().numpy()
        if not outputs.size:
            outputs = np.empty((*core.shape[:-2], *inputs.shape[1:]), core.dtype)
        outputs[..., *tile.core] = core
    return outputs


class _Span(NamedTuple):
    """A tile along one axis."""

    read: NDArray[np.intp]
    core: slice
    inner: slice


def _spans(size: int, periodic: bool, side: int, halo: int) -> Iterator[_Span]:
    for start in range(0, size, side):
        stop = min(start + side, size)
        first, last = start - halo, stop + halo
        if not periodic:
            first, last = max(first, 0), min(last, size)
        read = np.arange(first, last) % size
        yield _Span(read, slice(start, stop), slice(start - first, stop - first))

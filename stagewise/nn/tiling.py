"""Applying a network to whole frames or pictures of any size, in bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

TILE = 512
# For a user's network that states neither: five halvings, and the side of a usual patch.
USUAL_STRIDE, USUAL_REACH = 32, 64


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
        yield Tile(*zip(down, across, strict=True))


def tiled(
    network: nn.Module,
    inputs: NDArray[Any],
    periodic: Sequence[bool],
    tile: int = TILE,
    reach: int | None = None,
    forward: Callable[[Tensor], Tensor] | None = None,
) -> NDArray[Any]:
    """Compute the output (…, nx, ny) for inputs (channels, nx, ny), in the network's own type.

    `reach` and `forward` stand in for those of the network.
    """
    stride = getattr(network, "stride", None)
    if not isinstance(stride, int):  # a lone convolution has a tuple of that name
        stride = USUAL_STRIDE
    if reach is None:
        reach = getattr(network, "reach", USUAL_REACH)
    device, outputs = next(network.parameters()).device, np.empty(0)
    for part in tiles(inputs.shape[1:], stride, reach, periodic, tile):
        batch = torch.from_numpy(part.cut(inputs))[None].to(device)
        core = (forward or network)(batch)[0, ..., *part.inner].cpu().numpy()
        if not outputs.size:
            outputs = np.empty((*core.shape[:-2], *inputs.shape[1:]), core.dtype)
        outputs[..., *part.core] = core
    return outputs


def _spans(size: int, periodic: bool, side: int, halo: int) -> Iterator[tuple[Any, ...]]:
    """Yield each tile's `read`, `core` and `inner` along one axis."""
    for start in range(0, size, side):
        stop = min(start + side, size)
        first, last = start - halo, stop + halo
        if not periodic:
            first, last = max(first, 0), min(last, size)
        read = np.arange(first, last) % size
        yield read, slice(start, stop), slice(start - first, stop - first)

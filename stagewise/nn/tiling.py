"""Applying a network to whole frames or pictures of any size, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TILE = 512


@dataclass(frozen=True)
class Tile:
    read: tuple[NDArray[np.intp], NDArray[np.intp]]  # its rows and columns, with the surroundings
    core: tuple[slice, slice]  # the cells that it decides
    inner: tuple[slice, slice]  # where those lie among the cells that it reads

    def cut(self, inputs: NDArray[Any]) -> NDArray[Any]:
        """Copy the tile and its surroundings out of (channels, nx, ny)."""
        return np.ascontiguousarray(inputs[:, self.read[0][:, None], self.read[1]])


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
    halo, tile = (-(-cells // stride) * stride for cells in (reach, tile))
    spans = (_spans(*axis, tile, halo) for axis in zip(shape, periodic, strict=True))
    for down, across in product(*spans):
        yield Tile((down[0], across[0]), (down[1], across[1]), (down[2], across[2]))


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


def _spans(
    size: int, periodic: bool, tile: int, halo: int
) -> Iterator[tuple[NDArray[np.intp], slice, slice]]:
    for start in range(0, size, tile):
        stop = min(start + tile, size)
        first, last = start - halo, stop + halo
        if not periodic:
            first, last = max(first, 0), min(last, size)
        yield np.arange(first, last) % size, slice(start, stop), slice(start - first, stop - first)

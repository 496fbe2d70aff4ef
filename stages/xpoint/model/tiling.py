"""Applying a network to whole frames of any size, in bounded memory."""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.xpoint.field.frame import Array, Grid

TILE = 512


def tiled(
    network: Callable[[Tensor], Tensor],
    inputs: Array,
    grid: Grid,
    device: torch.device,
    stride: int,
    reach: int,
    tile: int = TILE,
) -> Array:
    """Compute the output (…, nx, ny) for inputs (channels, nx, ny).

    Each tile gets `reach` cells of surroundings and starts on the network's coarsest grid. If that
    is all that the network can see, the result is that of one pass over the frame.
    """
    halo, tile = (-(-cells // stride) * stride for cells in (reach, tile))
    outputs = np.empty(0, dtype=np.float32)
    for (i, core_x, inner_x), (j, core_y, inner_y) in product(
        *(_spans(grid, axis, tile, halo) for axis in (0, 1))
    ):
        batch = torch.from_numpy(inputs.take(i, axis=1).take(j, axis=2))[None].to(device)
        core = network(batch)[0, ..., inner_x, inner_y].cpu().numpy()
        if not outputs.size:
            outputs = np.empty((*core.shape[:-2], *grid.shape), dtype=np.float32)
        outputs[..., core_x, core_y] = core
    return outputs


def _spans(
    grid: Grid, axis: int, tile: int, halo: int
) -> list[tuple[NDArray[np.intp], slice, slice]]:
    """List for each tile the rows to read, those it decides, and where they lie among the first."""
    size, spans = grid.shape[axis], []
    for start in range(0, size, tile):
        stop = min(start + tile, size)
        first, last = start - halo, stop + halo
        if not grid.periodic[axis]:
            first, last = max(first, 0), min(last, size)
        inner = slice(start - first, stop - first)
        spans.append((np.arange(first, last) % size, slice(start, stop), inner))
    return spans

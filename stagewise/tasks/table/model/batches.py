"""Encoded rows as tensors, and a model's outputs for any number of them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stagewise.tasks.table.dataset.rows import Rows

Batch = tuple[Tensor, Tensor]  # inputs [row, input], and answers [row]
CELLS_AT_ONCE, ROWS_AT_ONCE = 2**15, 1024  # for which the hidden layers stay in the caches


class Batches(Rows):
    def batch(self, indices: Sequence[int]) -> Batch:
        rows = torch.from_numpy(self.read(indices))
        return rows[:, :-2], rows[:, -2]

    def sampled(self, most: int) -> Batch:
        rows = torch.from_numpy(self.sample_of(most))
        return rows[:, :-2], rows[:, -2]


def outputs_of(model: nn.Module, inputs: Tensor) -> Tensor:
    """Apply a model wherever it is, and give [row, output] in float64 on the CPU."""
    device = next(model.parameters()).device
    parts = inputs.split(min(ROWS_AT_ONCE, CELLS_AT_ONCE // inputs.shape[1] + 32))
    return torch.cat([model(part.to(device)).cpu() for part in parts]).double()

"""Several models at little more than the cost of one, on embeddings of numbers and categories.

The members share an MLP, and differ in how they scale its inputs and in their last layer. A number
is embedded by a piecewise linear function. Both are after Gorishniy and others, "On embeddings for
numerical features in tabular deep learning" (2022) and "TabM" (2025).
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import embedding

from stagewise.tasks.table.model.settings import Model

ROWS_PER_BIN = 40
BEYOND = 1e9  # a knot that no scaled value reaches, for a column with fewer knots than others


def choose_knots(numbers: NDArray[np.float32], most_bins: int) -> list[list[float]]:
    """Cut each column of [row, number] at quantiles, into fewer bins if there are few rows."""
    bins = min(max(len(numbers) // ROWS_PER_BIN, 2), most_bins)

    def knots(column: NDArray[np.float32]) -> list[float]:
        values, counts = np.unique(column, return_counts=True)
        if len(values) <= bins + 1:
            return values.tolist()
        # A value that most rows have, such as 0, gets one bin, and leaves the others to the rest.
        weights = counts.astype(float)
        for _ in range(4):
            weights = np.minimum(counts, weights.sum() / bins)
        middles = weights.cumsum() - weights / 2
        places = middles.searchsorted(np.linspace(middles[0], middles[-1], bins + 1))
        return np.unique(values.take(places, mode="clip")).tolist()

    return list(map(knots, numbers.T))


class NumberEmbedding(nn.Module):
    """A slope, plus a step across each bin. The steps add up, so neighbouring bins stay alike."""

    knots: Tensor
    step_sizes: Tensor

    def __init__(self, knots: Sequence[Sequence[float]], size: int) -> None:
        super().__init__()
        most = max([2, *map(len, knots)])
        padded = torch.tensor([[*it, *[BEYOND] * (most - len(it))] for it in knots])
        self.register_buffer("knots", padded.reshape(len(knots), most))
        bins = torch.tensor([max(len(it) - 1, 1) for it in knots])
        self.register_buffer("step_sizes", bins[:, None, None] ** -0.5)
        self.slopes = nn.Parameter(0.35 * torch.randn(len(knots), size))
        self.steps = nn.Parameter(torch.zeros(len(knots), most, size))

    def forward(self, numbers: Tensor) -> Tensor:
        """Map [row, number] to [row, number, size]."""
        (columns, most), values = self.knots.shape, numbers.T.contiguous()
        bins = (torch.searchsorted(self.knots, values, right=True) - 1).clamp(0, most - 2)
        lower, upper = self.knots.gather(1, bins), self.knots.gather(1, bins + 1)
        share = ((values - lower) / (upper - lower)).clamp(0, 1).T[..., None]
        heights = _running_sums(self.steps)
        heights = ((heights - heights.mean(dim=1, keepdim=True)) * self.step_sizes).flatten(0, 1)
        places = bins.T + most * torch.arange(columns, device=bins.device)
        bent = torch.lerp(embedding(places, heights), embedding(places + 1, heights), share)
        return bent + numbers[..., None] * self.slopes


def _running_sums(steps: Tensor) -> Tensor:
    """Sum [number, knot, size] along the knots. On a GPU, cumsum is not promised to repeat."""
    if steps.is_cpu:
        return steps.cumsum(dim=1)
    with torch.autocast(steps.device.type, enabled=False):
        return steps.new_ones(steps.shape[1], steps.shape[1]).tril() @ steps


class Ensemble(nn.Module):
    first_codes: Tensor

    def __init__(
        self,
        knots: Sequence[Sequence[float]],
        categories: Sequence[int],
        constant: Tensor,
        settings: Model,
    ) -> None:
        """Start near `constant`, the best answer without inputs."""
        super().__init__()
        size, members, columns = settings.embedding, settings.members, len(knots) + len(categories)
        self.numbers, self.dropout = NumberEmbedding(knots, size), settings.dropout
        self.categories = nn.Parameter(0.3 * torch.randn(1 + sum(categories), size))
        self.register_buffer("first_codes", torch.tensor([0, *categories]).cumsum(0)[:-1])
        signs = 2.0 * torch.randint(2, (members, 1, columns)) - 1
        self.scalings = nn.Parameter(signs.repeat_interleave(size, dim=2))
        widths = [columns * size, *[settings.width] * settings.blocks]
        self.hidden_layers = nn.ModuleList(nn.Linear(*it) for it in pairwise(widths))
        self.heads = nn.Parameter(torch.randn(members, widths[-1], len(constant)))
        self.heads.data *= 0.3 / widths[-1] ** 0.5
        self.biases = nn.Parameter(constant.repeat(members, 1, 1))

    def forward(self, rows: Tensor) -> Tensor:
        """Map [row, input] to [row, output], or in training to [member, row, output]."""
        numbers, codes = rows.tensor_split([len(self.numbers.knots)], dim=1)
        # Code 0, for a category that train lacked, is a vector of zeros.
        known = embedding(codes.long() + self.first_codes, self.categories) * (codes > 0)[..., None]
        hidden = torch.cat([self.numbers(numbers), known], dim=1).flatten(1) * self.scalings
        for layer in self.hidden_layers:
            hidden = layer(hidden).relu()
            if self.training and self.dropout:
                # One mask for all members: drawing one each would take a third of the time.
                hidden = hidden * nn.functional.dropout(torch.ones_like(hidden[0]), self.dropout)
        with torch.autocast(rows.device.type, enabled=False):  # 16 bits are 3 digits of an answer
            outputs = torch.baddbmm(self.biases, hidden.float(), self.heads)
        if self.training:
            return outputs
        if outputs.shape[2] == 1:
            return outputs.mean(dim=0)
        return outputs.log_softmax(dim=2).logsumexp(dim=0) - math.log(len(outputs))

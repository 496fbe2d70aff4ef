"""The two stock networks, and the `model` section that sets them.

Both map [row, input] to [row, output], as the task `Tables` describes them.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import dropout, embedding

from stagewise.core.params import Section

ROWS_PER_BIN = 40
FAR_KNOT = 1e9  # which no scaled value reaches; it pads a column with fewer knots than others


class Model(Section):
    network: Literal["ensemble", "mlp"] = Field(
        "ensemble", description="Members that share an MLP and embed each number, or one plain MLP."
    )
    width: int = Field(128, ge=1, description="Units in each hidden layer.")
    blocks: int = Field(
        2, ge=0, description="The ensemble's hidden layers, or the MLP's residual pairs of layers."
    )
    embedding: int = Field(8, ge=1, description="Size of each column's embedding.")
    dropout: float = Field(0.1, ge=0, lt=1, description="Share of the hidden units to drop.")
    members: int = Field(8, ge=1, description="For the ensemble: how many members it has.")
    bins: int = Field(
        128,
        ge=1,
        description="For the ensemble: the most pieces that a number's range is cut into.",
    )
    threshold: Literal["auto", "accuracy", "f1"] | Annotated[float, Field(ge=0, le=1)] = Field(
        "auto",
        description="For two classes: the probability from which a row is positive, or what to "
        "choose it for on validation; auto is f1 if a class is below 20%, and else accuracy.",
    )


class Ensemble(nn.Module):
    """Several models at little more than the cost of one, on embeddings of all the inputs.

    The members share an MLP, and differ in how they scale its inputs and in their last layer. A
    number is embedded by a piecewise linear function. Both are after Gorishniy and others, "On
    embeddings for numerical features in tabular deep learning" (2022) and "TabM" (2025).
    """

    first_codes: Tensor  # where each column's categories start in the one table of embeddings

    def __init__(
        self,
        knots: Sequence[Sequence[float]],
        categories: Sequence[int],
        constant: Tensor,
        settings: Model,
    ) -> None:
        """Start near `constant`, the best answer without inputs."""
        super().__init__()
        size, members = settings.embedding, settings.members
        columns = len(knots) + len(categories)
        self.dropout = settings.dropout
        self.numbers = NumberEmbedding(knots, size)
        self.categories = nn.Parameter(0.3 * torch.randn(1 + sum(categories), size))
        self.register_buffer("first_codes", torch.tensor([0, *categories]).cumsum(0)[:-1])

        signs = 2.0 * torch.randint(2, (members, 1, columns)) - 1
        self.scalings = nn.Parameter(signs.repeat_interleave(size, dim=2))
        widths = [columns * size] + [settings.width] * settings.blocks
        self.hidden_layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths))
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
                hidden = hidden * dropout(torch.ones_like(hidden[0]), self.dropout)
        with torch.autocast(rows.device.type, enabled=False):  # 16 bits are 3 digits of an answer
            outputs = torch.baddbmm(self.biases, hidden.float(), self.heads)

        if self.training:
            return outputs
        if outputs.shape[2] == 1:
            return outputs.mean(dim=0)
        # The logarithm of the members' mean probabilities.
        return outputs.log_softmax(dim=2).logsumexp(dim=0) - math.log(len(outputs))


class NumberEmbedding(nn.Module):
    """A slope, plus a step across each bin. The steps add up, so neighbouring bins stay alike."""

    knots: Tensor
    step_sizes: Tensor

    def __init__(self, knots: Sequence[Sequence[float]], size: int) -> None:
        super().__init__()
        most = max([2, *map(len, knots)])
        padded = [list(column) + [FAR_KNOT] * (most - len(column)) for column in knots]
        self.register_buffer("knots", torch.tensor(padded).reshape(len(knots), most))
        bins = torch.tensor([max(len(column) - 1, 1) for column in knots])
        self.register_buffer("step_sizes", bins[:, None, None] ** -0.5)
        self.slopes = nn.Parameter(0.35 * torch.randn(len(knots), size))
        self.steps = nn.Parameter(torch.zeros(len(knots), most, size))

    def forward(self, numbers: Tensor) -> Tensor:
        """Map [row, number] to [row, number, size]."""
        columns, most = self.knots.shape
        values = numbers.T.contiguous()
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


def choose_knots(numbers: NDArray[np.float32], most_bins: int) -> list[list[float]]:
    """Cut each column of [row, number] at quantiles, into fewer bins if there are few rows."""
    bins = min(max(len(numbers) // ROWS_PER_BIN, 2), most_bins)
    return [_quantile_knots(column, bins) for column in numbers.T]


def _quantile_knots(column: NDArray[np.float32], bins: int) -> list[float]:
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


class ResidualMLP(nn.Module):
    """A residual MLP with an embedding for each category, beside a linear model."""

    def __init__(
        self, numbers: int, categories: Sequence[int], outputs: int, settings: Model
    ) -> None:
        super().__init__()
        self.numbers = numbers
        # Code 0, for a category that train lacked, stays a vector of zeros.
        self.embeddings = nn.ModuleList(
            nn.Embedding(count + 1, settings.embedding, padding_idx=0) for count in categories
        )
        for weight in self.embeddings.parameters():
            weight.data *= 0.1

        inputs, width = numbers + len(categories) * settings.embedding, settings.width
        self.first = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, width),
                nn.GELU(),
                nn.Dropout(settings.dropout),
                nn.Linear(width, width),
            )
            for _ in range(settings.blocks)
        )
        self.last = nn.Linear(width, outputs)
        self.linear = nn.Linear(inputs, outputs)
        for weight in (*self.last.parameters(), *self.linear.parameters()):
            nn.init.zeros_(weight)

    def forward(self, rows: Tensor) -> Tensor:
        codes = rows[:, self.numbers :].long().T
        embedded = [embed(column) for embed, column in zip(self.embeddings, codes, strict=True)]
        inputs = torch.cat([rows[:, : self.numbers], *embedded], dim=1)
        hidden = self.first(inputs).float()
        for block in self.blocks:
            hidden = hidden + block(hidden)
        with torch.autocast(rows.device.type, enabled=False):  # 16 bits are 3 digits of an answer
            return self.last(hidden) + self.linear(inputs)

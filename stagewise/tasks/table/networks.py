"""The two stock networks, and the `model` section that sets them.

Both map [row, input] to [row, output], as the task `Tables` describes them.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import dropout, embedding, layer_norm

from stagewise.core.params import Section
from stagewise.tasks.table.boosting import Trees, blend
from stagewise.tasks.table.trends import Trends, find_trends

ROWS_PER_BIN = 40
FAR_KNOT = 1e9  # which no scaled value reaches; it pads a column with fewer knots than others
SATURATION = 2.0  # standard deviations, which a bounded slope's input approaches
HIDDEN_SPREAD = 0.5  # of the last hidden layer, where it is normalised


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
    bounded: bool = Field(
        True,
        description="For the ensemble: keep the answers for extreme rows within those of train, "
        "except along straight trends.",
    )
    boosting: bool = Field(
        True, description="For the ensemble: blend it with boosted trees, as validation suggests."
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
        self.bounded = settings.bounded
        self.adopt({})
        size, members = settings.embedding, settings.members
        columns = len(knots) + len(categories)
        self.dropout = settings.dropout
        self.numbers = NumberEmbedding(knots, size, settings.bounded)
        self.categories = nn.Parameter(0.3 * torch.randn(1 + sum(categories), size))
        self.register_buffer("first_codes", torch.tensor([0, *categories]).cumsum(0)[:-1])

        signs = 2.0 * torch.randint(2, (members, 1, columns)) - 1
        self.scalings = nn.Parameter(signs.repeat_interleave(size, dim=2))
        widths = [columns * size] + [settings.width] * settings.blocks
        self.hidden_layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths))
        self.heads = nn.Parameter(torch.randn(members, widths[-1], len(constant)))
        self.heads.data *= 0.3 / widths[-1] ** 0.5
        self.biases = nn.Parameter(constant.repeat(members, 1, 1))

    def adopt(self, facts: Mapping[str, Any]) -> None:
        """Take what is fitted beside the weights: any trends, limits of the answers, and trees."""
        self.trends, self.limits = Trends(*facts.get("trends", ([], []))), facts.get("limits")
        self.trees = Trees(facts["trees"]) if "trees" in facts else None
        self.trees_share: float = facts.get("trees_share", 0.0)

    def forward(self, rows: Tensor) -> Tensor:
        """Map [row, input] to [row, output], or in training to [member, row, output]."""
        outputs = self.by_network(rows)
        if not self.training and self.trees and self.trees_share:
            outputs = blend(outputs, self.trees(rows), self.trees_share)
        return outputs + self.trends(rows)

    def by_network(self, rows: Tensor) -> Tensor:
        """Give the outputs without the trees, and less the trends."""
        numbers, codes = rows.tensor_split([len(self.numbers.knots)], dim=1)
        # Code 0, for a category that train lacked, is a vector of zeros.
        known = embedding(codes.long() + self.first_codes, self.categories) * (codes > 0)[..., None]
        hidden = torch.cat([self.numbers(numbers), known], dim=1).flatten(1) * self.scalings
        for layer in self.hidden_layers:
            hidden = layer(hidden)
            if self.bounded and layer is self.hidden_layers[-1]:
                # So what is extreme in several inputs at once does not add up without end.
                hidden = HIDDEN_SPREAD * layer_norm(hidden, hidden.shape[-1:])
            hidden = hidden.relu()
            if self.training and self.dropout:
                # One mask for all members: drawing one each would take a third of the time.
                hidden = hidden * dropout(torch.ones_like(hidden[0]), self.dropout)
        with torch.autocast(rows.device.type, enabled=False):  # 16 bits are 3 digits of an answer
            outputs = torch.baddbmm(self.biases, hidden.float(), self.heads)

        if self.training:
            return outputs
        if outputs.shape[2] == 1:
            return outputs.mean(dim=0).clamp(*self.limits or (-torch.inf, torch.inf))
        # The logarithm of the members' mean probabilities.
        return outputs.log_softmax(dim=2).logsumexp(dim=0) - math.log(len(outputs))


class NumberEmbedding(nn.Module):
    """A slope, plus a step across each bin. The steps add up, so neighbouring bins stay alike."""

    knots: Tensor
    step_sizes: Tensor
    ends: Tensor  # [(lowest, highest), number]

    def __init__(self, knots: Sequence[Sequence[float]], size: int, bounded: bool) -> None:
        super().__init__()
        self.bounded = bounded
        ends = torch.tensor([[column[0], column[-1]] for column in knots]).reshape(-1, 2)
        self.register_buffer("ends", ends.T, persistent=False)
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
        if self.bounded:
            numbers = numbers.clamp(*self.ends)
            numbers = numbers * (1 + (numbers / SATURATION).square()).rsqrt()
        return bent + numbers[..., None] * self.slopes


def _running_sums(steps: Tensor) -> Tensor:
    """Sum [number, knot, size] along the knots. On a GPU, cumsum is not promised to repeat."""
    if steps.is_cpu:
        return steps.cumsum(dim=1)
    with torch.autocast(steps.device.type, enabled=False):
        return steps.new_ones(steps.shape[1], steps.shape[1]).tril() @ steps


def measure_train(numbers: Tensor, answers: Tensor | None, settings: Model) -> dict[str, Any]:
    """Gather the facts that an ensemble is built from. `answers` are for a target of numbers."""
    facts: dict[str, Any] = {"knots": choose_knots(numbers.numpy(), settings.bins)}
    if answers is not None and settings.bounded:
        facts["trends"] = find_trends(numbers, answers)
        rest = answers - Trends(*facts["trends"])(numbers)[:, 0]
        facts["limits"] = [rest.min().item(), rest.max().item()]
    return facts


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

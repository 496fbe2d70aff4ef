"""A residual MLP with an embedding for each category, beside a linear model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stagewise.tasks.table.model.settings import Model


class ResidualMLP(nn.Module):
    def __init__(
        self, numbers: int, categories: Sequence[int], outputs: int, settings: Model
    ) -> None:
        super().__init__()
        self.numbers, width = numbers, settings.width
        # Code 0, for a category that train lacked, stays a vector of zeros.
        self.embeddings = nn.ModuleList(
            nn.Embedding(count + 1, settings.embedding, padding_idx=0) for count in categories
        )
        for weight in self.embeddings.parameters():
            weight.data *= 0.1
        inputs = numbers + len(categories) * settings.embedding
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
        self.last, self.linear = nn.Linear(width, outputs), nn.Linear(inputs, outputs)
        for weight in (*self.last.parameters(), *self.linear.parameters()):
            nn.init.zeros_(weight)

    def forward(self, rows: Tensor) -> Tensor:
        """Map [row, input] to [row, output]: a logit for each class, or one scaled number."""
        codes = rows[:, self.numbers :].long().T
        embedded = (embed(column) for embed, column in zip(self.embeddings, codes, strict=True))
        inputs = torch.cat([rows[:, : self.numbers], *embedded], dim=1)
        hidden = self.first(inputs).float()
        for block in self.blocks:
            hidden = hidden + block(hidden)
        with torch.autocast(rows.device.type, enabled=False):  # 16 bits are 3 digits of an answer
            return self.last(hidden) + self.linear(inputs)

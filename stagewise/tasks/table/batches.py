"""Encoded rows as tensors, and a model's outputs for any number of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stagewise.tasks.table.cells import TEXT
from stagewise.tasks.table.encoding import Column, encode
from stagewise.tasks.table.rows import Rows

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


ROWS = 8
DEVIATIONS = -1.5, -0.7, -0.2, 0.1, 0.6, 1.3, 7  # from a column's centre; the last row is missing
LAST_DAY = 50_000  # since 1970


def made_up_cells(facts: Mapping[str, Any]) -> dict[str, list[str]]:
    rng, cells = np.random.default_rng(0), {}
    for column in (Column(**it) for it in facts["columns"]):
        values = column.centre + column.scale * np.array(DEVIATIONS)
        if column.kind == "category":
            values = rng.choice(column.categories, ROWS - 1)
        elif column.kind == "date":
            values = values.clip(0, LAST_DAY).astype(int).astype("datetime64[D]")
        cells[column.name] = [*map(str, rng.permutation(values)), ""]
    return cells


def outputs_for(model: nn.Module, facts: Mapping[str, Any], cells: Mapping[str, Any]) -> Tensor:
    columns = [Column(**it | {"style": ""}) for it in facts["columns"]]
    chunk = {name: pd.Series(its, dtype=TEXT) for name, its in cells.items()}
    return model(torch.from_numpy(encode(chunk, columns, ())))

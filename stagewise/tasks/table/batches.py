"""Rows as tensors, whether stored or made up, and a network's outputs for any number of them."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stagewise.tasks.table.cells import TEXT
from stagewise.tasks.table.encoding import Column, encode
from stagewise.tasks.table.rows import ANSWER, Facts, Rows

Batch = tuple[Tensor, Tensor]  # inputs [row, input], and answers [row]
CELLS_AT_ONCE, ROWS_AT_ONCE = 2**15, 1024  # for which the hidden layers stay in the caches
DEVIATIONS = -1.5, -0.7, -0.2, 0.1, 0.6, 1.3, 7  # of the made-up values from a column's centre
LAST_DAY = 50_000  # of a made-up date, since 1970


class Batches(Rows):
    """A split's rows, as the trainer reads them."""

    def batch(self, indices: Sequence[int]) -> Batch:
        rows = torch.from_numpy(self.read(indices))
        return rows[:, :ANSWER], rows[:, ANSWER]

    def sampled(self, most: int) -> Batch:
        """Read all rows or, if there are more than `most`, the same random ones each time."""
        chosen = np.random.default_rng(0).choice(len(self), min(most, len(self)), replace=False)
        return self.batch(np.sort(chosen).tolist())


def outputs_of(model: nn.Module, inputs: Tensor) -> Tensor:
    """Apply a model wherever it is, and give [row, output] in float64 on the CPU."""
    device = next(model.parameters()).device
    parts = inputs.split(min(ROWS_AT_ONCE, CELLS_AT_ONCE // inputs.shape[1] + 32))
    return torch.cat([model(part.to(device)).cpu() for part in parts]).double()


def made_up_cells(facts: Facts) -> dict[str, list[str]]:
    """Make up a few rows of text, by which a model file checks the code from cells to outputs.

    The last row is empty.
    """
    rng = np.random.default_rng(0)
    cells = {}
    for stored in facts["columns"]:
        column = Column(**stored)
        values = column.centre + column.scale * np.array(DEVIATIONS)
        if column.kind == "category":
            values = rng.choice(column.categories, len(DEVIATIONS))
        elif column.kind == "date":
            values = values.clip(0, LAST_DAY).astype(int).astype("datetime64[D]")
        cells[column.name] = [*map(str, rng.permutation(values)), ""]
    return cells


def encode_made_up(facts: Facts, cells: Mapping[str, list[str]]) -> Tensor:
    """Encode those rows, which are written as Python does, whatever style training had."""
    columns = [Column(**stored | {"style": ""}) for stored in facts["columns"]]
    chunk = {name: pd.Series(texts, dtype=TEXT) for name, texts in cells.items()}
    return torch.from_numpy(encode(chunk, columns, missing=()))

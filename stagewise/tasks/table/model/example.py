"""Made-up rows, by which a model file checks the code from the cells to the outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stagewise.tasks.table.dataset.cells import TEXT
from stagewise.tasks.table.dataset.encoding import Column, encode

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

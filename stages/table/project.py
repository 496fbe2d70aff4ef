"""What `stagewise init` needs to know of this task, beside pipeline.yaml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stages.params import Section
from stages.table.columns import wanted_columns
from stages.table.settings import Model
from stages.table.simulate import Simulate
from stages.table.source import Convert
from stages.table.table import checked_cells

SECTIONS: dict[str, type[Section]] = {"simulate": Simulate, "convert": Convert, "model": Model}
DEFAULTS = {
    "train.batch_size": 128,
    "train.max_epochs": 60,
    "train.max_steps": 20_000,
    "train.lr": 0.001,
    "train.early_stopping_patience": 20,
}
HEADLINE = ("accuracy", "macro_f1", "rmse", "r2", "loss")  # that `make experiments` shows
PATH_PARAMETERS = ("convert.source", "train.init_from")


def check_data(sections: Mapping[str, Any]) -> None:
    """Fail now, and not at the first `dvc repro`, if the table lacks a column that is named."""
    settings = sections["convert"]
    checked_cells(Path(settings.source), wanted_columns(settings), settings.sheet)

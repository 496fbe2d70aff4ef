"""What the commands know of the table task."""

from pathlib import Path
from typing import Any

from stages.engine.description import Description, Sections
from stages.params import Section


def sections() -> Sections:
    from stages.table.ingest.options import Convert
    from stages.table.simulate import Simulate

    return {"simulate": Simulate, "convert": Convert}


def check_data(settings: Any) -> None:
    """Fail if the user's table lacks a column that a parameter names."""
    from stages.table.ingest import columns, table

    table.checked_cells(Path(settings.source), columns.wanted_columns(settings), settings.sheet)


DESCRIPTION = Description(
    predict=Section,  # no flags
    sections=sections,
    check_data=check_data,
    headline=("accuracy", "macro_f1", "rmse", "r2", "loss"),
)

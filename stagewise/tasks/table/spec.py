"""What the commands know of the table task."""

from typing import Any, Literal

from pydantic import Field

from stagewise.core.params import Section
from stagewise.core.spec import Sections, TaskSpec


class PredictFlags(Section):
    threshold: float | None = Field(
        None, ge=0, le=1, description="For two classes: the lowest probability of a positive row."
    )
    backslashes: bool = Field(False, description='In CSV, \\" stands for a quotation mark.')
    encoding: str | None = Field(None, description="That of a text file, such as cp1251.")
    decimal: Literal["point", "comma"] | None = Field(
        None, description="The decimal mark of 1,234 or 1.234, if it is not that of training."
    )
    dates: Literal["day_first", "month_first"] | None = Field(
        None, description="The order of 01/02/2024, if it is not that of training."
    )
    allow_unseen: bool = Field(
        False, description="Predict even if a column has mostly categories that training lacked."
    )


def sections() -> Sections:
    from stagewise.core.scores import Rivalled
    from stagewise.tasks.table.ingest.options import Convert
    from stagewise.tasks.table.simulate import Simulate

    return {"simulate": Simulate, "convert": Convert, "evaluate": Rivalled}


def check_data(settings: Any) -> None:
    """Fail if the user's table lacks a column that a parameter names, and ask as convert will."""
    from stagewise.tasks.table import init_checks

    init_checks.ask_early(settings)


def main_metric(settings: Any) -> str | None:
    from stagewise.tasks.table import init_checks

    return init_checks.main_metric(settings)


SPEC = TaskSpec(
    predict=PredictFlags,
    sections=sections,
    check_data=check_data,
    main_metric=main_metric,
    headline=("valid_loss", "accuracy", "rmse"),
    search_space={
        "train.lr": "0.001..0.02:log",
        "train.weight_decay": "0.005..0.5:log",
        "model.width": [64, 128, 192],
        "model.dropout": "0..0.4",
        "model.bins": [4, 16, 48, 128],
    },
)

"""The `tune` section: which parameters `stagewise tune` tries, and how often."""

from typing import Any

from pydantic import Field

from stagewise.core.params import Section


class Tune(Section):
    trials: int = Field(20, ge=1, description="Trainings to try; the first has today's values.")
    metric: str | None = Field(
        None, description="The validation metric to judge by; null is that of train.checkpoints."
    )
    space: dict[str, Any] = Field(
        {},
        description="For keys of model, train and amp: LOW..HIGH, LOW..HIGH:log, or a list of "
        "choices. Without any, the task's own are searched.",
    )

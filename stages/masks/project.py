"""What the commands know of the masks task."""

from typing import Any

from pydantic import Field

from stages.engine.description import Description, Sections
from stages.params import Section


class PredictFlags(Section):
    threshold: float | None = Field(
        None, ge=0, le=1, description="The lowest probability at which a pixel is foreground."
    )
    any_scale: bool = Field(
        False, description="Accept pictures whose numbers are far from those of training."
    )


def sections() -> Sections:
    from stages.engine.scores import Rivalled
    from stages.masks import convert, patchify, simulate

    own: Sections = {"simulate": simulate.Simulate, "convert": convert.Convert}
    return {**own, "patchify": patchify.Patchify, "evaluate": Rivalled}


def check_data(settings: Any) -> None:
    from stages.masks.convert import find_pairs

    find_pairs(settings)


DESCRIPTION = Description(
    predict=PredictFlags,
    sections=sections,
    check_data=check_data,
    headline=("valid_dice", "dice"),
    search_space={
        "train.lr": "0.002..0.03:log",
        "model.width": [6, 8, 12],
        "model.depth": [3, 4, 5],
    },
)

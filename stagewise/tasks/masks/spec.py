"""What the commands know of the masks task."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from stagewise.core.console import UserError
from stagewise.core.params import Section
from stagewise.core.spec import Sections, TaskSpec, gpu_preset, if_few


class PredictFlags(Section):
    threshold: float | None = Field(
        None, ge=0, le=1, description="The lowest probability at which a pixel is foreground."
    )
    any_scale: bool = Field(
        False, description="Accept pictures whose numbers are far from those of training."
    )
    any_spacing: bool = Field(
        False, description="Take pictures to have the spacing of training, whatever they state."
    )
    axes: Literal["xyz", "zyx"] | None = Field(
        None, description="The order of a bare array's axes, for a model of volumes."
    )
    probabilities: bool = Field(False, description="Also write each class's probabilities.")


def check_out(out: Path | None) -> None:
    from stagewise.io.images.files import SUFFIXES

    if out and (out.is_file() or out.name.lower().endswith((*SUFFIXES, ".csv"))):
        raise UserError(f"{out}: name a folder for the masks")


def sections() -> Sections:
    from stagewise.core.scores import Rivalled
    from stagewise.tasks.masks import convert, patchify, simulate

    return {
        "simulate": simulate.Simulate,
        "convert": convert.Convert,
        "patchify": patchify.Patchify,
        "evaluate": Rivalled,
    }


def check_data(settings: Any) -> str | None:
    """Fail if one of the user's pictures or masks has no partner, or a few raise a question."""
    from stagewise.tasks.masks.convert import ask_early, find_pairs

    pairing = find_pairs(settings)
    ask_early(pairing, settings)
    return if_few(len(pairing.pairs), "labelled file", enough=200)


GPU = {
    "model.width": 64,
    "train.batch_size": 32,
    "train.max_epochs": 12,
    "train.early_stopping": None,  # such short epochs would stop it by chance, at a high rate
    "train.lr": 0.004,
}

SPEC = TaskSpec(
    predict=PredictFlags,
    sections=sections,
    fold_stages=("patchify",),
    check_data=check_data,
    check_out=check_out,
    headline=("valid_dice",),
    presets={"gpu": gpu_preset(GPU)},
    search_space={
        "train.lr": "0.002..0.03:log",
        "model.width": [8, 12, 16],
        "model.depth": [3, 4, 5],
    },
)
